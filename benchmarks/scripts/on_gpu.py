"""One job in bf16, in a Trainer or in a plain DDP loop. If GPUs are few, its ranks share the first."""

import contextlib
import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset
from workloads import build, loss, options, stamp

if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
    # NCCL lets ranks share a GPU if it takes them for different hosts.
    os.environ.update(NCCL_HOSTID=os.environ["LOCAL_RANK"], NCCL_NET="Socket", LOCAL_RANK="0")


def built(device):
    stamp("started")
    model, _, x, y, micro_size = build()
    optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=1e-4, fused=True)
    stamp("built")
    return model, optimizer, x, y, micro_size


def under_trainer():
    from outlast.trainer import Batches, Trainer, init

    model, optimizer, x, y, micro_size = built(init(seed=0))
    data = Batches(TensorDataset(x, y), options.micro_batches * micro_size, micro_size, drop_last=True)
    trainer = Trainer(model, optimizer, loss, data, precision="bf16", save_every=options.save_every)
    for step in trainer.steps(options.steps):
        stamp("step", step.number, trainer.world_size)


def in_own_loop():
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    torch.get_device_module(device).set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    model, optimizer, x, y, micro_size = built(device)
    path, done, world_size = f"{options.stamps}.pt", 0, dist.get_world_size()
    if os.path.exists(path):
        saved = torch.load(path)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["step"]
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True) if world_size > 1 else model
    writer = dcp.FileSystemWriter(
        f"{path}.d", sync_files=False, thread_count=4, cache_staged_state_dict=device.type == "cuda"
    )
    turns, upload = options.micro_batches // world_size, None
    for step in range(done + 1, options.steps + 1):
        for turn in range(1, turns + 1):
            rows = torch.randint(len(x), (micro_size,))
            batch = [each[rows].to(device, non_blocking=True) for each in (x, y)]
            with wrapped.no_sync() if turn < turns and world_size > 1 else contextlib.nullcontext():
                with torch.autocast(device.type, torch.bfloat16):
                    value = loss(wrapped, batch) / turns
                value.backward()
        optimizer.step()
        optimizer.zero_grad()
        stamp("step", step, world_size, value.item())
        if step % options.save_every:
            continue
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        if options.saves_with == "async_save":
            if upload:
                upload.result()
            upload = dcp.async_save(state, storage_writer=writer)
        elif dist.get_rank() == 0:
            torch.save(state, f"{path}.partial")
            os.replace(f"{path}.partial", path)
    if upload:
        upload.result()


under_trainer() if options.has_trainer else in_own_loop()
