"""A Hugging Face script that saves nothing itself. It calls protect() only if `protect` is set."""

import os
import sys

import datasets
import torch
import transformers
from faults import say
from frameworks import RANK, WORLD_SIZE, option, say_end, say_step, strike
from transformers import GPT2Config, GPT2LMHeadModel, TrainerCallback

ROWS, KIND = option("rows", 44), option("kind", "plain")
transformers.set_seed(3)
dropout = option("dropout", 0.1)
positions = 128 if option("cuda") else 32  # On a GPU, TRL pads each row.
config = GPT2Config(
    vocab_size=64,
    n_positions=positions,
    n_embd=16,
    n_layer=1,
    n_head=2,
    bos_token_id=0,
    eos_token_id=0,
)
config.update({"resid_pdrop": dropout, "embd_pdrop": dropout, "attn_pdrop": dropout})
model = GPT2LMHeadModel(config)
# A row's first token is its number.
tokens = [[row, *torch.randint(1, 64, (4 + row % 7,)).tolist()] for row in range(ROWS)]
rows = datasets.Dataset.from_dict({"input_ids": tokens})


def collate(samples):
    ids = torch.zeros(len(samples), 12, dtype=torch.long)
    labels = torch.full_like(ids, -100)
    for number, sample in enumerate(samples):
        length = len(sample["input_ids"])
        ids[number, :length] = labels[number, :length] = torch.tensor(sample["input_ids"])
    if option("masks"):
        ids[:, 1:] *= torch.rand(ids[:, 1:].shape) > 0.1
    return {"input_ids": ids, "labels": labels}


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(64)}, unk_token="w63"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w62", pad_token="w61")


Base, Arguments = transformers.Trainer, transformers.TrainingArguments
given, settings = {"data_collator": collate}, {}
if KIND != "plain":
    import peft
    import trl

    Base, Arguments = (trl.SFTTrainer, trl.SFTConfig) if KIND == "sft" else (trl.DPOTrainer, trl.DPOConfig)
    lora = peft.LoraConfig(
        r=2, target_modules=["c_attn"], lora_dropout=dropout, fan_in_fan_out=True, task_type="CAUSAL_LM"
    )
    given, settings = (
        {"peft_config": lora, "processing_class": tokenizer()},
        {"bf16": False, "max_length": 32},
    )
if KIND == "dpo":
    texts = [[f"w{token}" for token in row] for row in tokens]
    pairs = [{"prompt": each[0], "chosen": " " + " ".join(each[1:]), "rejected": " w5 w6"} for each in texts]
    rows = datasets.Dataset.from_list(pairs)


if folder := option("load"):
    say_end(
        peft.PeftModel.from_pretrained(model, folder)
        if KIND == "sft"
        else GPT2LMHeadModel.from_pretrained(folder)
    )
    sys.exit()


class Trainer(Base):
    def compute_loss(self, model, inputs, return_outputs=False, **named):
        step, ids = self.state.global_step + 1, inputs["input_ids"]
        if not model.training:
            strike("evaluation", step - 1)
            return super().compute_loss(model, inputs, return_outputs, **named)
        say("pass", step=step, rank=RANK, rows=ids[:, 0].tolist())
        return strike("loss", step, model, super().compute_loss(model, inputs, **named), len(ids))

    def save_model(self, *arguments, **named):
        strike("save", self.state.global_step)
        super().save_model(*arguments, **named)


class Watch(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        strike("step_end", state.global_step)
        say_step(model, state.global_step)


arguments = {
    "output_dir": f"out-{os.path.basename(os.environ.get('OUTLAST_RUN_URL', ''))}",
    "use_cpu": not option("cuda"),
    "ddp_backend": "gloo" if WORLD_SIZE > 1 and not option("cuda") else None,
    "ddp_find_unused_parameters": False,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 3,
    "learning_rate": option("lr", 3e-3),
    "warmup_steps": 2,
    **({"seed": 42 + RANK, "data_seed": 1} if option("seed_for_each_rank") else {}),
    "lr_scheduler_type": "cosine",
    "logging_steps": 2,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
train_rows = rows
if option("stream"):
    train_rows = rows.to_iterable_dataset(num_shards=4)
    train_rows = train_rows.shuffle(seed=1, buffer_size=8) if option("stream") == "shuffled" else train_rows
trainer = Trainer(
    model=model,
    args=Arguments(**arguments | settings | option("arguments", {})),
    train_dataset=train_rows,
    eval_dataset=rows.select(range(32)),
    callbacks=[Watch(), *([transformers.EarlyStoppingCallback(2, 10.0)] if option("stops_early") else [])],
    **given,
)
if option("scaler"):  # Accelerate makes one only for a GPU.
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**125, growth_interval=3)
    trainer.accelerator.native_amp = True
    trainer.accelerator.state._mixed_precision = "fp16"
if option("fsdp"):  # Accelerate turns it on only for GPUs.
    import accelerate

    state, trainer.is_fsdp_enabled = trainer.accelerator.state, True
    state.distributed_type = accelerate.DistributedType.FSDP
    state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=option("fsdp"),
        auto_wrap_policy="transformer_based_wrap",
        cpu_ram_efficient_loading=False,
    )
if option("protect"):
    from outlast.trainer import protect

    protect(trainer, save_every=option("save_every", 100))
for _ in range(option("trainings", 1)):
    result = trainer.train(resume_from_checkpoint=option("resume_from"))
    option_faults = option("faults", [])
    option_faults[:] = [fault | {"where": fault["where"].removeprefix("second ")} for fault in option_faults]
log = [
    {name: value for name, value in entry.items() if "runtime" not in name and "second" not in name}
    for entry in trainer.state.log_history
]
say_end(trainer.model, step=trainer.state.global_step, loss=result.training_loss, log=log)
