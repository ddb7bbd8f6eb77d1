"""The optimizer's and scheduler's initial settings, and how changed ones are applied on resume."""

import copy
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch

# Not hyperparameters: these select kernels, name things or count progress, and vary between torch releases.
_NOT_SETTINGS = {
    *("params", "param_names", "foreach", "fused", "capturable", "differentiable", "verbose"),
    *("last_epoch", "_step_count", "_last_lr", "_is_initial", "_get_lr_called_within_step"),
}


class Hyperparameters:
    def __init__(self, optimizer: torch.optim.Optimizer, scheduler: Any) -> None:
        self._scheduler_id = id(scheduler)
        self._unused_scheduler = copy.deepcopy(scheduler.state_dict()) if scheduler else {}
        self.first = {
            "optimizer": type(optimizer).__name__,
            "groups": _settings(optimizer.param_groups),
            "scheduler": type(scheduler).__name__ if scheduler else "none",
            "schedule": _settings(self._unused_scheduler),
        }

    @classmethod
    def of(cls, optimizer: torch.optim.Optimizer, scheduler: Any) -> "Hyperparameters":
        """Cached per optimizer, because a second Trainer, as in a notebook, would see mid-training values."""
        known = _seen.get(optimizer)
        if known is None or known._scheduler_id != id(scheduler):
            known = _seen[optimizer] = cls(optimizer, scheduler)
        return known

    def describe(self) -> dict[str, str]:
        described = {name: self.first[name] for name in ("optimizer", "scheduler")}
        for number, group in enumerate(self.first["groups"]):
            described |= {f"{name} of parameter group {number}": repr(value) for name, value in group.items()}
        schedule = _leaves(self.first["schedule"], "")
        return described | {f"{name} of the scheduler": repr(value) for name, value in schedule}

    def adopt(self, was: dict[str, Any], optimizer: torch.optim.Optimizer, scheduler: Any, step: int) -> None:
        """Applies the script's new settings over those loaded from the checkpoint, for --accept-changes."""
        either_is_scheduled = scheduler or was["scheduler"] != "none"
        for old, new, group in zip(was["groups"], self.first["groups"], optimizer.param_groups, strict=True):
            for name, value in new.items():
                if either_is_scheduled or old.get(name) != value:
                    group[name] = _like(group.get(name), value)
        if scheduler:
            # Most schedulers derive each rate from the last, so the new one is replayed from step 0.
            scheduler.load_state_dict(copy.deepcopy(self._unused_scheduler))
            with warnings.catch_warnings(action="ignore"):
                for _ in range(step):
                    scheduler.step()


_seen: weakref.WeakKeyDictionary[torch.optim.Optimizer, Hyperparameters] = weakref.WeakKeyDictionary()


def _like(old: Any, new: Any) -> Any:
    if isinstance(old, torch.Tensor):
        return old if new is None else old.fill_(new)
    if isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new):
        return tuple(map(_like, old, new))
    return new


def _settings(value: Any) -> Any:
    if isinstance(value, dict):
        items = ((name, _settings(item)) for name, item in value.items() if name not in _NOT_SETTINGS)
        return {name: item for name, item in items if item is not None}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_settings, value))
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
