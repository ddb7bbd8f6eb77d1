"""When a learning-rate scheduler is stepped."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ...ops.errors import UsageError
from ..common.results import does_not_fit
from ..common.tensors import overwrite
from ..state.hyperparameters import Hyperparameters
from ..state.optimizers import parameters_of
from ..state.parts import Stateful, require_saveable


@dataclass(frozen=True)
class Schedule:
    """Steps `scheduler` after each step, at each new epoch, or after each validation.

    A ReduceLROnPlateau is given the score that the validation names as `best`, or else its loss.
    """

    scheduler: Any
    every: Literal["step", "epoch", "validation"] = "step"

    def __post_init__(self) -> None:
        if isinstance(self.scheduler, list | tuple):
            raise UsageError("a Schedule takes one scheduler.\nGive the Trainer a list of Schedules.")
        require_saveable("scheduler", self.scheduler)
        if self.every not in ("step", "epoch", "validation"):
            raise UsageError(
                f"a Schedule's every must be 'step', 'epoch' or 'validation'; got {self.every!r}."
            )
        if isinstance(self.scheduler, ReduceLROnPlateau) and self.every != "validation":
            raise UsageError("ReduceLROnPlateau needs a score, so its Schedule must have every='validation'.")


def schedules_of(given: Any) -> list[Schedule]:
    """For a Trainer's argument: None, a scheduler, a Schedule, or a list of those."""
    schedules = [
        each
        if isinstance(each, Schedule)
        else Schedule(each, "validation" if isinstance(each, ReduceLROnPlateau) else "step")
        for each in (given if isinstance(given, list | tuple) else [given])
        if each is not None
    ]
    if len({id(each.scheduler) for each in schedules}) < len(schedules):
        raise UsageError("a scheduler is in the list twice, and would be stepped twice.\nName each once.")
    return schedules


class Scheduling:
    """Steps the Schedules and saves their state. Load it after the optimizer, whose settings it may correct.

    `elsewhere` are the modules and optimizers that are saved apart.
    """

    def __init__(self, schedules: Sequence[Schedule], optimizer: Any, elsewhere: Mapping[str, Any]) -> None:
        self._optimizer, self._every = optimizer, [each.every for each in schedules]
        self._schedulers = [Stateful("scheduler", each.scheduler, elsewhere) for each in schedules]
        self._hyperparameters = Hyperparameters.of(optimizer, self._schedulers)
        self._ticks = [0] * len(schedules)
        self.is_custom = any(each.is_custom for each in self._schedulers)
        self.needs_score = "validation" in self._every

    def identity(self) -> dict[str, str]:
        return self._hyperparameters.describe() | {
            "scheduler stepped every": ", ".join(self._every) or "step"
        }

    def enter_epoch(self, epoch: int) -> None:
        """Steps a scheduler at an epoch's start, because the previous epoch's last batch may be skipped."""
        for number, every in enumerate(self._every):
            while every == "epoch" and self._ticks[number] < epoch:
                # After a restart, torch wrongly warns that the scheduler is stepped before the optimizer.
                with warnings.catch_warnings(action="ignore"):
                    self._tick(number)

    def after_update(self) -> None:
        for number, every in enumerate(self._every):
            if every == "step":
                self._tick(number)

    def after_validation(self, score: float) -> None:
        for number, every in enumerate(self._every):
            if every == "validation":
                self._tick(number, *[score] * self._takes_score(number))

    def state_dict(self) -> dict[str, Any]:
        """With several schedulers, each entry but the first is a list."""
        lists = {
            "scheduler": [each.state_dict() for each in self._schedulers],
            "ticks": self._ticks,
            "every": self._every,
        }
        if len(self._schedulers) > 1:
            return {"first": self._hyperparameters.first, **lists}
        nothing = {"scheduler": None, "ticks": 0, "every": None}
        return {"first": self._hyperparameters.first} | (
            {name: of[0] for name, of in lists.items()} if self._schedulers else nothing
        )

    def load(self, saved: dict[str, Any], step: int) -> None:
        states, ticks, every = saved["scheduler"], saved["ticks"], saved["every"]
        if not isinstance(every, list):
            states, ticks, every = ([states], [ticks], [every]) if every else ([], [], [])
        counted = dict(zip(every, ticks, strict=True))
        self._ticks = (
            ticks
            if every == self._every
            else [counted.get(each, step * (each == "step")) for each in self._every]
        )
        if saved["first"] != self._hyperparameters.first or every != self._every:
            replayed = [0 if self._takes_score(number) else count for number, count in enumerate(self._ticks)]
            self._hyperparameters.adopt(saved["first"], self._optimizer, self._schedulers, replayed)
        else:
            for scheduler, state in zip(self._schedulers, states, strict=True):
                scheduler.load_state_dict(state)

    def _takes_score(self, number: int) -> bool:
        return isinstance(self._schedulers[number].item, ReduceLROnPlateau)

    def _tick(self, number: int, *score: float) -> None:
        self._schedulers[number].item.step(*score)
        self._ticks[number] += 1


class Optimization:
    """The optimizer's part of a Trainer's state, beyond its own state_dict."""

    def __init__(self, model: torch.nn.Module, optimizer: Any, scheduling: Scheduling) -> None:
        self.updates = 0
        self._scheduling, self.is_custom = scheduling, scheduling.is_custom
        in_model = set(model.parameters())
        # Optimized parameters outside the model, such as a learned temperature in the loss function.
        self._loose = [parameter for parameter in parameters_of(optimizer) if parameter not in in_model]

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates, "loose": self._loose, "schedule": self._scheduling.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if len(self._loose) != len(saved["loose"]):
            raise does_not_fit("its optimizer has other parameters")
        for parameter, value in zip(self._loose, saved["loose"], strict=True):
            if parameter.shape != value.shape:
                raise does_not_fit("its optimizer has other parameters")
            overwrite(parameter, value.to(parameter.dtype))
        self.updates = saved["updates"]
        self._scheduling.load(saved["schedule"], self.updates)
