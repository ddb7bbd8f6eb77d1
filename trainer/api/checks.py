"""Rejects invalid or unsupported Trainer arguments before training starts."""

from collections.abc import Sequence
from typing import Any

import torch

from ...ops.errors import UsageError
from ..data.batches import Batches
from ..distributed.wrappers import refuse_unsupported
from ..features.ema import Ema
from ..features.recovery import Recovery
from ..features.schedule import Schedule
from ..features.validation import Validation
from ..logging.publisher import Logger
from ..state.marks import PerRank
from ..state.optimizers import can_step, family_of, is_sharding, members_of
from ..state.parts import require_saveable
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
    _check_optimizer(optimizer)
    if not callable(loss):
        raise UsageError(f"Trainer's loss must be a function of (model, batch); got {type(loss).__name__}.")
    refuse_unsupported(model)
    for schedule in features.schedules:
        _check_schedule(schedule, data, features.validation)
    for name, item in features.state.items():
        if isinstance(item, PerRank):
            raise UsageError(
                f"a Trainer's state is the same on all ranks, so {name!r} cannot be PerRank.\nUse a Guard."
            )
        require_saveable(name, item)
    check_loggers(features.loggers)


def check_loggers(loggers: Any) -> None:
    if not isinstance(loggers, Sequence) or not all(isinstance(logger, Logger) for logger in loggers):
        raise UsageError("loggers must be a list of Csv, TensorBoard, Wandb, or objects with their methods.")


def _check_optimizer(optimizer: Any) -> None:
    members = members_of(optimizer)
    if not members or len(set(map(id, members))) < len(members):
        raise UsageError("Trainer's list of optimizers must name at least one, and each only once.")
    for member in members:
        has_methods = hasattr(member, "state_dict") and hasattr(member, "load_state_dict")
        if not (can_step(member) and (has_methods or len(family_of(member)) > 1)):
            raise UsageError(
                "Trainer's optimizer must be an Optimizer, or wrap one, or be a list of those; "
                f"got {type(member).__name__}."
            )
    for each in family_of(optimizer):
        if isinstance(each, torch.optim.LBFGS | torch.optim.SparseAdam):
            raise UsageError(
                f"Trainer takes one dense gradient a step, so it cannot use {type(each).__name__}.\n"
                "Use a Guard."
            )
        if is_sharding(each):
            raise UsageError(
                f"a Trainer's state is the same on all ranks, so it cannot use {type(each).__name__}.\n"
                "Use a Guard."
            )


def _check_schedule(schedule: Schedule, data: Batches, validation: Validation | None) -> None:
    if schedule.every == "validation" and not validation:
        raise UsageError(
            "this scheduler is stepped by validation, so the Trainer needs validation=Validation(...)."
        )
    mode = getattr(schedule.scheduler, "mode", None)
    if validation and {mode, validation.mode} == {"min", "max"}:
        raise UsageError(
            f"the scheduler's mode is {mode!r}, and the Validation's is not.\nGive both the same."
        )
    if schedule.every == "epoch" and data.stream:
        raise UsageError("a stream has no epochs, so its scheduler cannot be stepped by them.")
