"""Finds the objects in a module's attributes that hold only plain values, such as running statistics."""

import enum
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch

from .objects import holds_attributes, slots_of
from .watchers import MAX_ITEMS, parts_of


def helpers_in(name: str, value: Any, is_weight: Callable[[torch.Tensor], bool]) -> dict[str, Any]:
    """By dotted prefix, however they are nested. Empty if `value` holds anything else that is not plain."""
    found, seen, pending = {}, set(), [(name, value)]
    while pending:
        path, item = pending.pop()
        if id(item) in seen or parts_of(item, is_weight) is not None:
            continue
        seen.add(id(item))
        if len(seen) > MAX_ITEMS or isinstance(item, torch.nn.Module | enum.Enum):
            return {}
        if type(item) in (list, tuple, dict) and len(item) <= MAX_ITEMS:
            children = item if isinstance(item, dict) else dict(enumerate(item))
        elif holds_attributes(item) and (children := fields_of(item)):
            found[f"{path}."] = item
        else:
            return {}
        # The text of another key may hold an address, which a restart changes.
        if any(type(key) not in (str, int) for key in children):
            return {}
        pending += [(f"{path}.{key}", child) for key, child in children.items()]
    return found


def fields_of(owner: Any) -> MutableMapping[str, Any]:
    """A live table of an object's attributes. That is a dict unless the object has slots."""
    if isinstance(owner, torch.nn.Module) or not (slots := slots_of(type(owner))):
        return getattr(owner, "__dict__", {})
    return _Slots(owner, slots)


class _Slots(MutableMapping[str, Any]):
    def __init__(self, owner: Any, slots: list[str]) -> None:
        self._owner, self._slots = owner, slots

    def __getitem__(self, name: str) -> Any:
        try:
            return object.__getattribute__(self._owner, name)
        except AttributeError:
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        object.__delattr__(self._owner, name)

    def __iter__(self) -> Iterator[str]:
        return iter([*(name for name in self._slots if name in self), *getattr(self._owner, "__dict__", ())])

    def __len__(self) -> int:
        return sum(1 for _ in self)
