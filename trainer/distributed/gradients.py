"""Moves gradients between a model's parameters and the flat vectors in which they are summed."""

import cmath
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...storage.checkpoint.shards import is_sharded, local_of
from ..common.torch_private import norms_of
from .tree import TreeSum

# Lets a vector be cut into equal slices, and keeps each gradient aligned for fused optimizers.
_ALIGNMENT = 16


class _Place(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    start: int

    def of(self, vector: torch.Tensor) -> torch.Tensor:
        return vector.as_strided(self.shape, self.strides, self.start)


class _Layout:
    """Each gradient's position in the flat vectors. Half-precision gradients are summed in float32."""

    def __init__(self, kinds: tuple[tuple[torch.dtype, torch.Size], ...], world_size: int) -> None:
        self.places: list[_Place] = []
        self.lengths: dict[torch.dtype, int] = {}
        self.gaps: dict[torch.dtype, list[slice]] = {}
        for own_dtype, shape in kinds:
            dtype = torch.promote_types(own_dtype, torch.float32)
            start = self.lengths.get(dtype, 0)
            self.places.append(_Place(dtype, shape, torch.empty(shape, device="meta").stride(), start))
            self._pad(dtype, start + shape.numel(), _ALIGNMENT)
        for dtype, end in list(self.lengths.items()):
            self._pad(dtype, end, _ALIGNMENT * world_size)

    def _pad(self, dtype: torch.dtype, end: int, multiple: int) -> None:
        self.lengths[dtype] = padded = end + -end % multiple
        self.gaps.setdefault(dtype, []).extend([slice(end, padded)] * (end < padded))


_layout_of = functools.lru_cache(maxsize=2)(_Layout)


class GradientSum:
    """One step's gradients on one rank."""

    def __init__(self, parameters: Sequence[torch.Tensor], world_size: int, device: torch.device) -> None:
        self._parameters, self._device = parameters, device
        self._layout = _layout_of(tuple((each.dtype, each.shape) for each in parameters), world_size)
        self.lengths = self._layout.lengths
        self.trees = {dtype: TreeSum() for dtype in self.lengths}
        # Bit n is set if parameter n had a gradient in some micro-batch.
        self.used = 0

    @torch.no_grad()
    def take(self, leaf: int, check: bool) -> bool:
        """Moves the parameters' gradients into the sum. With `check`, says whether they were finite."""
        node = range(leaf, leaf + 1)
        # Adding directly into the sibling's vector gives the same bits, and saves allocating another.
        siblings = {dtype: tree.pop_sibling(node) for dtype, tree in self.trees.items()}
        sums = {dtype: sibling or (node, self._new_vector(dtype)) for dtype, sibling in siblings.items()}
        finite = True
        for number, (parameter, place) in enumerate(zip(self._parameters, self._layout.places, strict=True)):
            target = place.of(sums[place.dtype][1])
            gradient, parameter.grad = parameter.grad, None
            if gradient is None:
                gradient = target.new_zeros(())  # Turns -0 into 0, as adding another rank's zeros would.
            else:
                self.used |= 1 << number
                gradient = gradient.to_dense().to(self._device)
                finite = finite and (not check or is_finite(gradient))
            target.add_(gradient) if siblings[place.dtype] else target.copy_(gradient)
        for dtype, (summed, vector) in sums.items():
            self.trees[dtype].add(summed, vector)
        return finite

    @torch.no_grad()
    def give(self, vectors: dict[torch.dtype, torch.Tensor], used: int) -> None:
        for number, (parameter, place) in enumerate(zip(self._parameters, self._layout.places, strict=True)):
            if used >> number & 1:
                gradient = place.of(vectors[place.dtype])
                if parameter.layout is not torch.strided:
                    gradient = gradient.to(parameter.device, parameter.dtype)
                    parameter.grad = gradient.to_sparse(layout=parameter.layout)
                    continue
                is_alike = parameter.dtype == place.dtype and parameter.device == self._device
                fits = is_alike and parameter.is_contiguous()
                parameter.grad = gradient if fits else torch.empty_like(parameter).copy_(gradient)

    def _new_vector(self, dtype: torch.dtype) -> torch.Tensor:
        vector = torch.empty(self.lengths[dtype], dtype=dtype, device=self._device)
        for gap in self._layout.gaps[dtype]:
            vector[gap].zero_()
        return vector


@torch.no_grad()
def clip(parameters: Sequence[torch.Tensor], max_norm: float | None) -> float:
    """Clips, and returns the total norm before clipping. With sharded gradients, this is a collective."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    norms = norms_of([_values_of(each) for each in gradients if not is_sharded(each)])
    if shards := [each for each in gradients if is_sharded(each)]:
        total: Any = torch.nn.utils.get_total_norm(shards)
        norms.append(float(total.full_tensor()))
    norm = math.hypot(*norms)
    if max_norm is not None and norm > max_norm:
        for gradient in gradients:
            local_of(gradient).mul_(max_norm / (norm + 1e-6))
    return norm


def _values_of(gradient: torch.Tensor) -> torch.Tensor:
    if gradient.layout is torch.strided:
        return gradient
    return (gradient.coalesce() if gradient.is_sparse else gradient).values()


def is_finite(tensor: torch.Tensor) -> bool:
    # The sum needs no large temporary. It can also overflow, so a non-finite sum is checked item by item.
    return cmath.isfinite(tensor.sum().item()) or bool(tensor.isfinite().all())
