"""The optimizer's and scheduler's initial settings, and how changed ones are applied on resume."""

import copy
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .objects import contents_of
from .optimizers import is_sharding, members_of
from .parts import Stateful

# Not hyperparameters: these select kernels, name things or count progress, and vary between torch releases.
_NOT_SETTINGS = {
    *("params", "param_names", "foreach", "fused", "capturable", "differentiable", "verbose"),
    *("last_epoch", "_step_count", "_last_lr", "_is_initial", "_get_lr_called_within_step"),
}


class Hyperparameters:
    def __init__(self, optimizer: Any, schedulers: Sequence[Stateful], key: tuple[int, ...]) -> None:
        self._key, self._unused = key, [copy.deepcopy(each.state_dict()) for each in schedulers]
        self._group_counts = [len(each.param_groups) for each in members_of(optimizer)]
        numbered = {str(number): state for number, state in enumerate(self._unused)}
        self.first = {
            "optimizer": ", ".join(map(_kind_of, members_of(optimizer))),
            "groups": plain_settings(optimizer.param_groups),
            "scheduler": ", ".join(type(each.item).__name__ for each in schedulers) or "none",
            "schedule": plain_settings(self._unused[0] if len(schedulers) == 1 else numbered),
        }

    @classmethod
    def of(cls, optimizer: Any, schedulers: Sequence[Stateful] = ()) -> "Hyperparameters":
        """Cached per optimizer, because a second Trainer, as in a notebook, would see mid-training values."""
        members = members_of(optimizer)
        key = tuple(map(id, (*members, *(each.item for each in schedulers))))
        known = _seen.get(members[0])
        if known is None or known._key != key:
            known = _seen[members[0]] = cls(optimizer, schedulers, key)
        return known

    def describe(self) -> dict[str, str]:
        described = {name: self.first[name] for name in ("optimizer", "scheduler")}
        for number, group in enumerate(self.first["groups"]):
            described |= {f"{name} of parameter group {number}": repr(value) for name, value in group.items()}
        schedule = _leaves(self.first["schedule"], "")
        return described | {f"{name} of the scheduler": repr(value) for name, value in schedule}

    def adopt(
        self, was: dict[str, Any], optimizer: Any, schedulers: Sequence[Stateful], ticks: list[int]
    ) -> None:
        """Applies the script's new settings over those loaded from the checkpoint, for --accept-changes."""
        either_is_scheduled = schedulers or was["scheduler"] != "none"
        # Groups that training has added keep the checkpoint's settings.
        members = zip(members_of(optimizer), self._group_counts, strict=True)
        groups = [group for member, count in members for group in member.param_groups[:count]]
        for old, new, group in zip(was["groups"], self.first["groups"], groups, strict=False):
            for name, value in new.items():
                if either_is_scheduled or old.get(name) != value:
                    group[name] = _like(group.get(name), value)
        # Most schedulers derive each rate from the last, so the new ones are replayed from step 0.
        for scheduler, unused in zip(schedulers, self._unused, strict=True):
            scheduler.load_state_dict(copy.deepcopy(unused))
        with warnings.catch_warnings(action="ignore"):
            for tick in range(max(ticks, default=0)):
                for scheduler, count in zip(schedulers, ticks, strict=True):
                    if tick < count:
                        scheduler.item.step()


_seen: weakref.WeakKeyDictionary[Any, Hyperparameters] = weakref.WeakKeyDictionary()


def _kind_of(optimizer: Any) -> str:
    """A ZeroRedundancyOptimizer is saved as the one inside it."""
    return type(getattr(optimizer, "optim", optimizer) if is_sharding(optimizer) else optimizer).__name__


def _like(old: Any, new: Any) -> Any:
    if isinstance(old, torch.Tensor):
        return old if new is None else old.fill_(new)
    if isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new):
        return tuple(map(_like, old, new))
    return new


def plain_settings(value: Any) -> Any:
    value = contents_of(value) if isinstance(value, dict) else value
    if isinstance(value, dict):
        items = ((name, plain_settings(item)) for name, item in value.items() if name not in _NOT_SETTINGS)
        return {name: item for name, item in items if item is not None}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(plain_settings, value))
    if isinstance(value, torch.Tensor):
        return value.item() if value.numel() == 1 else None
    if isinstance(value, float):
        return float(value)
    return value if isinstance(value, bool | int | str) else None


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = {str(number): item for number, item in enumerate(value)}
    # A dict with non-string keys, such as MultiStepLR's milestones, is a single setting.
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}" if path else key)
    else:
        yield path, value
