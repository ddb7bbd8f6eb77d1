"""The three ways in which a step's gradients are summed over its micro-batches and ranks."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from ...storage.checkpoint.shards import local_of
from .exchange import finish_sum, sum_of_enclosed
from .gradients import GradientSum, is_finite
from .group import Group
from .tree import subtrees_by_rank
from .wrappers import without_reducing

# The bytes of a rank's subtrees, by their type.
Enclosure = dict[str, list[bytearray]]


class Reducer(ABC):
    """Sums the gradients of one attempt at one step."""

    # Each loss is multiplied by this, so that the reduced gradient is a sum over the ranks and not a mean.
    factor = 1

    def __init__(self, model: torch.nn.Module, parameters: Sequence[torch.Tensor], group: Group) -> None:
        self._model, self._parameters, self._group = model, parameters, group

    def computing(self, is_last: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def take(self, leaf: int | None, check: bool) -> bool:
        """Call it after each backward pass. With `check`, returns False if it finds a non-finite gradient."""
        return True

    @abstractmethod
    def finish_locally(self) -> tuple[int, bool]:
        """A bitmap of the parameters that have a gradient, and False if one is known not to be finite."""

    def enclosure(self, leaves: int) -> Enclosure:
        """Gradient data to send to every rank inside the step report, which saves a collective."""
        return {}

    @abstractmethod
    def exchange(self, leaves: int, used: int, scale: float, enclosures: list[Enclosure]) -> bool:
        """Leaves the sum times `scale` on the parameters. False if that is not finite."""


class _OwnReducer(Reducer):
    def __init__(self, model: torch.nn.Module, parameters: Sequence[torch.Tensor], group: Group) -> None:
        super().__init__(model, parameters, group)
        self._sum = GradientSum(parameters, group.world_size, group.device)

    def finish_locally(self) -> tuple[int, bool]:
        return self._sum.used, True

    def exchange(self, leaves: int, used: int, scale: float, enclosures: list[Enclosure]) -> bool:
        totals = {dtype: self._total(dtype, leaves, enclosures) for dtype in self._sum.lengths}
        for total in totals.values() if scale != 1 else ():
            total.mul_(scale)
        self._sum.give(totals, used)
        return all(map(is_finite, totals.values()))

    @abstractmethod
    def _total(self, dtype: torch.dtype, leaves: int, enclosures: list[Enclosure]) -> torch.Tensor: ...


class TreeReducer(_OwnReducer):
    """Sums over a fixed tree, so that the result has the same bits on any number of ranks."""

    def take(self, leaf: int | None, check: bool) -> bool:
        if leaf is not None:
            return self._sum.take(leaf, check)
        for parameter in self._parameters:
            parameter.grad = None
        return True

    def enclosure(self, leaves: int) -> Enclosure:
        most = max(map(len, subtrees_by_rank(self._group.world_size, leaves)))
        size = sum(length * dtype.itemsize for dtype, length in self._sum.lengths.items())
        if not self._group.can_enclose(most * size):
            return {}
        return {
            str(dtype): [bytearray(partial.numpy().data) for partial in tree.partials()]
            for dtype, tree in self._sum.trees.items()
            if self._sum.lengths[dtype]
        }

    def _total(self, dtype: torch.dtype, leaves: int, enclosures: list[Enclosure]) -> torch.Tensor:
        if str(dtype) in enclosures[0]:
            return sum_of_enclosed([each[str(dtype)] for each in enclosures], leaves, dtype)
        return finish_sum(self._group, self._sum.trees[dtype], leaves, self._sum.lengths[dtype], dtype)


class AllReducer(_OwnReducer):
    """Gradients accumulate on the parameters, and one all-reduce sums them."""

    def finish_locally(self) -> tuple[int, bool]:
        self._sum.take(0, check=False)
        return super().finish_locally()

    def _total(self, dtype: torch.dtype, leaves: int, enclosures: list[Enclosure]) -> torch.Tensor:
        total = self._sum.trees[dtype].total()
        if self._group.world_size > 1:
            self._group.all_reduce(total)
        return total


class WrapperReducer(Reducer):
    """DDP or FSDP2 takes the mean over the ranks during the backward pass."""

    def __init__(
        self,
        reduced: set[torch.Tensor],
        model: torch.nn.Module,
        parameters: Sequence[torch.Tensor],
        group: Group,
    ) -> None:
        super().__init__(model, parameters, group)
        self.factor = group.world_size
        self._loose = AllReducer(model, [each for each in parameters if each not in reduced], group)
        self._wrapped = [each for each in parameters if each in reduced]

    def computing(self, is_last: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if is_last else without_reducing(self._model)

    def finish_locally(self) -> tuple[int, bool]:
        return self._loose.finish_locally()[0], all(map(is_finite, self._gradients()))

    def exchange(self, leaves: int, used: int, scale: float, enclosures: list[Enclosure]) -> bool:
        for gradient in self._gradients() if scale != 1 else ():
            gradient.mul_(scale)
        return self._loose.exchange(leaves, used, scale / self.factor, enclosures)

    def _gradients(self) -> list[torch.Tensor]:
        return [local_of(each.grad) for each in self._wrapped if each.grad is not None]
