"""The optimizer's settings as the script first makes them, and what to do if they change."""

from typing import Any

import torch

Settings = list[dict[str, Any]]

# These choose a kernel or name things, and come and go between releases of torch.
_NOT_MATHS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


def first_hyperparameters(optimizer: torch.optim.Optimizer) -> Settings:
    return [
        {
            name: plain
            for name, value in group.items()
            if name not in _NOT_MATHS and (plain := _plain(value)) is not None
        }
        for group in optimizer.param_groups
    ]


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.item()
    if isinstance(value, float):
        return float(value)
    return value if isinstance(value, bool | int | str) else None


def adopt_changes(was: Settings, now: Settings, optimizer: torch.optim.Optimizer, scheduler: Any) -> None:
    """After --accept-changes, loading the checkpoint has just put the old values back."""
    for number, (old, new, group) in enumerate(zip(was, now, optimizer.param_groups, strict=True)):
        changed = {name: value for name, value in new.items() if old.get(name) != value}
        if "initial_lr" in changed and old.get("initial_lr"):
            # A schedule goes on from where it was, at the new scale.
            changed["lr"] = group["lr"] * new["initial_lr"] / old["initial_lr"]
            _rebase(scheduler, number, new["initial_lr"])
        group.update(changed)


def _rebase(scheduler: Any, group: int, base_lr: float) -> None:
    if hasattr(scheduler, "base_lrs"):
        scheduler.base_lrs[group] = base_lr
    # A scheduler that chains others keeps them in a list.
    for value in getattr(scheduler, "__dict__", {}).values():
        for inner in value if isinstance(value, list | tuple) else ():
            if isinstance(inner, torch.optim.lr_scheduler.LRScheduler):
                _rebase(inner, group, base_lr)
