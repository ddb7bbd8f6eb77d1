"""An order of the user's own, such as weighted sampling or batches of several scales."""

import bisect
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ...ops.errors import UsageError
from ..common.seeding import Purpose, derive, keeping_generators, seed_all

# Epochs may differ in length, so each gets a fixed range of the cursor that is longer than any epoch.
EPOCH_STRIDE = 10**10
MAX_KEYS = 10**8


class Epoch(NamedTuple):
    keys: list[Any]
    # Where each batch ends.
    ends: list[int]

    def end_of_batch_at(self, offset: int) -> int | None:
        index = bisect.bisect_right(self.ends, offset)
        return self.ends[index] if index < len(self.ends) else None


class OwnOrder:
    def __init__(self, order: Any, size: int, drop_last: bool) -> None:
        if hasattr(order, "__next__") or not (callable(order) or isinstance(order, Iterable)):
            raise UsageError(
                f"order must be a sampler, a list, or a function of the epoch; got {type(order).__name__}."
            )
        if any(getattr(each, "num_replicas", 1) > 1 for each in (order, getattr(order, "sampler", None))):
            raise UsageError("order must cover the global batch, so it cannot be a DistributedSampler.")
        self._order, self._size, self._drop_last = order, size, drop_last
        self._epochs: dict[tuple[int, int], Epoch] = {}

    def of(self, seed: int, epoch: int) -> Epoch:
        if (seed, epoch) not in self._epochs:
            # Two epochs are cached, because loaders prefetch into the next one.
            self._epochs = dict(list(self._epochs.items())[-1:]) | {(seed, epoch): self._draw(seed, epoch)}
        return self._epochs[seed, epoch]

    def _draw(self, seed: int, epoch: int) -> Epoch:
        order: Any = self._order
        key = derive(seed, Purpose.ORDER, epoch)
        with keeping_generators(torch.device("cpu")):
            seed_all(key)
            for sampler in (order, getattr(order, "sampler", None)):
                if set_epoch := getattr(sampler, "set_epoch", None):
                    set_epoch(epoch)
                if isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
                    generator.manual_seed(key)
            drawn: Any = order if isinstance(order, Iterable) else order(epoch)
            items: list[Any] = list(
                itertools.islice(drawn.tolist() if hasattr(drawn, "tolist") else drawn, MAX_KEYS + 1)
            )
        if len(items) > MAX_KEYS:
            raise UsageError(f"order gives more than {MAX_KEYS} keys in an epoch.")
        if items and all(isinstance(item, list) for item in items):
            keys, ends = (
                [key for batch in items for key in batch],
                list(itertools.accumulate(map(len, filter(None, items)))),
            )
            if (largest := max(map(len, items))) > self._size:
                raise UsageError(
                    f"order gives a batch of {largest}, and size ({self._size}) must be its largest."
                )
        else:
            keys, ends = items, list(range(self._size, len(items) + 1, self._size))
            ends += [len(items)] if len(items) % self._size and not self._drop_last else []
        if not ends:
            raise UsageError(f"order gives no batch in epoch {epoch}.")
        return Epoch(keys, ends)
