"""When a learning-rate scheduler is stepped."""

import warnings
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ...ops.errors import UsageError
from ..common.results import does_not_fit
from ..state.hyperparameters import Hyperparameters
from ..state.optimizers import parameters_of
from ..state.state import saveable


@dataclass(frozen=True)
class Schedule:
    """Steps `scheduler` after each step, at each new epoch, or after each validation.

    A ReduceLROnPlateau is given the score that the validation names as `best`, or else its loss.
    """

    scheduler: Any
    every: Literal["step", "epoch", "validation"] = "step"

    def __post_init__(self) -> None:
        if isinstance(self.scheduler, list | tuple):
            raise UsageError(
                "a Trainer takes one scheduler.\nJoin several with SequentialLR or ChainedScheduler."
            )
        saveable("scheduler", self.scheduler)
        if self.every not in ("step", "epoch", "validation"):
            raise UsageError(
                f"a Schedule's every must be 'step', 'epoch' or 'validation'; got {self.every!r}."
            )
        if isinstance(self.scheduler, ReduceLROnPlateau) and self.every != "validation":
            raise UsageError("ReduceLROnPlateau needs a score, so its Schedule must have every='validation'.")


def schedule_of(given: Any) -> Schedule | None:
    if given is None or isinstance(given, Schedule):
        return given
    return Schedule(given, "validation" if isinstance(given, ReduceLROnPlateau) else "step")


class Scheduling:
    """Steps a Schedule and saves its state. Load it after the optimizer, whose settings it may correct."""

    def __init__(self, schedule: Schedule | None, optimizer: Any) -> None:
        self.every = schedule and schedule.every
        self._optimizer, self._scheduler = optimizer, schedule and schedule.scheduler
        self._hyperparameters = Hyperparameters.of(optimizer, self._scheduler)
        self._ticks = 0

    def identity(self) -> dict[str, str]:
        return self._hyperparameters.describe() | {"scheduler stepped every": self.every or "step"}

    def enter_epoch(self, epoch: int) -> None:
        """Steps the scheduler at an epoch's start, because the previous epoch's last batch may be skipped."""
        while self.every == "epoch" and self._ticks < epoch:
            # After a restart, torch wrongly warns that the scheduler is stepped before the optimizer.
            with warnings.catch_warnings(action="ignore"):
                self._tick()

    def after_update(self) -> None:
        if self.every == "step":
            self._tick()

    def after_validation(self, score: float) -> None:
        if self.every == "validation":
            self._tick(*[score] * isinstance(self._scheduler, ReduceLROnPlateau))

    def state_dict(self) -> dict[str, Any]:
        return {
            "first": self._hyperparameters.first,
            "scheduler": self._scheduler.state_dict() if self._scheduler else None,
            "ticks": self._ticks,
            "every": self.every,
        }

    def load(self, saved: dict[str, Any], step: int) -> None:
        self._ticks = saved["ticks"] if saved["every"] == self.every else step * (self.every == "step")
        if saved["first"] != self._hyperparameters.first or saved["every"] != self.every:
            replayed = 0 if isinstance(self._scheduler, ReduceLROnPlateau) else self._ticks
            self._hyperparameters.adopt(saved["first"], self._optimizer, self._scheduler, replayed)
        elif self._scheduler:
            self._scheduler.load_state_dict(saved["scheduler"])

    def _tick(self, *score: float) -> None:
        assert self._scheduler
        self._scheduler.step(*score)
        self._ticks += 1


class Optimization:
    """The optimizer's part of a Trainer's state, beyond its own state_dict."""

    def __init__(self, model: torch.nn.Module, optimizer: Any, scheduling: Scheduling) -> None:
        self.updates = 0
        self._scheduling = scheduling
        in_model = set(model.parameters())
        # Optimized parameters outside the model, such as a learned temperature in the loss function.
        self._loose = [parameter for parameter in parameters_of(optimizer) if parameter not in in_model]

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates, "loose": self._loose, "schedule": self._scheduling.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if len(self._loose) != len(saved["loose"]):
            raise does_not_fit("its optimizer has other parameters")
        for parameter, value in zip(self._loose, saved["loose"], strict=True):
            parameter.copy_(value)
        self.updates = saved["updates"]
        self._scheduling.load(saved["schedule"], self.updates)
