"""A Trainer with all that makes the same bits hard: dropout, BatchNorm, augmentation and loader workers."""

import gc
import itertools
import json
import os
import random
import sys
import time
import traceback
from types import SimpleNamespace

import backends
import numpy as np
import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F
import xxhash
from faults import due, inject, little_memory, ordered, say
from torch import nn

from outlast.trainer import Batches, Loss, Trainer, init
from outlast.trainer.runtime import startup

defaults = {
    "steps": 40,
    "save_every": 10,
    "width": 16,
    "lr": 0.01,
    "workers": 0,
    "faults": [],
    "bad_samples": [],
    "all_nan": False,
    # Without dropout and BatchNorm, a split changes only the rounding.
    "smooth": False,
    "bytes_per_sample": 0,
    "ballast": 0,
    "own_group": False,
    "barrier_first": False,
    "reduce_at_end": True,
    "pause_s": 0,
    "awaits_uploads_until": 10**9,
    "cuda": False,
    # Trains until the file `stop` exists.
    "endless": False,
    "pace_s": 0,
    "hashes": False,
    "takes_orders": False,
    "collective_timeout_s": None,
    # A safeguard to undo, as backends.py names it.
    "without": None,
    # The first ranks see this many, and their replacements one fewer.
    "gpus": 0,
    "collects_garbage": True,
}
options = SimpleNamespace(**defaults | json.loads(sys.argv[1]))
if not options.collects_garbage:
    gc.disable()
if not options.cuda:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


class Augmented:
    """101 samples, so that each epoch ends in a batch too small for every rank to get some."""

    def __init__(self):
        self.x = torch.randn(101, 8)
        self.y = (self.x.sum(1) > 0).long()

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x = self.x[index] + 0.1 * (torch.randn(8) + random.random() + np.random.rand())
        bad = options.all_nan or index in options.bad_samples
        return x * float("nan") if bad else x, self.y[index], 1 + index % 7


class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        noisy = [] if options.smooth else [nn.BatchNorm1d(width), nn.Dropout(0.2)]
        self.body = nn.Sequential(nn.Linear(8, width), *noisy, nn.Tanh())
        self.head = nn.Linear(width, 2)
        self.sometimes = nn.Parameter(torch.zeros(2))
        self.never = nn.Parameter(torch.ones(3))
        self.ballast = nn.Parameter(torch.ones(options.ballast))

    def forward(self, x):
        logits = self.head(self.body(x))
        return logits + self.sometimes if not options.smooth and x[0, 0] > 1 else logits


def maybe_inject(where, step):
    rank = trainer.rank if "trainer" in globals() else int(os.environ.get("RANK", 0))
    injected = list(due(options.faults, where, step, rank))
    if options.takes_orders and where == "loss":
        injected += ordered()
    for what in injected:
        inject(what, step, globals().get("model"))
    return injected


def digest():
    tensors = model.state_dict().values()
    return xxhash.xxh3_128_hexdigest(b"".join(tensor.cpu().numpy().tobytes() for tensor in tensors))


def inject_in_transfer(*_):
    """A rank that catches up encodes its own state only to send it."""
    if ("catch_up", "encode") in itertools.pairwise(frame.name for frame in traceback.extract_stack()):
        maybe_inject("transfer", scheduler.last_epoch)


def loss(model, batch):
    x, y, tokens = batch
    step = scheduler.last_epoch + 1
    injected = maybe_inject("loss", step)
    if options.bytes_per_sample and step >= 5:
        with little_memory():
            torch.empty(len(x) * options.bytes_per_sample, dtype=torch.uint8)
    logits = model(x)
    logits.register_hook(
        lambda grad: grad * float("nan") if "nan" in maybe_inject("backward", step) else grad
    )
    value = (F.cross_entropy(logits, y, reduction="none") * tokens).sum() / tokens.sum()
    return Loss(value * float("nan") if "nan" in injected else value, tokens.sum())


backends.set_up(options.faults, lambda where: maybe_inject(where, scheduler.last_epoch + 1), options.without)
if options.gpus:
    startup.usable_gpus = lambda: options.gpus - (os.environ["TORCHELASTIC_RESTART_COUNT"] != "0")
if options.own_group:
    dist.init_process_group("gloo")
device = init(seed=1)
maybe_inject("start", 0)
if options.barrier_first:
    dist.barrier()
data = Batches(Augmented(), size=24, micro_size=8 if options.smooth else 5, workers=options.workers)
model = Net(options.width).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr)
scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [15, 33], 0.5)
optimizer.register_step_post_hook(lambda *_: maybe_inject("update", scheduler.last_epoch + 1) and None)
optimizer.register_state_dict_pre_hook(inject_in_transfer)
trainer = Trainer(model, optimizer, loss, data, scheduler=scheduler, save_every=options.save_every)
trainer._link.collective_timeout_s = options.collective_timeout_s or trainer._link.collective_timeout_s

try:
    for step in trainer.steps(10**6 if options.endless else options.steps):
        process = psutil.Process()
        usage = {"fds": process.num_fds(), "threads": process.num_threads(), "pid": process.pid}
        usage["device_bytes"] = (
            torch.cuda.mem_get_info()[1] - torch.cuda.mem_get_info()[0] if options.cuda else 0
        )
        place = {"rank": trainer.rank, "world_size": trainer.world_size, "hash": options.hashes and digest()}
        place["generation"] = trainer._session.plan.generation
        say("step", number=step.number, loss=step.loss, replayed=step.replayed, **place, **usage)
        time.sleep(options.pace_s)
        if os.path.exists("told"):
            maybe_inject("told", step.number)
        if step.replayed:
            maybe_inject("replay", step.number)
        if options.endless and trainer.is_main and os.path.exists("stop"):
            break
        if "break" in maybe_inject("body", step.number):
            break
        awaits_upload = step.number <= options.awaits_uploads_until and not options.endless
        if awaits_upload and (step.number + 1) % options.save_every == 0:
            # However slow the machine, checkpoints then fall on the steps that the tests expect.
            with trainer.paused():
                trainer._link.slot_is_free.wait()
        if options.pause_s and step.number == 3 and trainer.is_main:
            with trainer.paused():
                say("paused")
                time.sleep(options.pause_s)
except ValueError:
    maybe_inject("handler", 0)
    raise

maybe_inject("end", 0)
ranks = torch.ones(1, device=device)
if options.reduce_at_end:
    dist.all_reduce(ranks)
say(
    "end",
    hash=digest(),
    ranks=int(ranks),
    step=scheduler.last_epoch,
    head=model.head.weight.flatten()[:32].tolist(),
)
dist.destroy_process_group()
