"""Refuses, before any training, what a Trainer cannot keep its promises for."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from ..ops.errors import UsageError
from .batches import Batches

_WRAPPERS = (
    "DistributedDataParallel",
    "DataParallel",
    "FullyShardedDataParallel",
    "FSDPModule",
    "SyncBatchNorm",
)


def check_arguments(
    model: Any, optimizer: Any, loss: Any, data: Any, scheduler: Any, state: Mapping[str, Any]
) -> None:
    for name, value, kind in (
        ("model", model, torch.nn.Module),
        ("optimizer", optimizer, torch.optim.Optimizer),
        ("data", data, Batches),
    ):
        if not isinstance(value, kind):
            raise UsageError(f"Trainer's {name} must be a {kind.__name__}; got {type(value).__name__}.")
    if not callable(loss):
        raise UsageError(f"Trainer's loss must be a function of (model, batch); got {type(loss).__name__}.")
    for module in model.modules():
        if wrapper := next(
            (kind.__name__ for kind in type(module).__mro__ if kind.__name__ in _WRAPPERS), None
        ):
            raise UsageError(
                f"Trainer does not take a model with {wrapper} in it, because it sums gradients itself.\n"
                "Pass the plain module, or keep your own loop and run it under `outlast run` unchanged."
            )
    if any(map(is_lazy, model.parameters())):
        raise UsageError("the model has lazy parameters.\nRun one forward pass before making the optimizer.")
    if isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
        raise UsageError(
            f"Trainer takes one dense gradient a step, so it cannot use {type(optimizer).__name__}."
        )
    if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        raise UsageError("Trainer steps its scheduler with no score, so it cannot use ReduceLROnPlateau.")
    for name, item in {**state, **({"scheduler": scheduler} if scheduler else {})}.items():
        if not (isinstance(name, str) and hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
            raise UsageError(f"{name!r} cannot be saved: it needs state_dict() and load_state_dict().")


def check_alone() -> None:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UsageError(
            "a Trainer on several ranks needs its agent.\nStart it with `outlast run`, not torchrun."
        )
