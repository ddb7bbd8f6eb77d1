"""One model in each parallel layout, in a Trainer or in a loop of its own under a Guard."""

import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.nn.functional as F
import xxhash
from faults import due, inject, ordered, place_and_hash, say
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from outlast.trainer import Batches, Ema, Guard, Trainer, Validation, init
from outlast.trainer.checkpoint.staging import Staging
from outlast.trainer.memory.budget import Budget
from outlast.trainer.runtime.connect import link_to

defaults = {
    "layout": "plain",
    "guard": False,
    "steps": 12,
    "save_every": 1000,
    "faults": [],
    "pace_s": 0,
    # Takes a snapshot in memory after every step, however quick the machine is.
    "eager": True,
    "cuda": False,
    "width": 8,
    "dropout": 0,
    "decay": 0.97,
    "hashes": False,
}
options = SimpleNamespace(**defaults | json.loads(sys.argv[1]))
if not options.cuda:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
device = init(seed=5)
rank, world_size, layout = dist.get_rank(), dist.get_world_size(), options.layout
coming, furthest = [0], [0]


def meet_faults(where):
    injected = [*due(options.faults, where, coming[0], rank), *(ordered() if where == "loss" else ())]
    for what in injected:
        inject(what, coming[0], model)
    return injected


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        width = options.width
        self.first, self.norm = nn.Linear(5, width), nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.head = nn.Linear(width, 2)

    def forward(self, x):
        if self.first:
            x = self.norm(self.first(F.dropout(x, options.dropout, self.training)))
        return self.head(self.down(self.up(x).tanh())).mean(1) if self.head else x


def split(mesh):
    """The norm works on half of the sequence, so each rank gets a summand of its gradient."""
    plan = {
        "first": PrepareModuleOutput(output_layouts=Replicate(), desired_output_layouts=Shard(1)),
        "norm": SequenceParallel(),
        "up": ColwiseParallel(input_layouts=Shard(1)),
        "down": RowwiseParallel(),
    }
    parallelize_module(model, mesh, plan)


def shard(mesh):
    for module in (model.up, model):
        fully_shard(module, mesh=mesh)


x = torch.randn(53, 4, 5)
samples = torch.utils.data.TensorDataset(x, x[:, 0, :2].sin())
model, replicas = Model().to(device), None
if layout in ("tp", "fsdp_tp", "hsdp", "half", "pipeline"):
    mesh = init_device_mesh(device.type, (world_size // 2, 2), mesh_dim_names=("dp", "inner"))
if layout in ("tp", "fsdp_tp"):
    split(mesh["inner"])
if layout in ("fsdp_tp", "half"):
    shard(mesh["dp"])
elif layout in ("fsdp", "hsdp"):
    shard(mesh if layout == "hsdp" else init_device_mesh(device.type, (world_size,)))
elif layout in ("ddp", "zero"):
    model = nn.parallel.DistributedDataParallel(model)
elif layout == "pipeline":
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    is_last = mesh["inner"].get_local_rank()
    for name in ("first", "norm") if is_last else ("up", "down", "head"):
        setattr(model, name, None)
    stage = PipelineStage(model, is_last, 2, device, group=mesh["inner"].get_group())
    pipeline = ScheduleGPipe(stage, 2, loss_fn=F.mse_loss)
if layout in ("tp", "pipeline"):
    replicas = mesh["dp"]

groups = [{"params": [each for each in model.parameters() if each.dim() == dim]} for dim in (2, 1)]
if layout == "zero":
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizer = ZeroRedundancyOptimizer(groups, torch.optim.AdamW, lr=0.02)
else:
    optimizer = torch.optim.AdamW(groups, lr=0.02)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, options.decay)
optimizer.register_step_post_hook(lambda *_: meet_faults("update") and None)


def die_in_load(_):
    if rank == 1 and Path("kill-in-load").exists():
        Path("kill-in-load").unlink()
        inject("kill", 0)


optimizer.register_load_state_dict_post_hook(die_in_load)
copy, memory = Staging.copy, link_to(None).memory
if options.eager:
    Budget.allows = lambda *_: True


def copy_in_halves(staging, targets, sources):
    copy(staging, targets[: len(targets) // 2], sources[: len(targets) // 2])
    meet_faults("snapshot")
    copy(staging, targets, sources)
    written[:] = [staging.memory]


Staging.copy, written = copy_in_halves, []


def begin_step(number):
    coming[0] = number
    meet_faults("copy")  # The agent has only just been given the last snapshot.
    while options.eager and memory.is_sealing():
        time.sleep(0.001)
    # Now every rank's snapshot of the last step is whole.
    dist.barrier()
    if "flip" in meet_faults("memory"):
        written[0][100] ^= 1
    if number <= furthest[0]:
        meet_faults("replay")
    furthest[0] = max(furthest[0], number)
    time.sleep(options.pace_s)


def loss(model, batch):
    factor = float("nan") if model.training and "nan" in meet_faults("loss") else 1
    return F.mse_loss(model(batch[0]), batch[1]) * factor


def say_step(**values):
    say("step", **values, world_size=world_size, **place_and_hash(model) if options.hashes else {})


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def average_gradients():
    for parameter in model.parameters():
        if isinstance(parameter.grad, DTensor):
            parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
        if replicas:
            local = parameter.grad.to_local() if isinstance(parameter.grad, DTensor) else parameter.grad
            dist.all_reduce(local.div_(replicas.size()), group=replicas.get_group())


def train_under_guard():
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    guard = Guard(parts, data=Batches(samples, 12, drop_last=True), save_every=options.save_every)
    for number in guard.steps(options.steps):
        begin_step(number)
        optimizer.zero_grad()
        if layout == "pipeline":
            meet_faults("loss")
            pipeline.step(target=guard.batch[1]) if is_last else pipeline.step(guard.batch[0])
        else:
            (value := loss(model, guard.batch)).backward()
            guard.check(loss=value)
        average_gradients()
        optimizer.step()
        scheduler.step()
        say_step(number=coming[0])
    return {}


def train_under_trainer():
    features = {"clip_norm": 0.3, "ema": Ema(0.9), "validation": Validation(Batches(samples, 10), every=50)}
    data = Batches(samples, size=16, micro_size=6)
    trainer = Trainer(
        model, optimizer, loss, data, scheduler=scheduler, save_every=options.save_every, **features
    )
    trainer.before_step(begin_step)
    for step in trainer.steps(options.steps):
        say_step(number=step.number, loss=step.loss, grad_norm=step.grad_norm)
        if Path("stop").exists():
            break
    return trainer.last_validation


validation = train_under_guard() if options.guard else train_under_trainer()
weights = [None] * world_size
dist.all_gather_object(weights, [whole(each).detach().cpu().numpy().tobytes() for each in model.parameters()])
say(
    "end",
    hash=xxhash.xxh3_64_hexdigest(repr(sorted(set(map(tuple, weights)))).encode()),
    validation=validation,
)
