"""Random numbers are seeded by what is being computed, never by the rank that computes it."""

import contextlib
import random
import struct
from collections.abc import Iterator
from enum import IntEnum

import numpy as np
import torch
import xxhash


class Purpose(IntEnum):
    ORDER = 0
    SAMPLE = 1
    COLLATE = 2
    MICRO_BATCH = 3
    UPDATE = 4
    BEFORE_STEP = 5
    VALIDATION = 6
    SHARD = 7
    RANK = 8


def derive(seed: int, purpose: Purpose, number: int) -> int:
    return xxhash.xxh3_64_intdigest(struct.pack("<QQQ", seed % 2**64, purpose, number))


def seed_all(seed: int, device: torch.device | None = None) -> None:
    # Not torch.manual_seed, which visits every backend and costs too much to call for each sample.
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextlib.contextmanager
def keeping_generators(device: torch.device) -> Iterator[None]:
    """Restores all RNG states on exit, so that seeding inside does not affect the user's random numbers."""
    python, numpy = random.getstate(), np.random.get_state()
    # On the CPU, fork_rng gets no devices, but still needs a device type that torch knows.
    kind = "cuda" if device.type == "cpu" else device.type
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=kind):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
