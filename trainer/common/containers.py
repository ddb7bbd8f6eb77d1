"""Finds and transforms the tensors in nested containers, such as batches and model outputs."""

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch


def tensors_in(item: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    map_tensors(item, lambda tensor: found.append(tensor) or tensor)
    return found


def detached(item: Any) -> Any:
    return map_tensors(item, torch.Tensor.detach)


def to_device(batch: Any, device: torch.device, fresh: bool) -> Any:
    moved = map_tensors(batch, lambda tensor: tensor.to(device, non_blocking=True, copy=fresh))
    # A container of another kind, such as a graph batch, knows how to move itself.
    return moved.to(device) if moved is batch and hasattr(batch, "to") else moved


def map_tensors(item: Any, change: Any) -> Any:
    if isinstance(item, torch.Tensor):
        return change(item)
    if isinstance(item, Mapping):
        changed = {key: map_tensors(value, change) for key, value in item.items()}
        if not isinstance(item, MutableMapping):
            return changed
        item = copy.copy(item)
        item.update(changed)
        return item
    if isinstance(item, list | tuple):
        parts = [map_tensors(part, change) for part in item]
        return type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)  # type: ignore
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        item = copy.copy(item)
        for field in dataclasses.fields(item):
            object.__setattr__(item, field.name, map_tensors(getattr(item, field.name), change))
    return item
