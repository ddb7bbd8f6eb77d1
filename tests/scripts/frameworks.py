"""What the scripts for Hugging Face and Lightning share. It imports nothing of Outlast."""

import json
import os
import sys
import time

import torch
import xxhash
from faults import due, inject, ordered, place_and_hash, say

OPTIONS = json.loads(sys.argv[1])
RANK, WORLD_SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
option = OPTIONS.get


def strike(where, step, model=None, loss=None, size=0):
    """Injects the faults that are due, and returns the loss."""
    for what in (*due(option("faults", []), where, step, RANK), *(ordered() if where == "loss" else ())):
        if what == "nan":
            loss = loss * float("nan")
        elif what == "nan_gradient":
            loss.register_hook(lambda gradient: gradient * float("nan"))
        elif what == "slow":
            time.sleep(option("slow_s"))
        else:
            inject(what, step, model)
    if size > option("fits", size) and step >= option("oom_from", 0):
        raise torch.OutOfMemoryError("out of memory, as the test has asked for")
    return loss


def say_step(model, number):
    if option("hashes"):
        say("step", number=number, **place_and_hash(model))
    elif RANK == 0:
        say("step", number=number)
    time.sleep(option("pace_s", 0))


def hash_of(model):
    tensors = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters()]
    return xxhash.xxh3_64_hexdigest(
        b"".join(each.detach().float().cpu().numpy().tobytes() for each in tensors)
    )


def say_end(model, **values):
    say("end", hash=hash_of(model), **values)
    if "TORCHELASTIC_RUN_ID" in os.environ and "OUTLAST_RUN_URL" not in os.environ:
        os._exit(0)  # Under torchrun, gloo's threads now and then abort the process as Python shuts down.
