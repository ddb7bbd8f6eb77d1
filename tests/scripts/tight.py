"""A wrapped model on which some ranks run out of memory in one place, until the micro-batch is small."""

import json
import os
import sys

import torch
from torch import nn

from outlast.trainer import Batches, Guard, Trainer, init

options = json.loads(sys.argv[1])
init(seed=0)
samples, last_size = torch.randn(96, 4), 0


def run_out_in(place):
    is_tight = place == options["where"] and int(os.environ["RANK"]) in options["tight_ranks"]
    if is_tight and last_size > 2:
        raise torch.OutOfMemoryError(f"in {place}")


def loss(model, batch, checks=run_out_in):
    global last_size
    last_size = len(batch)
    checks("forward")
    hidden = model(batch)
    hidden.register_hook(lambda _: checks("backward"))
    return (hidden - batch[:, :1]).square().mean()


def build():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))


plain = build()
optimizer = torch.optim.SGD(plain.parameters(), 0.1)
for batch in samples.split(8)[:6]:
    optimizer.zero_grad()
    loss(plain, batch, checks=lambda _: None).backward()
    optimizer.step()

model = build()
if options["wrap"] == "fsdp":
    from torch.distributed.fsdp import fully_shard

    fully_shard(model)
elif options["wrap"] == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
optimizer, data = torch.optim.SGD(model.parameters(), 0.1), Batches(samples, 8, 4, shuffle=False)
optimizer.register_step_pre_hook(lambda *_: run_out_in("update"))
if options["loop"] == "trainer":
    Trainer(model, optimizer, loss, data, save_every=2).fit(6)
else:
    guard = Guard({"model": model, "optimizer": optimizer}, data=data, save_every=2)
    for _ in guard.steps(6):
        optimizer.zero_grad()
        for batch, factor in guard.micro_batches():
            (loss(model, batch) * factor).backward()
        optimizer.step()

whole = [getattr(each, "full_tensor", each.detach)() for each in model.parameters()]
gap = max(
    float((ours - its.detach()).abs().max()) for ours, its in zip(whole, plain.parameters(), strict=True)
)
print("end", json.dumps({"gap": gap}))
