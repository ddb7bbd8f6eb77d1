"""Turns the objects in a state_dict into plain values, and loads those back into the live objects.

A checkpoint names no code to run. A function, or an object of any class, is found at the place where the
restarted script has put it. Only classes that merely hold data are looked up by name.
"""

import collections
import dataclasses
import enum
import functools
import logging
import random
import types
import typing
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler

from ...ops.errors import UsageError
from ...storage.checkpoint.codec import MAX_DEPTH, Replaced, Shared
from ...storage.checkpoint.forms import check_indices
from ..common import devices
from ..common.results import does_not_fit
from ..common.tensors import outline_of, overwrite
from .generators import GENERATORS, set_generator, state_of_generator

# The key that marks a dict as the description of something else.
_MARK = "outlast.kind"
_SCALARS = (type(None), bool, int, float, str, bytes)
_SEQUENCES = (list, tuple, set, frozenset)
_MAPPINGS = (dict, collections.OrderedDict, collections.Counter)
_FACTORIES = (int, float, list, dict, set)
_CODE = (
    type,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.MethodType,
    types.ModuleType,
    logging.Logger,
)


class Objects:
    """Make it before training, from a state_dict that a restarted script would have too.

    `known` names objects that are saved elsewhere, and are only referred to. With `in_place`, a tensor that
    is still the one of `first` is loaded into, so that the script's own references to it stay valid.
    """

    def __init__(
        self, name: str, first: Any, known: Callable[[], Mapping[str, Any]], in_place: bool = True
    ) -> None:
        self._name, self._in_place = name, in_place
        self._known = lambda: {f"={key}": value for key, value in known().items()}
        # What was at each path at the start.
        self._objects: dict[str, Any] = {}
        self._tensors: dict[str, weakref.ref[torch.Tensor]] = {}
        # By path, the accelerator of each tensor that was on one. Loaded tensors come on the CPU.
        self.devices: dict[str, str] = {}
        self._is_first = True
        self.describe(first)
        self._is_first = False
        self._lasting: set[str] | None = None

    def describe(self, state: Any, share: bool = False) -> Any:
        """With `share`, a tensor that the checkpoint holds already is not stored again."""
        if not self._is_first and self._lasting is None:
            # The others were copies that state_dict() made.
            self._lasting = {path for path, tensor in self._tensors.items() if tensor() is not None}
        self._seen = {id(value): path for path, value in self._known().items()}
        self._share = share
        return self._describe(state, "", 0)

    def revive(self, saved: Any) -> Any:
        self._revived = self._known()
        return self._revive(saved, "")

    def _describe(self, value: Any, path: str, depth: int) -> Any:
        kind = type(value)
        if kind in _SCALARS:
            return value
        if depth > MAX_DEPTH:
            raise UsageError(
                f"cannot save {self._name}{path[:200]}: it is nested more than {MAX_DEPTH} deep."
            )

        def inner(item: Any, key: Any) -> Any:
            return self._describe(item, f"{path}/{key}", depth + 1)

        if isinstance(value, torch.Tensor):
            return self._describe_tensor(value, path)
        if kind in _SEQUENCES or kind is collections.deque:
            items = [inner(item, number) for number, item in enumerate(value)]
            if kind in (set, frozenset) and any(isinstance(item, dict) for item in items):
                return {_MARK: kind.__name__, "items": items}
            return kind(items, value.maxlen) if kind is collections.deque else kind(items)
        if kind in _MAPPINGS or (kind is collections.defaultdict and value.default_factory in _FACTORIES):
            if all(map(_is_plain_key, value)) and _MARK not in value and self._seen.keys().isdisjoint(value):
                return _like(value, {key: inner(item, key) for key, item in value.items()})
            return {_MARK: "dict", "empty": _like(value, {}), "pairs": self._pairs(value, path, depth)}
        if id(value) in self._seen:
            return {_MARK: "same", "as": self._seen[id(value)]}
        if isinstance(value, _CODE) or kind is functools.partial or isinstance(value, np.ufunc):
            return self._describe_code(value, path, depth)
        if isinstance(value, enum.Enum):
            return {_MARK: "member", "class": _name_of(kind), "value": inner(value.value, "value")}
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return {_MARK: "fields", "class": _name_of(kind), "items": inner(tuple(value), "items")}
        if isinstance(value, GENERATORS) or kind is collections.defaultdict or holds_attributes(value):
            return self._describe_object(value, path, depth)
        return value  # The codec stores it, or refuses it by name.

    def _pairs(self, mapping: Any, path: str, depth: int) -> list[Any]:
        def key_of(key: Any, number: int) -> Any:
            if isinstance(key, torch.Tensor) and id(key) not in self._seen:
                raise self._cannot_save(path, "a dict with a key that is a tensor, and not an optimizer's")
            if isinstance(key, torch.Tensor):
                return {_MARK: "same", "as": self._seen[id(key)]}
            if type(key) is int and key in self._seen:
                return {_MARK: "address", "of": self._seen[key]}
            return self._describe(key, f"{path}/{number}/key", depth + 1)

        return [
            (key_of(key, number), self._describe(item, f"{path}/{number}", depth + 1))
            for number, (key, item) in enumerate(mapping.items())
        ]

    def _describe_tensor(self, tensor: torch.Tensor, path: str) -> Any:
        if device := devices.accelerator_of(tensor):
            self.devices[path] = device
        if self._is_first and self._in_place:
            self._tensors[path] = weakref.ref(tensor)
        elif self._share:
            return Shared(tensor)
        elif path in (self._lasting or ()) and self._tensors[path]() is not tensor:
            return Replaced(tensor)
        return tensor

    def _describe_code(self, code: Any, path: str, depth: int) -> Any:
        if self._is_first:
            self._objects[path] = code
        if path in self._objects and _code_of(self._objects[path]) == _code_of(code):
            return {_MARK: "first", "at": path}
        if at := next((at for at, first in self._objects.items() if first is code), None):
            return {_MARK: "first", "at": at}
        if isinstance(code, types.MethodType) and id(code.__self__) in self._seen:
            return {_MARK: "method", "of": self._seen[id(code.__self__)], "name": code.__name__}
        raise self._cannot_save(path, "a function that was not there when training began")

    def _describe_object(self, value: Any, path: str, depth: int) -> Any:
        kind, self._seen[id(value)] = type(value), path
        if self._is_first:
            self._objects[path] = value
        at = next((at for at, first in self._objects.items() if first is value), None)
        at = path if at is None and type(self._objects.get(path)) is kind else at
        if at is None and not _is_data(kind):
            raise self._cannot_save(path, f"a {kind.__qualname__} that was not there when training began")
        described = {_MARK: "object", "class": _name_of(kind), "at": at}
        described["is_first"] = at is not None and self._objects[at] is value
        if isinstance(value, dict):
            described["pairs"] = self._pairs(value, f"{path}/pairs", depth)
        elif isinstance(value, list):
            described["items"] = self._describe(list(value), f"{path}/items", depth + 1)
        return described | {"state": self._describe(_state_of(value), path, depth + 1)}

    def _cannot_save(self, path: str, what: str) -> UsageError:
        return UsageError(
            f"cannot save {self._name}{path}: it is {what}, and nothing in a checkpoint is pickled.\n"
            "Make it before the Trainer or Guard, or have state_dict() return plain values in its place."
        )

    def _revive(self, saved: Any, path: str) -> Any:
        kind = type(saved)
        if kind is Replaced:
            return self._placed(saved.tensor, path)
        if isinstance(saved, torch.Tensor):
            check_indices(saved)
            live = self._tensors[path]() if path in self._tensors else None
            if live is None or outline_of(live)[:2] != outline_of(saved)[:2] or live.grad_fn:
                return self._placed(saved, path)
            if outline_of(live) != outline_of(saved) and live.requires_grad:
                return self._placed(saved, path)
            overwrite(live, saved)
            return live
        if kind in _SEQUENCES or kind is collections.deque:
            items = [self._revive(item, f"{path}/{number}") for number, item in enumerate(saved)]
            return kind(items, saved.maxlen) if kind is collections.deque else kind(items)
        if not isinstance(saved, dict):
            return saved
        if _MARK not in saved:
            return _like(saved, {key: self._revive(item, f"{path}/{key}") for key, item in saved.items()})
        try:
            return self._revive_marked(saved, path)
        except LookupError:
            raise does_not_fit(f"the script has nothing like its {self._name}{path}") from None

    def _placed(self, tensor: torch.Tensor, path: str) -> torch.Tensor:
        return devices.moved_to(tensor, self.devices[path]) if path in self.devices else tensor

    def _revive_marked(self, saved: dict[str, Any], path: str) -> Any:
        match saved[_MARK]:
            case "same":
                return self._revived[saved["as"]]
            case "address":
                return id(self._revived[saved["of"]])
            case "first":
                return self._objects[saved["at"]]
            case "method" if isinstance(
                method := getattr(self._revived[saved["of"]], saved["name"], None), types.MethodType
            ) and not saved["name"].startswith("__"):
                return method
            case "set" | "frozenset" as name:
                return (set if name == "set" else frozenset)(self._revive(saved["items"], path))
            case "dict":
                return _like(saved["empty"], self._revive_pairs(saved["pairs"], path))
            case "member":
                return _class_named(saved["class"], enum.Enum)(self._revive(saved["value"], f"{path}/value"))
            case "fields":
                items = self._revive(saved["items"], f"{path}/items")
                return tuple.__new__(_class_named(saved["class"], tuple), items)
            case "object":
                return self._revive_object(saved, path)
        raise KeyError(saved[_MARK])

    def _revive_pairs(self, pairs: list[Any], path: str) -> dict[Any, Any]:
        return {
            self._revive(key, f"{path}/{number}/key"): self._revive(item, f"{path}/{number}")
            for number, (key, item) in enumerate(pairs)
        }

    def _revive_object(self, saved: dict[str, Any], path: str) -> Any:
        first: Any = self._objects.get(saved["at"])
        kind = type(first) if _name_of(type(first)) == saved["class"] else None
        if kind and (saved["is_first"] or not _is_data(kind)):
            value = first
        else:
            kind = kind or _class_named(saved["class"], object)
            value = _blank(kind)
        self._revived[path] = value
        if "pairs" in saved or "items" in saved:
            value.clear()
            if "pairs" in saved:
                value.update(self._revive_pairs(saved["pairs"], f"{path}/pairs"))
            else:
                value.extend(self._revive(saved["items"], f"{path}/items"))
        _set_state(value, self._revive(saved["state"], path))
        return value


def is_torchs(item: Any) -> bool:
    """Whether torch has written the object's state_dict, which is then known to hold plain values."""
    return type(item).__module__.startswith("torch.")


def contents_of(described: dict[str, Any]) -> Any:
    """What a dict holds, or the object that it describes."""
    if _MARK not in described:
        return described
    return next((described[key] for key in ("state", "items", "value") if key in described), None)


def _is_plain_key(key: Any) -> bool:
    if type(key) in _SCALARS:
        return True
    if isinstance(key, tuple | frozenset):
        return not hasattr(key, "_fields") and all(map(_is_plain_key, key))
    return not isinstance(key, (torch.Tensor, enum.Enum, *_CODE)) and not holds_attributes(key)


def _like(mapping: Any, items: dict[Any, Any]) -> Any:
    if isinstance(mapping, collections.defaultdict):
        return collections.defaultdict(mapping.default_factory, items)
    return items if type(mapping) is dict else type(mapping)(items)


def holds_attributes(value: Any) -> bool:
    """Whether all that the object holds is in its attributes and items, and none inside a C type."""
    kind = type(value)
    if kind is object or kind.__module__.partition(".")[0] in ("fractions", "pathlib"):
        return False
    bases = (
        object,
        dict,
        list,
        collections.OrderedDict,
        collections.defaultdict,
        types.SimpleNamespace,
        typing.Generic,
    )
    return all(base in bases or _is_python_class(base) for base in kind.__mro__)


def _is_python_class(kind: type) -> bool:
    return bool({"__dict__", "__slots__"} & vars(kind).keys() or kind.__base__ is not object) and (
        "__module__" in vars(kind) and not isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
    )


def _is_data(kind: type) -> bool:
    """Whether a checkpoint may make an object of this class. No code of the class runs for that."""
    if kind is types.SimpleNamespace or kind in (torch.Generator, random.Random, np.random.RandomState):
        return True
    is_data = dataclasses.is_dataclass(kind) or issubclass(kind, LRScheduler)
    return is_data and not issubclass(kind, torch.nn.Module | dict | list) and not hasattr(kind, "__del__")


def _blank(kind: Any) -> Any:
    if not _is_data(kind):
        raise KeyError(kind)
    is_builtin = kind is types.SimpleNamespace or issubclass(kind, GENERATORS)
    return kind() if is_builtin else object.__new__(kind)  # type: ignore[call-arg]


def _has_state_dict(value: Any) -> bool:
    # A scheduler's state_dict omits the optimizer, which one that is made anew needs.
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict") and not _is_data(type(value))


def slots_of(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def _state_of(value: Any) -> Any:
    if isinstance(value, GENERATORS):
        return state_of_generator(value)
    if _has_state_dict(value):
        return value.state_dict()
    slots = {name: getattr(value, name) for name in slots_of(type(value)) if hasattr(value, name)}
    return getattr(value, "__dict__", {}) | slots


def _set_state(value: Any, state: Any) -> None:
    if isinstance(value, GENERATORS):
        set_generator(value, state)
    elif _has_state_dict(value):
        value.load_state_dict(state)
    else:
        slots, attributes = slots_of(type(value)), getattr(value, "__dict__", {})
        attributes.clear()
        for name, item in state.items():
            object.__setattr__(value, name, item) if name in slots else attributes.update({name: item})


def _code_of(code: Any) -> Any:
    """Equal for two lambdas or bound methods that one line of source has made."""
    return getattr(getattr(code, "func", code), "__code__", None) or getattr(code, "func", code)


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _class_named(name: str, base: type) -> Any:
    """The newest class of that name that the script has loaded. Nothing is imported."""

    def below(kind: type) -> Iterator[type]:
        for each in type.__subclasses__(kind):
            yield each
            yield from below(each)

    return [kind for kind in below(base) if _name_of(kind) == name][-1]
