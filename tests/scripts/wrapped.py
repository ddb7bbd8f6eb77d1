"""One model, plain or under DDP or FSDP2, in a Trainer or in a loop of its own under a Guard."""

import json
import os
import sys
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.distributed.nn
import torch.nn.functional as F
from faults import due, inject, say
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from outlast.trainer import Batches, Ema, Guard, Loss, PerRank, Trainer, Validation, init

defaults = {"wrapper": None, "guard": False, "steps": 24, "faults": [], "exact": True, "synced": False}
options = SimpleNamespace(**defaults | json.loads(sys.argv[1]))
os.environ["CUDA_VISIBLE_DEVICES"] = ""
init(seed=5)
rank, world_size = dist.get_rank(), dist.get_world_size()


class CpuSyncNorm(nn.SyncBatchNorm):
    """torch's own runs on a GPU only. This one also has a collective in its forward and its backward pass."""

    def forward(self, x):
        return x - 1e-9 * dist.nn.all_reduce(x.mean(0)) if self.training else x


class Count:
    value = 0

    def state_dict(self):
        return {"value": torch.tensor([self.value] * (rank + 1))}

    def load_state_dict(self, saved):
        assert len(saved["value"]) == rank + 1
        self.value = int(saved["value"][0])


def build():
    norm = CpuSyncNorm(7) if options.synced else nn.Identity()
    # Two rows, so that a third rank has an empty shard.
    model = nn.Sequential(nn.Linear(5, 7), norm, nn.Tanh(), nn.Linear(7, 2))
    model.table = nn.Parameter(torch.randn(1001, 300), requires_grad=False)
    return model


x = torch.randn(53, 5)
samples = torch.utils.data.TensorDataset(x, x[:, :2].sin(), torch.arange(53) % 3 + 1)
first = (model := build()).state_dict()
if options.wrapper == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
elif options.wrapper == "fsdp":
    with torch.device("meta"):
        model = model if options.guard else build()
    model[0] = checkpoint_wrapper(model[0])
    mesh = init_device_mesh("cpu", (world_size,))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    if not options.guard:
        model.to_empty(device="cpu")
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=0.02)
coming = [0]


def loss(model, batch):
    injected = list(due(options.faults, "loss", coming[0], rank))
    for what in injected:
        inject(what, coming[0])
    inputs, targets, tokens = batch
    errors = F.mse_loss(model(inputs), targets, reduction="none").mean(1) * (
        float("nan") if "nan" in injected else 1
    )
    return errors.mean() if options.guard else Loss((errors * tokens).sum() / tokens.sum(), tokens.sum())


data, count = Batches(samples, size=16, micro_size=3), Count()
if options.guard:
    guard = Guard({"model": model, "optimizer": optimizer, "count": PerRank(count)}, data=data, save_every=5)
    for coming[0] in guard.steps(options.steps):
        optimizer.zero_grad()
        for batch, factor in guard.micro_batches():
            (value := factor * loss(model, batch)).backward()
            guard.check(loss=value)
        optimizer.step()
        count.value += 1
        say("step", number=coming[0])
    say("end", count=count.value)
else:
    validation = Validation(Batches(samples, 10), every=9, best="loss")
    features = {"clip_norm": 0.3, "ema": Ema(0.9), "validation": validation, "pretrained": first}
    trainer = Trainer(model, optimizer, loss, data, save_every=5, exact=options.exact, **features)
    trainer.before_step(lambda step: coming.__setitem__(0, step))
    for step in trainer.steps(options.steps):
        with torch.no_grad():
            model(x[:1])  # FSDP2 leaves the root unsharded after this.
        say("step", number=step.number, loss=step.loss, grad_norm=step.grad_norm)
        if "break" in due(options.faults, "body", step.number, rank):
            break
    say("end", validation=trainer.last_validation)
dist.barrier()
dist.destroy_process_group()
