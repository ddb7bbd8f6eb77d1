"""Saves and restores an optimizer's state exactly, including optimizers that wrap others."""

import re
from collections.abc import Iterator
from typing import Any

import torch

from ...ops.errors import UsageError
from ...storage.checkpoint import codec
from ...storage.checkpoint.forms import is_dense
from ...storage.checkpoint.shards import is_sharded
from ..common.containers import map_tensors, tensors_in
from ..common.results import does_not_fit
from ..common.tensors import have_same_bits
from .groups import Groups, NamedParameters, keeping_groups
from .objects import Objects, is_torchs
from .optimizers import (
    Optimizers,
    all_parameters_of,
    family_of,
    first_inner_of,
    inners_of,
    is_sharding,
    parameters_of,
)
from .wrapper_attributes import WrapperAttributes

_MOMENT = re.compile(r"(?:state|wrappers/\d+/by_(?:parameter|address)/\w+)/(?P<number>\d+)(?:/|$)")
_INNER = re.compile(r"wrappers/(?P<level>\d+)/inners/(?P<place>[^/]+)/")
# The entries that are added to an optimizer's own state_dict.
_ADDED = ("wrappers", "kind", "members", "scripted", "has_strides", "counters")


class OptimizerState:
    """A wrapper is saved with all optimizers in it and with its attributes, as well as by its own state_dict.

    That alone is not enough, since most omit their slow weights or key them by address.
    """

    def __init__(self, name: str, optimizer: Any, named: NamedParameters) -> None:
        self.optimizer = optimizer
        self.is_custom = not all(is_torchs(each) or type(each) is Optimizers for each in family_of(optimizer))
        self._name, self._root = name, _node_of(name, optimizer, named, ())
        is_bare = isinstance(optimizer, torch.optim.Optimizer) and first_inner_of(optimizer) is None
        self._as_plain = _Plain(name, optimizer, named) if is_bare else None
        self._objects = Objects(name, self._root.state_dict(), lambda: _known(optimizer))
        # A checkpoint with groups that the script has yet to add.
        self._pending: dict[str, Any] | None = None

    def enter_loop(self) -> None:
        for node in self._root.nodes():
            node.groups.enter_loop()
        if self._pending:
            self.load_state_dict(self._pending)

    def check(self) -> None:
        if self._pending:
            raise does_not_fit(f"its {self._name} has more parameter groups")
        for node in self._root.nodes():
            node.groups.check()

    def parameter_at(self, path: str) -> torch.Tensor | None:
        """The parameter whose moment is saved under this path."""
        return self._root.parameter_at(path)

    def state_dict(self) -> dict[str, Any]:
        state = self._objects.describe(self._root.state_dict())
        own = {place: described for place, node in self._places() if (described := node.describe_own())}
        return state | ({"own": own} if own else {})

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if isinstance(self._root, _Wrapper) and "wrappers" not in saved and self._as_plain:
            # An earlier release did not look into an optimizer's lists for further ones.
            self._as_plain.arrange(saved)
            return self._as_plain.load_state_dict(saved)
        try:
            self._pending = None if self._root.arrange(saved) else saved
            own = saved.get("own", {}) if any(node.has_own for _, node in self._places()) else {}
            rest = self._objects.revive(
                {key: value for key, value in saved.items() if not (own and key == "own")}
            )
            errors = [(node, own[at], node.load_own(own[at])) for at, node in self._places() if at in own]
            self._root.load_state_dict(rest)
        except (ValueError, LookupError) as error:
            raise does_not_fit(f"its optimizer has other parameters: {error}") from None
        # Many a wrapper's load_state_dict is broken. That matters only if something is still missing.
        for node, state, error in errors:
            if error and not self._pending and not _is_same(node.describe_own(), state):
                raise error

    def _places(self) -> list[tuple[int, "_Wrapper"]]:
        return [(place, node) for place, node in enumerate(self._root.nodes()) if isinstance(node, _Wrapper)]


class _Plain:
    def __init__(self, name: str, optimizer: Any, named: NamedParameters) -> None:
        self.optimizer, self.groups = optimizer, Groups(name, optimizer, named)
        self._count: int | None = None
        self._numbers = self._counters()

    def nodes(self) -> Iterator["_Plain | _Wrapper"]:
        yield self

    def parameter_at(self, path: str) -> torch.Tensor | None:
        return _parameter_at(self.optimizer, path)

    def state_dict(self) -> dict[str, Any]:
        state = dict(self.optimizer.state_dict()) | {"kind": type(self.optimizer).__name__}
        if any(is_dense(each) and not each.is_contiguous() for each in parameters_of(self.optimizer)):
            state["has_strides"] = True
        if counters := {name: n for name, n in self._counters().items() if n != self._numbers.get(name)}:
            state["counters"] = counters
        return state | self.groups.describe()

    def arrange(self, saved: dict[str, Any]) -> bool:
        """False if some groups have to wait for the script."""
        if saved.get("kind") != (kind := type(self.optimizer).__name__):
            raise does_not_fit(f"it holds the state of {saved.get('kind')}, not of {kind}")
        self._count = self.groups.arrange(saved, ())
        return self._count is None

    def load_state_dict(self, whole: dict[str, Any]) -> None:
        optimizer, saved = (
            self.optimizer,
            {name: value for name, value in whole.items() if name not in _ADDED},
        )
        vars(optimizer).update(self._numbers | whole.get("counters", {}))
        if not (isinstance(saved.get("param_groups"), list) and isinstance(saved.get("state"), dict)):
            with keeping_groups(family_of(optimizer)):
                return optimizer.load_state_dict(saved)
        saved = self._for_live_groups(saved)
        numbers = [number for group in saved["param_groups"] for number in group["params"]]
        is_stock = type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict
        with keeping_groups(family_of(optimizer)):
            # torch would mangle strings and most containers, so they are put in afterwards.
            state = saved["state"] | {
                n: _only_simple(saved["state"][n]) for n in saved["state"].keys() & numbers
            }
            optimizer.load_state_dict(saved | {"state": state} if is_stock else saved)
        for group, settings in zip(optimizer.param_groups, saved["param_groups"], strict=True):
            for name, value in settings.items():
                if name != "params" and is_stock and not _is_elsewhere(value, group[name]):
                    group[name] = value
        for number, parameter in zip(numbers, parameters_of(optimizer), strict=True):
            if isinstance(moments := saved["state"].get(number), dict):
                self._correct(parameter, moments, is_stock, whole.get("has_strides", False))
            elif moments is not None and is_stock:
                optimizer.state[parameter] = _on(moments, parameter.device)

    def _for_live_groups(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Leaves out the groups that the script has yet to add, and adds those that it has added since."""
        groups = saved["param_groups"][: self._count]
        dropped = {number for group in saved["param_groups"][len(groups) :] for number in group["params"]}
        state = {key: value for key, value in saved["state"].items() if key not in dropped}
        later = [group | {"params": [-1] * len(group["params"])} for group in self.groups.later]
        return saved | {"param_groups": groups + later, "state": state}

    def _correct(
        self, parameter: torch.Tensor, moments: dict[str, Any], is_stock: bool, has_strides: bool
    ) -> None:
        """torch casts each moment to its parameter's dtype. This undoes that."""
        state = self.optimizer.state[parameter]
        for name, value in moments.items():
            loaded = state.get(name)
            if not isinstance(value, torch.Tensor) or not isinstance(loaded, torch.Tensor):
                if is_stock and name not in state:
                    state[name] = _on(value, parameter.device)
            elif not has_strides and _follows_strides_of(value, parameter):
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
            elif loaded.dtype != value.dtype:
                state[name] = value.to(loaded.device)

    def _counters(self) -> dict[str, Any]:
        """The numbers among a custom optimizer's attributes, which torch's state_dict omits."""
        attributes = {} if is_torchs(self.optimizer) else vars(self.optimizer)
        return {name: value for name, value in attributes.items() if type(value) in (int, float)}


class _Wrapper:
    """Is saved as the first optimizer in it is, with one more entry under `wrappers`."""

    def __init__(
        self,
        name: str,
        optimizer: Any,
        named: NamedParameters,
        inners: dict[str, Any],
        outer: tuple[Any, ...],
    ) -> None:
        self.optimizer, self.groups = optimizer, Groups(name, optimizer, named)
        nodes = {place: _node_of(name, each, named, (*outer, optimizer)) for place, each in inners.items()}
        first = first_inner_of(optimizer)
        self._first = next((node for node in nodes.values() if node.optimizer is first), None)
        self._others = {place: node for place, node in nodes.items() if node is not self._first}
        self._attributes = WrapperAttributes(optimizer, first)
        self._level = self._first._level + 1 if isinstance(self._first, _Wrapper) else 0
        self._own = self._own_objects(name)

    @property
    def has_own(self) -> bool:
        return self._own is not None

    def nodes(self) -> Iterator["_Plain | _Wrapper"]:
        yield self
        for node in (*[self._first] * bool(self._first), *self._others.values()):
            yield from node.nodes()  # type: ignore[union-attr]

    def parameter_at(self, path: str) -> torch.Tensor | None:
        if (inner := _INNER.match(path)) and int(inner["level"]) == self._level:
            node = self._others.get(inner["place"])
            return node.parameter_at(path[inner.end() :]) if node else None
        if self._first and not path.startswith(f"wrappers/{self._level}/"):
            return self._first.parameter_at(path)
        return _parameter_at(self.optimizer, path)

    def state_dict(self) -> dict[str, Any]:
        saved = self._first.state_dict() if self._first else {"kind": type(self.optimizer).__name__}
        entry = self._attributes.state_dict()
        if self._others:
            entry["inners"] = {place: node.state_dict() for place, node in self._others.items()}
        if unshared := self._unshared_groups():
            entry["settings"] = {
                number: {name: value for name, value in group.items() if name != "params"}
                for number, group in unshared.items()
            }
        return saved | {"wrappers": [*saved.get("wrappers", ()), entry | self.groups.describe()]}

    def describe_own(self) -> Any:
        return self._own and {"state": self._own.describe(self.optimizer.state_dict(), share=True)}

    def arrange(self, saved: dict[str, Any]) -> bool:
        if not self._first and saved.get("kind") != (kind := type(self.optimizer).__name__):
            raise does_not_fit(f"it holds the state of {saved.get('kind')}, not of {kind}")
        parts = list(self._parts(saved))
        is_whole = all([node.arrange(part) for node, part in parts])  # noqa: C419
        inner_groups = [group for node, _ in parts for group in node.optimizer.param_groups]
        return self.groups.arrange(saved["wrappers"][-1], inner_groups) is None and is_whole

    def load_own(self, saved: dict[str, Any]) -> Exception | None:
        if not self._own:
            return None
        state = self._own.revive(saved["state"])
        try:
            with keeping_groups(family_of(self.optimizer)):
                self.optimizer.load_state_dict(state)
        except Exception as error:
            return error
        return None

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for node, part in self._parts(saved):
            node.load_state_dict(part)
        entry = saved["wrappers"][-1]
        for number, group in self._unshared_groups().items():
            group.update(entry.get("settings", {}).get(number, {}))
        self._attributes.load_state_dict(entry)

    def _parts(self, saved: dict[str, Any]) -> Iterator[tuple["_Plain | _Wrapper", dict[str, Any]]]:
        *others, entry = saved["wrappers"]
        if self._first:
            yield self._first, saved | {"wrappers": others}
        # A checkpoint of an earlier release has only the first optimizer.
        for place, node in self._others.items() if "inners" in entry else ():
            yield node, entry["inners"][place]

    def _unshared_groups(self) -> dict[int, dict[str, Any]]:
        inner = {id(group) for each in family_of(self.optimizer)[1:] for group in each.param_groups}
        return {n: group for n, group in enumerate(self.optimizer.param_groups) if id(group) not in inner}

    def _own_objects(self, name: str) -> Objects | None:
        """None if the wrapper has no state_dict of its own that works."""
        optimizer = self.optimizer
        if not _has_own_methods(optimizer):
            return None
        try:
            objects = Objects(name, optimizer.state_dict(), lambda: _known(optimizer), in_place=False)
            codec.encode(objects.describe(optimizer.state_dict()), name)
        except Exception:
            if not self._first and not self._others:
                raise
            return None
        return objects


def _node_of(name: str, optimizer: Any, named: NamedParameters, outer: tuple[Any, ...]) -> _Plain | _Wrapper:
    if is_sharding(optimizer):
        raise UsageError(
            f"{name} has a ZeroRedundancyOptimizer inside it, which cannot be saved.\n"
            "Give the Guard the ZeroRedundancyOptimizer itself."
        )
    inners = {
        place: each for place, each in inners_of(optimizer).items() if all(each is not o for o in outer)
    }
    if isinstance(optimizer, torch.optim.Optimizer) and (
        not inners or (first_inner_of(optimizer) is None and _has_own_methods(optimizer))
    ):
        return _Plain(name, optimizer, named)
    return _Wrapper(name, optimizer, named, inners, outer)


def _has_own_methods(optimizer: Any) -> bool:
    methods = {name: getattr(type(optimizer), name, None) for name in ("state_dict", "load_state_dict")}
    return all(methods.values()) and methods["state_dict"] is not torch.optim.Optimizer.state_dict


def _known(optimizer: Any) -> dict[str, Any]:
    return {
        **{f"optimizer {number}": each for number, each in enumerate(family_of(optimizer))},
        **{f"parameter {number}": each for number, each in enumerate(all_parameters_of(optimizer))},
    }


def _parameter_at(optimizer: Any, path: str) -> torch.Tensor | None:
    moment, parameters = _MOMENT.match(path), parameters_of(optimizer)
    return parameters[int(moment["number"])] if moment and int(moment["number"]) < len(parameters) else None


def _only_simple(moments: Any) -> Any:
    if not isinstance(moments, dict):
        return {}
    return {name: value for name, value in moments.items() if isinstance(value, torch.Tensor | int | float)}


def _on(value: Any, device: torch.device) -> Any:
    return map_tensors(value, lambda tensor: tensor.to(device)) if device.type != "cpu" else value


def _is_elsewhere(value: Any, loaded: Any) -> bool:
    return [each.device for each in tensors_in(value)] != [each.device for each in tensors_in(loaded)]


def _follows_strides_of(moment: torch.Tensor, parameter: torch.Tensor) -> bool:
    """An earlier release stored no strides. A moment nearly always has those of its parameter."""
    if not (is_dense(moment) and is_dense(parameter)) or is_sharded(moment):
        return False
    return moment.shape == parameter.shape and not parameter.is_contiguous()


def _is_same(one: Any, other: Any) -> bool:
    def plain(state: Any) -> Any:
        if isinstance(state, dict):
            return [(key, plain(item)) for key, item in state.items()]
        if isinstance(state, list | tuple):
            return list(map(plain, state))
        return state.tensor.detach() if isinstance(state, codec.Shared) else state

    (tree, tensors), (other_tree, others) = codec.encode(plain(one)), codec.encode(plain(other))
    return tree == other_tree and all(map(have_same_bits, tensors.values(), others.values()))
