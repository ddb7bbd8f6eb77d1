"""A model with every odd layer, and odd optimizers: under a Trainer, or under a Guard with DDP."""

import json
import os
import sys
from types import SimpleNamespace

import torch
import xxhash
from faults import due, inject, say
from odd_parts import LAYERS, build, loss_of, samples
from torch import nn

from outlast.storage.checkpoint.codec import pack
from outlast.trainer import Batches, Guard, Trainer, Validation, init

defaults = {"faults": [], "guard": False, "replicated": None, "wasteful": False}
options = SimpleNamespace(**defaults | json.loads(sys.argv[1]))
os.environ["CUDA_VISIBLE_DEVICES"] = ""
init(seed=0)


def meet_faults(step, rank):
    for what in due(options.faults, "body", step, rank):
        inject(what, step)


if options.guard:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    # Each rank's attributes and late buffers follow from its own data.
    model = nn.parallel.DistributedDataParallel(build(["Attributes", "LateBuffer"], "adagrad", "none")[0])
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    guard = Guard(state, data=Batches(samples(), 8), save_every=2)
    for step in guard.steps(8):
        optimizer.zero_grad()
        loss_of(model, guard.batch).backward()
        optimizer.step()
        scheduler.step()
        meet_faults(step, guard.rank)
elif options.replicated:
    model, odd, _ = build(*options.replicated, "none")
    model = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
    guard = Guard({"model": model, "optimizer": odd.given}, data=Batches(samples(), 8))
    for step in guard.steps(8):
        odd.before(step)
        model.zero_grad()
        loss = loss_of(model, guard.batch)
        torch.distributed.barrier()  # So that the survivor has finished the step before.
        meet_faults(step, guard.rank)
        loss.backward()
        odd.given.step()
elif options.wasteful:
    model, odd, _ = build([], "listed", "none")
    model.register_forward_hook(lambda module, *_: setattr(module, "stash", torch.zeros(5_000_000)))
    Trainer(model, odd.given, loss_of, Batches(samples(), 8)).fit(2)
else:
    # Two layers are left out, because they go by the micro-batches of a rank.
    model, odd, schedulers = build(
        sorted(LAYERS.keys() - {"ExtraState", "OwnNoise"}), "masters", "nested_late"
    )
    # On several ranks, a validation leaves no trace in the model.
    validation = Validation(Batches(samples()[:8], 4), every=3) if os.environ["WORLD_SIZE"] != "1" else None
    data = Batches(samples(), 8, 4)
    trainer = Trainer(
        model, odd.given, loss_of, data, scheduler=schedulers, save_every=3, validation=validation
    )
    for step in trainer.steps(8):
        meet_faults(step.number, trainer.rank)
compared = model.named_parameters() if options.guard or options.replicated else model.state_dict().items()
say("end", hash=xxhash.xxh3_64_hexdigest(pack(dict(sorted(compared)))))
