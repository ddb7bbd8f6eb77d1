"""Describes a DTensor's local shard as a box in the full tensor. A plain tensor's box covers all of it."""

from typing import Any

import torch

from .layout import Box


def is_sharded(tensor: Any) -> bool:
    # Not isinstance, because importing DTensor takes a second.
    return hasattr(tensor, "device_mesh")


def local_of(tensor: Any) -> torch.Tensor:
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()


def box_of(tensor: Any) -> Box:
    if not is_sharded(tensor):
        return Box((0,) * tensor.dim(), tuple(tensor.shape))
    # The hook through which torch.distributed.checkpoint's planners find a shard.
    (chunk,) = tensor.__create_chunk_list__()
    return Box(tuple(chunk.offsets), tuple(chunk.sizes))


def is_first_copy(tensor: Any) -> bool:
    """If shards are also replicated, this is true on only one of the ranks that hold each shard."""
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
    return not any(placement.is_replicate() and index for placement, index in places)


def shard_like(template: Any, local: torch.Tensor) -> torch.Tensor:
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(
        local.to(template.device),
        template.device_mesh,
        template.placements,
        shape=template.shape,
        stride=template.stride(),
    )
