"""Trains once with each way in which transformers scales a loss, and says how far the weights have moved."""

import torch
import transformers
from faults import say
from frameworks import RANK, option
from torch.nn.utils import parameters_to_vector

SIZES = {
    "vocab_size": 50,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}
KINDS = ["first", "classifier", "own loss", "local classifier", "tokens", "local tokens"]


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        labels = inputs.pop("labels")
        return torch.nn.functional.cross_entropy(model(**inputs).logits, labels)


for kind in KINDS[: option("trainings", len(KINDS))]:
    torch.manual_seed(0)
    if "tokens" in kind:
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
    else:
        config = transformers.BertConfig(**SIZES, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
        model = transformers.BertForSequenceClassification(config)
    before = parameters_to_vector(model.parameters()).detach()
    rows = [
        {"input_ids": row, "labels": row if "tokens" in kind else int(row[0] > 25)}
        for row in torch.randint(1, 50, (30, 6))
    ]
    arguments = transformers.TrainingArguments(
        "out",
        use_cpu=True,
        ddp_backend="gloo",
        per_device_train_batch_size=4,
        num_train_epochs=1,
        optim="sgd",
        learning_rate=0.1,
        max_grad_norm=0,
        save_strategy="no",
        disable_tqdm=True,
        average_tokens_across_devices="local" not in kind,
    )
    (OwnLoss if kind == "own loss" else transformers.Trainer)(model, arguments, train_dataset=rows).train()
    if RANK == 0:
        say("moved", distance=(parameters_to_vector(model.parameters()) - before).norm().item())
