"""The optimizer's and scheduler's settings as the script first makes them, and what to do if they change."""

from collections.abc import Iterator
from typing import Any

import torch

# These choose a kernel, name things or count progress, and come and go between releases of torch.
_NOT_SETTINGS = {
    *("params", "param_names", "foreach", "fused", "capturable", "differentiable", "verbose"),
    *("last_epoch", "_step_count", "_last_lr", "_is_initial", "_get_lr_called_within_step"),
}


def first_hyperparameters(optimizer: torch.optim.Optimizer, scheduler: Any) -> dict[str, Any]:
    return {
        "groups": _settings(optimizer.param_groups),
        "scheduler": _settings(scheduler.state_dict() if scheduler else {}),
    }


def describe(first: dict[str, Any]) -> dict[str, str]:
    described = {f"{name} of the scheduler": repr(value) for name, value in _leaves(first["scheduler"], "")}
    for number, group in enumerate(first["groups"]):
        described |= {f"{name} of parameter group {number}": repr(value) for name, value in group.items()}
    return described


def adopt_in_optimizer(was: dict[str, Any], now: dict[str, Any], optimizer: torch.optim.Optimizer) -> None:
    """After --accept-changes, loading the checkpoint has just put the old values back."""
    for old, new, group in zip(was["groups"], now["groups"], optimizer.param_groups, strict=True):
        changed = {name: value for name, value in new.items() if old.get(name) != value}
        if old.get("initial_lr") and "initial_lr" in new and changed.keys() & {"lr", "initial_lr"}:
            # A schedule goes on from where it was, at the new scale.
            changed["lr"] = group["lr"] * new["initial_lr"] / old["initial_lr"]
        group.update(changed)


def with_changes(saved: Any, was: Any, now: Any) -> Any:
    """A scheduler's saved state, with the settings that the script now makes differently."""
    if was == now:
        return saved
    if _is_record(now) and _is_record(was) and _is_record(saved):
        return saved | {
            name: with_changes(saved.get(name), was.get(name), item) for name, item in now.items()
        }
    if all(isinstance(each, list) and len(each) == len(now) for each in (now, was, saved)):
        return [with_changes(*each) for each in zip(saved, was, now, strict=True)]
    return now


def _is_record(value: Any) -> bool:
    # Not a Counter, such as MultiStepLR's milestones, which is one setting.
    return type(value) is dict


def _settings(value: Any) -> Any:
    if _is_record(value):
        items = ((name, _settings(item)) for name, item in value.items() if name not in _NOT_SETTINGS)
        return {name: item for name, item in items if item is not None}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_settings, value))
    if isinstance(value, torch.Tensor):
        return value.item() if value.numel() == 1 else None
    if isinstance(value, float):
        return float(value)
    if isinstance(value, dict):
        return value.copy()
    return value if isinstance(value, bool | int | str) else None


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if _is_record(value) or (isinstance(value, list) and any(map(_is_record, value))):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, f"{path}.{key}" if path else str(key))
    else:
        yield path, value
