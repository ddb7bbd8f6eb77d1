"""The GPT in an FSDP2 loop: under a Guard, or resuming from its own checkpoints on the local disk."""

import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from workloads import build, loss, options, stamp

dist.init_process_group("gloo")
model, _, x, y, micro_size = build()
for module in (*model.blocks.layers, model):
    fully_shard(module)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def train(step):
    rows = torch.randint(len(x), (micro_size,))
    value = loss(model, (x[rows], y[rows]))
    value.backward()
    optimizer.step()
    optimizer.zero_grad()
    stamp("step", step, dist.get_world_size())
    return value


def state():
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def train_guarded():
    from outlast.trainer import Guard

    guard = Guard({"model": model, "optimizer": optimizer}, save_every=options.save_every)
    for step in guard.steps(options.steps):
        guard.check(loss=train(step))


def train_and_save():
    done = max((int(name) for name in os.listdir() if os.path.exists(f"{name}/.metadata")), default=0)
    if done:
        dcp.load(loaded := state(), checkpoint_id=str(done))
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
    for step in range(done + 1, options.steps):
        train(step)
        if step % options.save_every == 0:
            dcp.save(state(), storage_writer=dcp.FileSystemWriter(str(step), sync_files=False))


train_guarded() if options.has_guard else train_and_save()
