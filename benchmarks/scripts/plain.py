"""One step of plain DDP, with the micro-batches that a Trainer would give this rank."""

import contextlib

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from workloads import build, loss, options, stamp

dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
model, optimizer, x, y, micro_size = build()
wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True, bucket_cap_mb=options.bucket_mib)


def train(step):
    turns = max(1, options.micro_batches // world_size)
    for turn in range(1, turns + 1):
        rows = torch.randint(len(x), (micro_size,))
        with contextlib.nullcontext() if turn == turns else wrapped.no_sync():
            (loss(wrapped, (x[rows], y[rows])) / turns).backward()
    optimizer.step()
    optimizer.zero_grad()
    stamp("step", step, world_size)
