"""Which parameters are in which of an optimizer's groups, since training may add groups and parameters."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ...ops.errors import UsageError
from ..common.tensors import have_same_bits

# Gives the parameters of the saved modules, by name.
NamedParameters = Callable[[], Mapping[str, torch.Tensor]]


@dataclass
class _Past:
    """Outlives a Trainer or Guard, because a later one must describe the groups in the same way."""

    first: list[list[torch.Tensor]]
    sizes: list[int]
    # The groups that the script added outside a loop, by number, each with its first settings.
    scripted: dict[int, dict[str, Any]] = field(default_factory=dict)


_pasts: weakref.WeakKeyDictionary[Any, _Past] = weakref.WeakKeyDictionary()


class Groups:
    def __init__(self, name: str, optimizer: Any, named: NamedParameters) -> None:
        self._name, self._optimizer, self._named = name, optimizer, named
        past = _Past([list(group["params"]) for group in optimizer.param_groups], self._sizes())
        self._past = _pasts.setdefault(optimizer, past)
        # The groups that the script has added since the checkpoint that was arranged last.
        self.later: list[dict[str, Any]] = []

    def enter_loop(self) -> None:
        past = self._past
        for number, group in list(enumerate(self._optimizer.param_groups))[len(past.sizes) :]:
            past.scripted[number] = group | {"params": list(group["params"])}
        past.sizes = self._sizes()

    def check(self) -> None:
        if (sizes := self._sizes()) != self._past.sizes:
            self._past.sizes = sizes
            self.describe()

    def describe(self) -> dict[str, Any]:
        """Empty while the groups are as the script first made them."""
        past, members = self._past, [group["params"] for group in self._optimizer.param_groups]
        if _ids(members) == _ids(past.first):
            return {}
        names = {id(parameter): name for name, parameter in self._addresses().items()}
        for number, group in enumerate(members):
            if stray := [each for each in group if id(each) not in names]:
                raise UsageError(
                    f"a parameter of shape {list(stray[0].shape)} was added to group {number} of "
                    f"{self._name}, and is in no saved module, so a restarted script could not find it.\n"
                    "Make it a parameter of the model, or give it to the optimizer before training."
                )
        return {
            "members": [[names[id(each)] for each in group] for group in members],
            "scripted": sorted(past.scripted),
        }

    def arrange(self, saved: Mapping[str, Any], others: Iterable[dict[str, Any]]) -> int | None:
        """Gives the optimizer the saved groups. Where one of `others` has the same parameters, it is shared.

        A group that the script adds itself before a later loop is left to it. Returns the number of groups
        before that one, if there is one.
        """
        past, groups, addresses = self._past, self._optimizer.param_groups, self._addresses()
        count = min(set(saved.get("scripted", ())) - past.scripted.keys(), default=None)
        members = past.first
        if "members" in saved:
            members = [[addresses[name] for name in group] for group in saved["members"][:count]]
        later = [group for number, group in sorted(past.scripted.items()) if number >= len(members)]
        known = {tuple(map(id, group["params"])): group for group in (*groups, *others)}
        arranged = []
        for number, parameters in enumerate([*members, *(group["params"] for group in later)]):
            group = known.get(tuple(map(id, parameters)))
            group = group or (
                groups[number] if number < min(len(groups), len(past.first)) else {"params": []}
            )
            if _ids([group["params"]]) != _ids([parameters]):
                group["params"] = list(parameters)
                group.pop("param_names", None)
            arranged.append(group)
        for group, first in zip(arranged[len(members) :], later, strict=True):
            group.update(first, params=group["params"])
        if list(map(id, groups)) != list(map(id, arranged)):
            groups[:] = arranged
        self.later, past.sizes = arranged[len(members) :], self._sizes()
        return count

    def _addresses(self) -> dict[str, torch.Tensor]:
        past = self._past
        given = [*enumerate(past.first), *((n, group["params"]) for n, group in past.scripted.items())]
        by_place = {f"#{n}/{place}": each for n, group in given for place, each in enumerate(group)}
        # A module's name for a parameter is preferred, since it is the same wherever the group was added.
        return by_place | dict(self._named())

    def _sizes(self) -> list[int]:
        return [len(group["params"]) for group in self._optimizer.param_groups]


@contextlib.contextmanager
def keeping_groups(optimizers: Iterable[Any]) -> Iterator[None]:
    """Moves what load_state_dict brings into the lists, dicts and tensors that the optimizers had before.

    torch replaces them, which would leave a wrapper, or the script, holding ones that steer nothing.
    """
    kept: list[tuple[Any, Any, Any, list[Any]]] = [
        (attributes, attributes.get("state"), groups, list(groups or ()))
        for attributes in map(vars, optimizers)
        for groups in [attributes.get("param_groups")]
    ]
    try:
        yield
    finally:
        for attributes, state, groups, dicts in kept:
            if isinstance(state, dict) and (loaded := attributes["state"]) is not state:
                state.clear()
                state.update(loaded)
                attributes["state"] = state
            if isinstance(groups, list) and len(loaded := attributes["param_groups"]) == len(dicts):
                for live, new in zip(dicts, list(loaded), strict=True):
                    settings = {name: _kept(live.get(name), value) for name, value in new.items()}
                    live.clear()
                    live.update(settings)
                groups[:] = dicts
                attributes["param_groups"] = groups


def _kept(old: Any, new: Any) -> Any:
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
        return old if have_same_bits(old, new) else new.to(old.device)
    if type(old) is type(new) is tuple and len(old) == len(new):
        return tuple(map(_kept, old, new))
    return new


def _ids(groups: list[list[torch.Tensor]]) -> list[list[int]]:
    return [list(map(id, group)) for group in groups]
