"""The ways in which a step's gradients are summed over its micro-batches and ranks.

The ranks sum first and exchange their step reports afterwards, so the reports also confirm the sums.
"""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import msgspec
import torch

from ...storage.checkpoint.shards import is_sharded, local_of
from ..common.tensors import numbers_in
from ..common.torch_private import multiply_each
from .buckets import GradientSum
from .exchange import start_sum, sum_of_enclosed
from .gradients import are_finite, local_norms
from .group import Group
from .mesh import Mesh
from .overlap import BackwardWatcher, BucketOrder, Filling
from .tree import TreeSum, subtrees_by_rank
from .wrappers import without_reducing


class Summary(msgspec.Struct, array_like=True):
    """A rank's part of the step report."""

    # A bitmap of the parameters that have a gradient.
    used: bytes
    # False if the rank knows of a gradient that is not finite.
    is_finite: bool
    # By bucket, the bytes of the rank's subtrees. That saves a collective if they are small.
    enclosed: list[list[bytearray]]
    filling: Filling


class SentTooEarly(Exception):
    """A gradient changed after its bucket had left. All ranks raise this, and the next attempt waits."""


class Reducer(ABC):
    """Sums the gradients of one attempt at one step."""

    # Each loss is multiplied by this, so that the reduced gradient is a sum over the ranks and not a mean.
    factor = 1

    def __init__(self) -> None:
        # After `complete`, the norms of some gradients.
        self.norms: dict[torch.Tensor, float] = {}

    def computing(self, is_last: bool) -> contextlib.AbstractContextManager[Any]:
        """Around a forward pass and its backward pass."""
        return contextlib.nullcontext()

    def backward(self, leaf: int | None, is_last: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def take(self, leaf: int | None, check: bool) -> bool:
        """Call it after each micro-batch. With `check`, returns False if it finds a non-finite gradient."""
        return True

    @abstractmethod
    def finish(self, expects_scale: bool) -> list[torch.Tensor]:
        """Waits for the sums. Returns the norms for `summary`, so that they can be read with the losses."""

    @abstractmethod
    def summary(self, norms: list[float]) -> Summary: ...

    @abstractmethod
    def complete(self, summaries: list[Summary], scale: float) -> bool:
        """Leaves the sum times `scale` on the parameters. False if that is not finite."""


class OwnReducer(Reducer):
    """Sums in buckets. With `order`, they leave during the last backward pass."""

    def __init__(self, gradients: GradientSum, group: Group, leaves: int, order: BucketOrder | None) -> None:
        super().__init__()
        self._sum, self._group, self._leaves = gradients, group, leaves
        buckets = gradients.buckets
        self._order = order if group.world_size > 1 and len(buckets) > 1 and not self._is_enclosed else None
        early = self._order.early(buckets) if self._order else []
        self._queue = [*early, *sorted(set(range(len(buckets))) - set(early))]
        self._early, self._started = len(early), 0
        self._filling = Filling()
        self._watcher: BackwardWatcher | None = None
        self._totals: dict[int, torch.Tensor] = {}
        self._gradients: dict[int, torch.Tensor] = {}

    def backward(self, leaf: int | None, is_last: bool) -> contextlib.AbstractContextManager[Any]:
        if not (self._order and is_last and leaf is not None):
            return contextlib.nullcontext()
        self._watcher = watcher = BackwardWatcher(self._sum.parameters, self._sum.buckets)

        def start_filled() -> None:
            while self._started < self._early and self._queue[self._started] in watcher.order:
                self._fill(self._queue[self._started], leaf)
                self._start_next(is_early=True)

        return watcher.watching(start_filled)

    def take(self, leaf: int | None, check: bool) -> bool:
        if watcher := self._watcher:
            self._filling = Filling([] if self._group.rank else watcher.order, watcher.changed())
        return True

    def finish(self, expects_scale: bool) -> list[torch.Tensor]:
        if self._is_enclosed:
            return []
        while self._started < len(self._queue):
            self._start_next(is_early=False)
        self._group.wait()
        if not expects_scale:
            self._gradients = self._sum.gradients_in(self._all_totals())
        return local_norms(list(self._gradients.values()))

    def summary(self, norms: list[float]) -> Summary:
        self.norms = dict(zip(self._gradients.values(), norms, strict=True))
        is_finite = are_finite(self._all_totals(), norms)
        enclosed = [
            [bytearray(partial.numpy().data) for partial in tree.partials()]
            for tree in (self._sum.trees if self._is_enclosed else ())
        ]
        used = self._sum.used.to_bytes(len(self._sum.parameters) // 8 + 1)
        return Summary(used, is_finite, enclosed, self._filling)

    def complete(self, summaries: list[Summary], scale: float) -> bool:
        if self._order and not self._order.learn([each.filling for each in summaries]):
            raise SentTooEarly
        for index, bucket in enumerate(self._sum.buckets if self._is_enclosed else ()):
            partials = [each.enclosed[index] for each in summaries]
            self._totals[index] = sum_of_enclosed(partials, self._leaves, bucket.dtype)
        totals, is_finite = self._all_totals(), all(each.is_finite for each in summaries)
        if scale != 1 or not self._gradients:
            multiply_each(totals if scale != 1 else [], scale)
            self._gradients, self.norms = self._sum.gradients_in(totals), {}
            is_finite = is_finite and self._check_scaled(totals)
        used = functools.reduce(int.__or__, (int.from_bytes(each.used) for each in summaries))
        for number, gradient in self._gradients.items():
            self._sum.parameters[number].grad = gradient if used >> number & 1 else None
        return is_finite

    @property
    def _is_enclosed(self) -> bool:
        return False

    def _fill(self, index: int, leaf: int) -> None:
        self._sum.take(index, leaf)

    def _check_scaled(self, totals: list[torch.Tensor]) -> bool:
        gradients = list(self._gradients.values())
        norms = numbers_in(local_norms(gradients))
        self.norms = dict(zip(gradients, norms, strict=True))
        return are_finite(totals, norms)

    def _drop_gradients(self) -> None:
        for parameter in self._sum.parameters:
            parameter.grad = None

    def _all_totals(self) -> list[torch.Tensor]:
        return [total for _, total in sorted(self._totals.items())]

    def _start_next(self, is_early: bool) -> None:
        index, self._started = self._queue[self._started], self._started + 1
        tree, self._sum.trees[index] = self._sum.trees[index], TreeSum()
        if self._group.world_size == 1 or not self._sum.buckets[index].length:
            self._totals[index] = tree.total() if tree.partials() else self._empty(index)
            return
        own = tree.partials()
        self._group.enqueue(lambda: self._totals.update({index: self._start(index, own)}), own, is_early)

    def _empty(self, index: int) -> torch.Tensor:
        return self._sum.buckets[index].new_vector(self._group.device)

    @abstractmethod
    def _start(self, index: int, own: list[torch.Tensor]) -> torch.Tensor:
        """Starts the collectives of one bucket, and returns the tensor that will have its total."""


class TreeReducer(OwnReducer):
    """Sums over a fixed tree, so that the result has the same bits on any number of ranks."""

    def take(self, leaf: int | None, check: bool) -> bool:
        super().take(leaf, check)
        gradients = [each.grad for each in self._sum.parameters if each.grad is not None] if check else []
        if leaf is not None:
            for index in self._queue[self._started :]:
                self._fill(index, leaf)
        self._drop_gradients()
        return leaf is None or are_finite(gradients)

    @functools.cached_property
    def _is_enclosed(self) -> bool:  # pyright: ignore[reportIncompatibleMethodOverride]
        group, buckets = self._group, self._sum.buckets
        most = max(map(len, subtrees_by_rank(group.world_size, self._leaves)))
        size = sum(bucket.length * bucket.dtype.itemsize for bucket in buckets)
        return not group.uses_nccl and group.can_enclose(most * size) and all(each.length for each in buckets)

    def _start(self, index: int, own: list[torch.Tensor]) -> torch.Tensor:
        bucket = self._sum.buckets[index]
        return start_sum(self._group, own, self._leaves, bucket.length, bucket.dtype)


class AllReducer(OwnReducer):
    """Gradients accumulate on the parameters, and one all-reduce sums each bucket."""

    def finish(self, expects_scale: bool) -> list[torch.Tensor]:
        for index in self._queue[self._started :]:
            self._fill(index, 0)
        self._drop_gradients()
        return super().finish(expects_scale)

    def _fill(self, index: int, leaf: int) -> None:
        self._sum.take(index, 0)

    def _start(self, index: int, own: list[torch.Tensor]) -> torch.Tensor:
        self._group.start_all_reduce(own[0])
        return own[0]


class _ReplicaReducer(AllReducer):
    """For the parameters that no wrapper reduces. It sums among the ranks that hold the same shards."""

    def __init__(self, gradients: GradientSum, group: Group, mesh: Mesh) -> None:
        super().__init__(gradients, group, 0, None)
        self._mesh = mesh

    def _check_scaled(self, totals: list[torch.Tensor]) -> bool:
        """The ranks hold different sums, so they go by the reports alone."""
        return True

    def _start_next(self, is_early: bool) -> None:
        if not self._mesh.is_model_parallel:
            return super()._start_next(is_early)
        index, self._started = self._queue[self._started], self._started + 1
        self._totals[index] = total = self._sum.trees[index].total()
        self._mesh.sum_over_data(total)


class WrapperReducer(Reducer):
    """DDP or FSDP2 takes the mean over the ranks during the backward pass."""

    def __init__(
        self,
        model: torch.nn.Module,
        wrapped: Sequence[torch.Tensor],
        loose: GradientSum,
        group: Group,
        mesh: Mesh,
    ) -> None:
        super().__init__()
        self.factor = mesh.data_size(group.world_size)
        self._model, self._wrapped, self._loose_parameters = model, wrapped, loose.parameters
        self._loose = _ReplicaReducer(loose, group, mesh)
        self._gradients: list[torch.Tensor] = []

    def computing(self, is_last: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if is_last else without_reducing(self._model)

    def finish(self, expects_scale: bool) -> list[torch.Tensor]:
        for parameter in self._loose_parameters:
            _place_gradient(parameter)
        self._gradients = [each.grad for each in self._wrapped if each.grad is not None]
        return local_norms(self._gradients) + self._loose.finish(expects_scale=False)

    def summary(self, norms: list[float]) -> Summary:
        own, summary = norms[: len(self._gradients)], self._loose.summary(norms[len(self._gradients) :])
        self.norms = dict(zip(self._gradients, own, strict=True))
        summary.is_finite = summary.is_finite and are_finite(self._gradients, own)
        return summary

    def complete(self, summaries: list[Summary], scale: float) -> bool:
        if scale != 1:
            multiply_each([local_of(each) for each in self._gradients], scale)
            self.norms = {}
        return self._loose.complete(summaries, scale / self.factor)


def _place_gradient(parameter: Any) -> None:
    """Under sequence parallelism, each rank is left with a summand of a replicated weight's gradient."""
    if is_sharded(parameter.grad) and parameter.grad.placements != parameter.placements:
        parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
