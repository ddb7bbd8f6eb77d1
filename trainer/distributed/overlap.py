"""Starts the exchange of each bucket as soon as the last backward pass has filled it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import msgspec
import torch

from ..common.torch_private import version_of
from .buckets import Bucket


class Filling(msgspec.Struct, array_like=True):
    """What a rank saw of its last backward pass. It is part of the step report."""

    # The buckets in the order in which they were filled. Only rank 0 sends it.
    order: list[int] = []
    # Those with a gradient that changed afterwards, as a shared weight's does under reentrant checkpointing.
    changed: list[int] = []


class BucketOrder:
    """All ranks must start the buckets in one order, so they take rank 0's of the step before."""

    def __init__(self) -> None:
        self._buckets: list[Bucket] | None = None
        self._early: list[int] = []
        self._held_back: set[int] = set()

    def early(self, buckets: list[Bucket]) -> list[int]:
        """The buckets to start during the pass. The others follow after it."""
        if buckets is not self._buckets:
            self._buckets, self._early, self._held_back = buckets, [], set()
        return self._early

    def learn(self, by_rank: list[Filling]) -> bool:
        """False if some rank may have sent a bucket too early."""
        self._held_back.update(index for each in by_rank for index in each.changed)
        was_sound = self._held_back.isdisjoint(self._early)
        self._early = [index for index in by_rank[0].order if index not in self._held_back]
        return was_sound


class BackwardWatcher:
    def __init__(self, parameters: Sequence[torch.Tensor], buckets: list[Bucket]) -> None:
        self.order: list[int] = []
        self._parameters, self._buckets = parameters, buckets
        self._missing = [len(bucket.numbers) for bucket in buckets]
        # Each gradient and its version, when the pass first got to it.
        self._seen: dict[int, tuple[torch.Tensor, int]] = {}

    @contextlib.contextmanager
    def watching(self, on_filled: Callable[[], None]) -> Iterator[None]:
        def hook(index: int, number: int, parameter: torch.Tensor) -> None:
            if number in self._seen or parameter.grad is None:
                return
            self._seen[number] = (parameter.grad, version_of(parameter.grad))
            self._missing[index] -= 1
            if not self._missing[index]:
                self.order.append(index)
                on_filled()

        handles = [
            self._parameters[n].register_post_accumulate_grad_hook(functools.partial(hook, index, n))
            for index, bucket in enumerate(self._buckets)
            for n in bucket.numbers
            if self._parameters[n].requires_grad
        ]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()

    def changed(self) -> list[int]:
        """Call it once, after the pass."""
        seen, self._seen = self._seen, {}
        changed = {
            number
            for number, (gradient, version) in seen.items()
            if self._parameters[number].grad is not gradient or version_of(gradient) != version
        }
        return [index for index in self.order if not changed.isdisjoint(self._buckets[index].numbers)]
