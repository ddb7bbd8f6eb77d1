"""Notices and undoes in-place changes to the plain values that a module keeps in its attributes."""

import collections
import enum
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ...storage.checkpoint.forms import is_dense
from ...storage.checkpoint.shards import is_sharded
from ..common.tensors import copy_of, have_same_bits, outline_of, overwrite, size_of
from ..common.torch_private import version_of

# A larger container is a table or a log, and too slow to look through after every forward pass.
MAX_ITEMS = 1024
# Only a comparison reveals a write through `.data`. Larger tensors are compared now and then.
_ALWAYS_COMPARED_BYTES = 64 * 1024
MAX_COPIED_BYTES = 256 * 1024**2
_SCALARS = {type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.Size, range}
_SEQUENCES = {list, tuple, set, frozenset, collections.deque}
_MAPPINGS = {dict, collections.OrderedDict, collections.Counter, collections.defaultdict}
_FACTORIES = (int, float, list, dict, set)


class CannotUndo(Exception):
    """A tensor that was too large to keep a copy of has been written to."""


def parts_of(value: Any, is_weight: Callable[[torch.Tensor], bool]) -> list[Any] | None:
    """The tensors, arrays and containers that `value` is made of. None if it holds anything else."""
    parts, pending, count = [], [value], 0
    while pending:
        kind = type(item := pending.pop())
        if kind in _SCALARS or kind is torch.device:
            continue
        if isinstance(item, enum.Enum):
            pending.append(item.value)
        elif is_named_tuple(item):
            pending += item
        elif kind is torch.Tensor:
            if is_weight(item) or item.is_meta or item.is_nested:
                return None
        elif isinstance(item, np.ndarray | np.generic):
            if item.dtype.kind not in "biufc" or item.nbytes > MAX_COPIED_BYTES or kind is np.memmap:
                return None
        elif kind in _SEQUENCES or kind in _MAPPINGS:
            if (count := count + len(item) + 1) > MAX_ITEMS + 1:
                return None
            if kind is collections.defaultdict and item.default_factory not in _FACTORIES:
                return None
            if kind not in (list, tuple, collections.deque) and any(map(torch.is_tensor, item)):
                return None  # A copy of a tensor is another key.
            pending += _items_of(item)
        else:
            return None
        parts.append(item)
    return parts


def is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def is_too_long(value: Any) -> bool:
    return (type(value) in _SEQUENCES or type(value) in _MAPPINGS) and len(value) > MAX_ITEMS


def copied(value: Any, device: torch.device | None = None) -> Any:
    """A deep copy of a value that `parts_of` accepts."""
    kind = type(value)
    if isinstance(value, torch.Tensor):
        return copy_of(value, device)
    if isinstance(value, np.ndarray):
        return value.copy()
    if kind in _MAPPINGS:
        mapping = value.copy()
        for key, item in value.items():
            mapping[key] = copied(item, device)
        return mapping
    if kind in _SEQUENCES:
        items = [copied(item, device) for item in value]
        return kind(items, value.maxlen) if kind is collections.deque else kind(items)
    return value


def write_into(live: Any, value: Any) -> bool:
    """Gives a tensor, an array or a container the contents of `value`. False if it cannot take them."""
    if isinstance(live, torch.Tensor) and isinstance(value, torch.Tensor) and live.layout is value.layout:
        overwrite(live, value)
    elif type(live) is not type(value) or not isinstance(
        live, list | dict | set | collections.deque | np.ndarray
    ):
        return False
    elif isinstance(live, np.ndarray):
        if (live.shape, live.dtype) != (value.shape, value.dtype):
            return False
        live[...] = value
    else:
        _refill(live, _items_of(value))
    return True


class Watcher:
    """Watches one container or array."""

    def __init__(self, value: Any) -> None:
        self._value = value
        self._was = value.copy() if isinstance(value, np.ndarray) else _items_of(value)

    def has_changed(self, thorough: bool) -> bool:
        value, was = self._value, self._was
        if isinstance(was, np.ndarray):
            return (thorough or was.nbytes <= _ALWAYS_COMPARED_BYTES) and value.tobytes() != was.tobytes()
        items = _items_of(value)
        return len(items) != len(was) or not all(map(operator.is_, items, was))

    def undo(self) -> None:
        write_into(self._value, self._was) if isinstance(self._was, np.ndarray) else _refill(
            self._value, self._was
        )


class EndsWatcher:
    """Looks at the length and both ends of a container that is too long to look through."""

    def __init__(self, container: Any) -> None:
        self._container = container
        self._length, self._ends = len(container), self._ends_now()

    def has_changed(self) -> bool:
        is_as_long = len(self._container) == self._length
        return not is_as_long or not all(map(operator.is_, self._ends_now(), self._ends))

    def _ends_now(self) -> list[Any]:
        items = self._container
        return [] if isinstance(items, set | frozenset) else [next(iter(items)), next(reversed(items))]


class OutlineWatcher(Watcher):
    """Watches a tensor's shape and dtype, while its values are somebody else's concern."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._outline = tensor, outline_of(tensor)
        self._had_graph = tensor.grad_fn is not None

    def has_changed(self, thorough: bool) -> bool:
        return (
            outline_of(self._tensor) != self._outline or (self._tensor.grad_fn is not None) > self._had_graph
        )

    def undo(self) -> None:
        tensor, (_, dtype, shape) = self._tensor, self._outline
        if tensor.grad_fn and not self._had_graph:
            tensor.detach_()
        if is_dense(tensor) and outline_of(tensor) != self._outline:
            tensor.data = torch.empty(shape, dtype=dtype, device=tensor.device)


class TensorWatcher(Watcher):
    def __init__(self, tensor: torch.Tensor, is_restless: bool) -> None:
        """`is_restless` says that the tensor has changed before, and so is worth comparing each time."""
        size = size_of(tensor)
        self._tensor, self._mark = tensor, _mark_of(tensor)
        self._is_compared = is_restless or size <= _ALWAYS_COMPARED_BYTES
        # The copy of a large constant is kept out of the accelerator's memory.
        device = tensor.device if self._is_compared or is_sharded(tensor) else torch.device("cpu")
        self._copy = copy_of(tensor, device) if is_restless or size <= MAX_COPIED_BYTES else None

    def has_changed(self, thorough: bool) -> bool:
        mark = _mark_of(self._tensor)
        if self._copy is None or not (thorough or self._is_compared or mark != self._mark):
            return mark != self._mark
        if have_same_bits(self._tensor, self._copy):
            self._mark = mark
            return False
        self._is_compared = True
        return True

    def undo(self) -> None:
        if self._copy is None:
            raise CannotUndo
        if self._tensor.grad_fn and not self._mark[-1]:
            self._tensor.detach_()
        overwrite(self._tensor, self._copy)


def watchers_of(parts: list[Any], is_restless: bool) -> list[Watcher]:
    return [
        TensorWatcher(part, is_restless) if isinstance(part, torch.Tensor) else Watcher(part)
        for part in parts
        if not isinstance(part, tuple | frozenset | np.generic | enum.Enum)
    ]


def _mark_of(tensor: torch.Tensor) -> tuple[int, int, bool]:
    address = tensor.data_ptr() if is_dense(tensor) and not is_sharded(tensor) else 0
    return version_of(tensor), address, tensor.requires_grad


def _items_of(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, item in zip(items, items[len(items) // 2 :], strict=False):
            container[key] = item
    else:
        container.update(items) if isinstance(container, set) else container.extend(items)
