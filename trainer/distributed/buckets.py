"""Moves gradients between a model's parameters and the flat vectors, or buckets, in which they are summed."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...storage.checkpoint.shards import is_sharded, local_of, shard_like
from ..common.torch_private import add_each, copy_each, zero_each
from .group import Group
from .tree import TreeSum

# Keeps each gradient aligned for fused optimizers.
_ALIGNMENT = 16
# More buckets start the exchange sooner, and each costs a few collectives.
_BUCKETS = 8
_MIB = 1024**2


class _Limits(NamedTuple):
    least_bytes: float
    most_bytes: float


def _limits_of(group: Group, exact: bool) -> _Limits:
    if group.uses_nccl:
        return _Limits(_MIB, 128 * _MIB)
    if not exact and group.world_size > 2:
        # A value's place in the vector sets gloo's order of additions, and 0.1 summed one whole vector.
        return _Limits(math.inf, math.inf)
    # Within a node, gloo works on the cores that run the backward pass, so overlap gains little.
    return _Limits(16 * _MIB if len(group.node_sizes) == 1 else _MIB, 32 * _MIB)


class _Place(NamedTuple):
    # The parameter's.
    number: int
    shape: torch.Size
    strides: tuple[int, ...]
    start: int


class Bucket:
    """The positions of some gradients in one vector. Half-precision gradients are summed in float32."""

    def __init__(self, dtype: torch.dtype, shapes: dict[int, torch.Size], world_size: int) -> None:
        self.dtype, self.length, self.numbers = dtype, 0, sorted(shapes)
        self._places: list[_Place] = []
        self._gaps: list[slice] = []
        for number, shape in sorted(shapes.items()):
            self._places.append(
                _Place(number, shape, torch.empty(shape, device="meta").stride(), self.length)
            )
            self._pad(self.length + shape.numel(), _ALIGNMENT)
        self._pad(self.length, _ALIGNMENT * world_size)

    def new_vector(self, device: torch.device) -> torch.Tensor:
        vector = torch.empty(self.length, dtype=self.dtype, device=device)
        zero_each([vector[gap] for gap in self._gaps])
        return vector

    def views(self, vector: torch.Tensor) -> list[torch.Tensor]:
        """In the order of `numbers`."""
        return [vector.as_strided(shape, strides, start) for _, shape, strides, start in self._places]

    def _pad(self, end: int, multiple: int) -> None:
        self.length = end + -end % multiple
        self._gaps += [slice(end, self.length)] * (end < self.length)


@functools.lru_cache(maxsize=2)
def _buckets_of(
    kinds: tuple[tuple[torch.dtype, torch.Size], ...],
    order: tuple[int, ...],
    world_size: int,
    limits: _Limits,
) -> list[Bucket]:
    dtypes = [torch.promote_types(dtype, torch.float32) for dtype, _ in kinds]
    sizes = [shape.numel() * dtype.itemsize for dtype, (_, shape) in zip(dtypes, kinds, strict=True)]
    enough = min(max(sum(sizes) // _BUCKETS, limits.least_bytes), limits.most_bytes)
    groups: list[list[int]] = []
    # By dtype: the group that is being filled, and its size.
    unfilled: dict[torch.dtype, tuple[list[int], int]] = {}
    for number in order:
        group, size = unfilled.pop(dtypes[number], ([], 0))
        groups += [group] * (not group)
        group.append(number)
        if size + sizes[number] < enough:
            unfilled[dtypes[number]] = (group, size + sizes[number])
    return [Bucket(dtypes[group[0]], {n: kinds[n][1] for n in group}, world_size) for group in groups]


class GradientSum:
    """One attempt's gradients on one rank. Of a sharded parameter, it takes this rank's shard."""

    def __init__(
        self, parameters: Sequence[torch.Tensor], order: tuple[int, ...], group: Group, exact: bool
    ) -> None:
        """`order` has the parameters' numbers, in the order in which a backward pass should reach them."""
        self.parameters, self._device = parameters, group.device
        kinds = tuple((each.dtype, _local(each).shape) for each in parameters)
        self.buckets = _buckets_of(kinds, order, group.world_size, _limits_of(group, exact))
        self.trees = [TreeSum() for _ in self.buckets]
        # Bit n is set if parameter n had a gradient in some micro-batch.
        self.used = 0

    @torch.no_grad()
    def take(self, index: int, leaf: int) -> None:
        """Adds the gradients of one bucket's parameters to its sum."""
        bucket, tree, node = self.buckets[index], self.trees[index], range(leaf, leaf + 1)
        # Adding directly into the sibling's vector gives the same bits, and saves allocating another.
        sibling = tree.pop_sibling(node)
        node, vector = sibling or (node, bucket.new_vector(self._device))
        targets, gradients, unused = [], [], []
        for number, view in zip(bucket.numbers, bucket.views(vector), strict=True):
            if (gradient := self.parameters[number].grad) is None:
                unused.append(view)
                continue
            self.used |= 1 << number
            targets.append(view)
            is_ready = gradient.layout is torch.strided and gradient.device == self._device
            gradients.append(_local(gradient if is_ready else gradient.to_dense().to(self._device)))
        if sibling:
            add_each(targets, gradients)
            add_each(unused, 0)  # Turns -0 into 0, as adding another rank's zeros would.
        else:
            copy_each(targets, gradients)
            zero_each(unused)
        tree.add(node, vector)

    @torch.no_grad()
    def gradients_in(self, totals: list[torch.Tensor]) -> dict[int, torch.Tensor]:
        """By the parameter's number, each in the form that its parameter takes."""
        gradients, copies, sources = {}, [], []
        for bucket, total in zip(self.buckets, totals, strict=True):
            for number, gradient in zip(bucket.numbers, bucket.views(total), strict=True):
                parameter = self.parameters[number]
                local = _local(parameter)
                if local.layout is not torch.strided:
                    gradient = gradient.to(local.device, local.dtype).to_sparse(layout=local.layout)
                elif local.dtype != bucket.dtype or local.device != self._device or not local.is_contiguous():
                    sources.append(gradient)
                    copies.append(gradient := torch.empty_like(local))
                gradients[number] = gradient if local is parameter else shard_like(parameter, gradient)
        copy_each(copies, sources)
        return gradients


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return local_of(tensor) if is_sharded(tensor) else tensor
