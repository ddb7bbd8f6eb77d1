"""Describes a DTensor's local shard as a box in the full tensor. A plain tensor's box covers all of it."""

import functools
import math
from typing import Any

import torch

from .layout import Box


def is_sharded(tensor: Any) -> bool:
    # Not isinstance, because importing DTensor takes a second.
    return hasattr(tensor, "device_mesh")


def local_of(tensor: Any) -> torch.Tensor:
    if not is_sharded(tensor):
        return tensor.detach()
    with torch.no_grad():  # Then to_local() only reads an attribute.
        return tensor.to_local().detach()


def box_of(tensor: Any) -> Box:
    if not is_sharded(tensor):
        return Box((0,) * tensor.dim(), tuple(tensor.shape))
    # The hook through which torch.distributed.checkpoint's planners find a shard.
    (chunk,) = tensor.__create_chunk_list__()
    return Box(tuple(chunk.offsets), tuple(chunk.sizes))


def is_first_copy(tensor: Any) -> bool:
    """If shards are also replicated, this is true on only one of the ranks that hold each shard."""
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
    # A mesh over some of the ranks stands for one of several, and the first has rank 0.
    return _has_first_rank(tensor.device_mesh) and not any(each.is_replicate() and n for each, n in places)


def copies_of(tensor: Any, world_size: int) -> int:
    """How many ranks hold each shard of a sharded tensor."""
    sizes = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    return world_size // math.prod(size for placement, size in sizes if not placement.is_replicate())


@functools.cache
def _has_first_rank(mesh: Any) -> bool:
    return 0 in mesh.mesh


def shard_like(template: Any, local: torch.Tensor) -> torch.Tensor:
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(
        local.to(template.device),
        template.device_mesh,
        template.placements,
        shape=template.shape,
        stride=template.stride(),
    )
