"""Rejects invalid or unsupported Trainer arguments before training starts."""

from collections.abc import Sequence
from typing import Any

import torch

from ...ops.errors import UsageError
from ..data.batches import Batches
from ..distributed.wrappers import refuse_unsupported
from ..features.ema import Ema
from ..features.recovery import Recovery
from ..features.validation import Validation
from ..logging.publisher import Logger
from ..state.optimizers import is_optimizer
from ..state.state import PerRank, saveable
from .trainer_workload import Features


def check_arguments(model: Any, optimizer: Any, loss: Any, data: Any, features: Features) -> None:
    for name, value, kind in (
        ("model", model, torch.nn.Module),
        ("data", data, Batches),
        ("ema", features.ema or Ema(), Ema),
        ("validation", features.validation, Validation),
        ("recovery", features.recovery, Recovery),
    ):
        if not isinstance(value, kind) and not (name == "validation" and value is None):
            raise UsageError(
                f"Trainer's {name} must be of the class {kind.__name__}; got {type(value).__name__}."
            )
    if not is_optimizer(optimizer):
        raise UsageError(
            f"Trainer's optimizer must be an Optimizer, or wrap one; got {type(optimizer).__name__}."
        )
    if not callable(loss):
        raise UsageError(f"Trainer's loss must be a function of (model, batch); got {type(loss).__name__}.")
    refuse_unsupported(model)
    if isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
        raise UsageError(
            f"Trainer takes one dense gradient a step, so it cannot use {type(optimizer).__name__}."
        )
    every = features.schedule and features.schedule.every
    if every == "validation" and not features.validation:
        raise UsageError(
            "this scheduler is stepped by validation, so the Trainer needs validation=Validation(...)."
        )
    mode = features.schedule and getattr(features.schedule.scheduler, "mode", None)
    if features.validation and {mode, features.validation.mode} == {"min", "max"}:
        raise UsageError(
            f"the scheduler's mode is {mode!r}, and the Validation's is not.\nGive both the same."
        )
    if every == "epoch" and data.stream:
        raise UsageError("a stream has no epochs, so its scheduler cannot be stepped by them.")
    for name, item in features.state.items():
        if isinstance(item, PerRank):
            raise UsageError(
                f"a Trainer's state is the same on all ranks, so {name!r} cannot be PerRank.\nUse a Guard."
            )
        saveable(name, item)
    check_loggers(features.loggers)


def check_loggers(loggers: Any) -> None:
    if not isinstance(loggers, Sequence) or not all(isinstance(logger, Logger) for logger in loggers):
        raise UsageError("loggers must be a list of Csv, TensorBoard, Wandb, or objects with their methods.")
