"""Measures, checks and clips gradients."""

import cmath
import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...storage.checkpoint.shards import is_sharded, local_of
from ..common.tensors import numbers_in
from ..common.torch_private import multiply_each, norms_of


@torch.no_grad()
def clip(
    parameters: Sequence[torch.Tensor], max_norm: float | None, known: Mapping[torch.Tensor, float]
) -> float:
    """Clips, and returns the total norm before clipping. With sharded gradients, this is a collective.

    `known` has the norms of some gradients, which saves a wait for the device.
    """
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    whole, by_layout = [], collections.defaultdict(list)
    for gradient in gradients:
        shard: Any = gradient
        (by_layout[shard.device_mesh, shard.placements] if is_sharded(shard) else whole).append(gradient)
    totals: list[Any] = [torch.nn.utils.get_total_norm(shards) for shards in by_layout.values()]
    if all(each in known for each in whole):
        norms = [known[each] for each in whole]
    else:
        norms = numbers_in(local_norms(whole))
    norm = math.hypot(*norms, *numbers_in([total.full_tensor() for total in totals]))
    if max_norm is not None and norm > max_norm:
        multiply_each(
            [local_of(each) if is_sharded(each) else each for each in gradients], max_norm / (norm + 1e-6)
        )
    return norm


def local_norms(gradients: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The norm of what this rank holds of each."""
    return norms_of([_values_of(each) for each in gradients])


def are_finite(gradients: Sequence[torch.Tensor], norms: Sequence[float] | None = None) -> bool:
    norms = numbers_in(local_norms(gradients)) if norms is None else norms
    # A norm may overflow although all that it sums is finite.
    return math.isfinite(sum(norms)) or all(is_finite(_values_of(each)) for each in gradients)


def _values_of(gradient: torch.Tensor) -> torch.Tensor:
    if gradient.layout is torch.strided:
        return local_of(gradient) if is_sharded(gradient) else gradient
    return (gradient.coalesce() if gradient.is_sparse else gradient).values()


def is_finite(tensor: torch.Tensor) -> bool:
    # The sum needs no large temporary. It can also overflow, so a non-finite sum is checked item by item.
    return cmath.isfinite(tensor.sum().item()) or bool(tensor.isfinite().all())
