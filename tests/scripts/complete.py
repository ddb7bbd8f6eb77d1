"""A Trainer with every feature that has state, so that one comparison of bits covers them all."""

import json
import os
import sys
import time

import datasets
import torch
import torch.nn.functional as F
import xxhash
from faults import due, inject, say
from torch import nn

from outlast.trainer import Batches, Csv, Ema, Recovery, Sum, Trainer, Validation, init

options = json.loads(sys.argv[1])
os.environ["CUDA_VISIBLE_DEVICES"] = ""
init(seed=4)
x = torch.randn(400, 6)
y = (x[:, 0] > x[:, 1]).long()
stream = datasets.Dataset.from_dict({"id": list(range(360))}).to_iterable_dataset(num_shards=4)
model = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Dropout(0.1), nn.Linear(16, 2))
model.table = nn.Parameter(torch.randn(300_000), requires_grad=False)
model.late = nn.Parameter(torch.randn(10), requires_grad=False)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
coming = [0]


def maybe_inject(where):
    for what in due(options.get("faults", []), where, coming[0], trainer.rank):
        inject(what, coming[0], model)


def loss(model, batch):
    maybe_inject("loss")
    return 300 * F.cross_entropy(model(x[batch["id"]]), y[batch["id"]])


def evaluate(model, rows):
    maybe_inject("validation")
    logits = model(x[rows])
    return {"loss": F.cross_entropy(logits, y[rows]), "right": Sum((logits.argmax(1) == y[rows]).sum())}


trainer = Trainer(
    model,
    optimizer,
    loss,
    Batches(stream, size=24, micro_size=4, workers=options.get("workers", 0)),
    scheduler=torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.2),
    precision="fp16",
    clip_norm=50,
    ema=(ema := Ema(0.9, copy_at=33)),
    validation=Validation(Batches(range(360, 400), 7), evaluate, every=6, best="loss", keep=2),
    recovery=Recovery(spike_sigmas=1000, spike_window=5),
    loggers=[Csv(f"log-{os.environ['RANK']}-{os.getpid()}.csv")],
    save_every=10,
)
trainer.before_step(lambda step: coming.__setitem__(0, step))
trainer.before_step(lambda step: step == 2 and model.late.requires_grad_())
trainer.after_update(lambda step: model[3].bias.add_(1e-3 * torch.randn(2)))
for step in trainer.steps(40):
    say("step", number=step.number)
    time.sleep(0.01)

with ema.applied():
    averaged = [tensor.clone() for tensor in model.state_dict().values()]
tensors = [*model.state_dict().values(), *averaged]
digest = xxhash.xxh3_128_hexdigest(b"".join(tensor.numpy().tobytes() for tensor in tensors))
say(
    "end",
    hash=digest,
    validation=trainer.last_validation,
    log=f"log-0-{os.getpid()}.csv" if trainer.is_main else None,
)
