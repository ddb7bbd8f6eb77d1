"""A Hugging Face script that resumes from its own checkpoints, if it is told to make any."""

import os

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed
from workloads import options, stamp

set_seed(0)
width, layers = (192, 4) if options.model == "gpt" else (32, 1)
sizes = {"vocab_size": 512, "n_positions": 64, "n_embd": width, "n_layer": layers, "n_head": 4}
model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(512, (8192, 64))]


class Stamps(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        stamp("step", state.global_step, args.world_size)


arguments = TrainingArguments(
    output_dir="out",
    use_cpu=True,
    ddp_backend="gloo",
    ddp_find_unused_parameters=False,
    max_steps=10**6,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    save_steps=options.save_every,
    disable_tqdm=True,
)
# A kill may leave the last checkpoint without its last file, which resume_from_checkpoint=True would fail on.
saved = [f"out/{name}" for name in os.listdir("out")] if os.path.isdir("out") else []
whole = [each for each in saved if os.path.exists(f"{each}/trainer_state.json")]
trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[Stamps()])
trainer.train(resume_from_checkpoint=max(whole, key=os.path.getmtime, default=None))
