"""A seeded permutation of an epoch that is computed as needed, so a large one costs no memory."""

import functools

import numpy as np

from ..common.seeding import Purpose, derive

_SORTED_UP_TO = 2**16
_ROUNDS = 6


def shuffled(seed: int, epoch: int, length: int, start: int, end: int) -> np.ndarray:
    """Items `start` to `end` of the epoch's permutation of range(length)."""
    key = derive(seed, Purpose.ORDER, epoch)
    if length <= _SORTED_UP_TO:
        return _small_permutation(key, length)[start:end]
    half_bits = ((length - 1).bit_length() + 1) // 2
    indices = _feistel(np.arange(start, end, dtype=np.uint64), key, half_bits)
    # Cycle walking: the network permutes a range of 4^k, so reapply it to any index that is too large.
    while (outside := indices >= length).any():
        indices[outside] = _feistel(indices[outside], key, half_bits)
    return indices.astype(np.int64)


@functools.lru_cache(maxsize=4)
def _small_permutation(key: int, length: int) -> np.ndarray:
    # Not numpy's shuffle, whose results may change between its releases.
    return np.argsort(_mix(np.arange(length, dtype=np.uint64) + np.uint64(key)), kind="stable")


def _feistel(values: np.ndarray, key: int, half_bits: int) -> np.ndarray:
    bits, mask = np.uint64(half_bits), np.uint64(2**half_bits - 1)
    left, right = values >> bits, values & mask
    for number in range(_ROUNDS):
        left, right = right, left ^ (_mix(right + np.uint64(derive(key, Purpose.ORDER, number))) & mask)
    return (left << bits) | right


def _mix(values: np.ndarray) -> np.ndarray:
    """The SplitMix64 finalizer."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
