"""Hashes frozen parameters, and copies one to the host for that only if it may have changed."""

import math

import torch

from ...storage.checkpoint.hashes import bits_of, hash_of
from ...storage.checkpoint.shards import local_of
from ..common import devices
from ..common.torch_private import version_of

_SUMMED_AT_ONCE = 2**24


class FrozenHashes:
    def __init__(self) -> None:
        # By name: the tensor's version, its fingerprint and its hash.
        self._known: dict[str, tuple[int, int, int]] = {}

    def of(self, name: str, tensor: torch.Tensor) -> int:
        if not devices.accelerator_of(tensor) or not local_of(tensor).numel():
            return hash_of(tensor)
        mark = version_of(tensor), _fingerprint(local_of(tensor))
        if name not in self._known or self._known[name][:2] != mark:
            self._known[name] = (*mark, hash_of(tensor))
        return self._known[name][2]


def _fingerprint(tensor: torch.Tensor) -> int:
    """Reveals a write through `.data`. Summing rows and columns apart also shows values that have moved."""
    sums = []
    for bits in bits_of(tensor).flatten().split(_SUMMED_AT_ONCE):
        width = math.isqrt(len(bits))
        square = bits[: width * width].view(width, width)
        sums += [square.sum(0), square.sum(1), bits[width * width :].long()]
    return hash_of(torch.cat(sums))
