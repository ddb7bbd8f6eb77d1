"""Sends what rank 0's forward passes have changed, such as BatchNorm's statistics, to the other ranks."""

import msgspec
import torch

from ...ops.errors import UsageError
from ...storage.checkpoint.hashes import bytes_of
from .group import Group, as_tensor

_HOST = torch.device("cpu")


class Notice(msgspec.Struct, array_like=True):
    """Rank 0's part of the step report. `data` is empty if it is too large, and follows in a broadcast."""

    buffer_bytes: int = 0
    other_bytes: int = 0
    data: bytes = b""


def notice_of(group: Group, buffers: list[torch.Tensor], other: bytes) -> Notice:
    if group.world_size == 1:
        return Notice()
    size = sum(value.nbytes for value in buffers)
    is_enclosed = group.rank == 0 and (buffers or other) and group.can_enclose(size + len(other))
    is_enclosed = is_enclosed and not (buffers and group.uses_nccl)
    return Notice(size, len(other), _packed(_HOST, buffers, other).numpy().tobytes() if is_enclosed else b"")


def from_first_rank(
    group: Group, buffers: list[torch.Tensor], other: bytes, notices: list[Notice]
) -> tuple[list[torch.Tensor], bytes]:
    """Rank 0's buffers, in the shapes of this rank's, and its other changes."""
    first = notices[0]
    if odd := [rank for rank, notice in enumerate(notices) if notice.buffer_bytes != first.buffer_bytes]:
        raise UsageError(
            f"the model's buffers have other sizes on rank {odd[0]} than on rank 0.\n"
            "Did the loop's body grow one? If it is a cache, register it with persistent=False."
        )
    if not (size := first.buffer_bytes + first.other_bytes) or (first.data and group.rank == 0):
        return buffers, other if group.rank == 0 else b""
    if first.data:
        packed = as_tensor(first.data)
    else:
        is_source = group.rank == 0
        packed = (
            _packed(group.device, buffers, other)
            if is_source
            else torch.empty(size, dtype=torch.uint8, device=group.device)
        )
        group.broadcast(packed, 0)
        group.confirm()
    *parts, rest = packed.split([*(value.nbytes for value in buffers), first.other_bytes])
    # Cloned, because viewing bytes as a wider dtype needs an aligned offset.
    values = [
        part.clone().view(like.dtype).view(like.shape) for part, like in zip(parts, buffers, strict=True)
    ]
    return values, rest.cpu().numpy().tobytes() if first.other_bytes else b""


def _packed(device: torch.device, buffers: list[torch.Tensor], other: bytes) -> torch.Tensor:
    parts = [*map(bytes_of, buffers), *([as_tensor(other)] if other else [])]
    return torch.cat([part.to(device) for part in parts])
