"""Random numbers are seeded by what is being computed, never by the rank that computes it."""

import random
import struct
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


def derive(seed: int, purpose: Purpose, number: int) -> int:
    return xxhash.xxh3_64_intdigest(struct.pack("<QQQ", seed % 2**64, purpose, number))


def seed_all(seed: int, device: torch.device | None = None) -> None:
    # Not torch.manual_seed, which visits every backend and costs too much to call for each sample.
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
