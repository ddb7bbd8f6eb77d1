"""Keeps a model's buffers, such as BatchNorm's statistics, independent of which rank computes what."""

import torch

from ...ops.errors import UsageError
from ...storage.checkpoint.hashes import bytes_of
from .group import Group, as_tensor


class Buffers:
    """Every micro-batch starts from the same buffer values, and the step keeps the first one's updates."""

    def __init__(self, model: torch.nn.Module) -> None:
        saved = {id(value) for value in model.state_dict(keep_vars=True).values()}
        # Stored as (module, name), because a forward pass may replace a buffer with a new tensor.
        self._locations = [
            (module, name)
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if id(buffer) in saved
        ]

    def copy(self) -> list[torch.Tensor]:
        return [getattr(module, name).detach().clone() for module, name in self._locations]

    @torch.no_grad()
    def assign(self, values: list[torch.Tensor]) -> None:
        for (module, name), value in zip(self._locations, values, strict=True):
            buffer = getattr(module, name)
            if buffer.shape != value.shape:
                raise UsageError(
                    f"the buffer {name} of {type(module).__name__} changed its shape in a forward pass.\n"
                    "If it is a cache, register it with persistent=False."
                )
            if buffer.requires_grad:
                setattr(module, name, buffer := buffer.detach())
            buffer.copy_(value)


def enclosed(group: Group, values: list[torch.Tensor]) -> bytes:
    """Rank 0's buffers as bytes, if they are small enough to send inside its step report."""
    if group.rank == 0 and values and group.can_enclose(sum(value.nbytes for value in values)):
        return _packed(group, values).numpy().tobytes()
    return b""


def from_first_rank(group: Group, values: list[torch.Tensor], enclosure: bytes) -> list[torch.Tensor]:
    if group.world_size == 1 or not values or (enclosure and group.rank == 0):
        return values
    packed = as_tensor(enclosure) if enclosure else _packed(group, values)
    if not enclosure:
        group.broadcast(packed, 0)
    parts = packed.split([value.nbytes for value in values])
    # Cloned, because viewing bytes as a wider dtype needs an aligned offset.
    return [part.clone().view(like.dtype).view(like.shape) for part, like in zip(parts, values, strict=True)]


def _packed(group: Group, values: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([bytes_of(value).to(group.device) for value in values])
