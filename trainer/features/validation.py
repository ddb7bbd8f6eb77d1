"""A Trainer's validation settings: the data, the schedule, the best checkpoints and early stopping."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist

from ...ops.errors import UsageError
from ..common.results import require_count, require_number
from ..data.batches import Batches
from ..distributed.strategy import strategy_of
from .scoring import Ranks, Scorer


@dataclass(frozen=True)
class Validation:
    """Runs `evaluate(model, batch)` on every sample of `data` once, every `every` steps and at the end.

    `evaluate` returns a loss, a `Loss`, or a dict of means and `Sum`s. It defaults to the Trainer's loss.
    `summarize` turns the dict of totals into the metrics to report. `every` defaults to each epoch.
    `best` names a metric, and the `keep` checkpoints that score best on it are kept. Training stops after
    `patience` validations in a row that do not improve it by more than `min_delta`.
    """

    data: Batches
    evaluate: Callable[[Any, Any], Any] | None = None
    _: KW_ONLY
    summarize: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None
    every: int | None = None
    best: str | None = None
    mode: Literal["min", "max"] = "min"
    keep: int = 1
    patience: int | None = None
    min_delta: float = 0

    def __post_init__(self) -> None:
        if not isinstance(self.data, Batches) or self.data.stream or self.data.order is not None:
            raise UsageError("Validation's data must be Batches of a data set with a length, and no order.")
        if self.mode not in ("min", "max"):
            raise UsageError(f"Validation's mode must be 'min' or 'max'; got {self.mode!r}.")
        for name in ("evaluate", "summarize"):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise UsageError(f"Validation's {name} must be a function.")
        for name in ("every", "keep", "patience"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        if self.best and self.keep is None:
            raise UsageError(
                "Validation's keep is the number of best checkpoints to keep, and cannot be None.\n"
                "Give a number, or leave it out to keep 1."
            )
        if self.min_delta:
            require_number("min_delta", self.min_delta, above=0)

    def run(self, model: torch.nn.Module) -> dict[str, float]:
        """Validates now, outside any Trainer. All ranks of torch's default group must call it."""
        if not self.evaluate:
            raise UsageError("a Validation on its own needs its evaluate function.")
        ranks = Ranks.of_default_group() if dist.is_initialized() else Ranks.alone()
        return Scorer(self.data, self.evaluate, self.summarize, model, strategy_of(model)).score(ranks)


def describe_validation(validation: Validation) -> str:
    names = ("every", "best", "mode", "keep", "patience", "min_delta")
    settings = (f"{name} {getattr(validation, name)}" for name in names)
    return ", ".join([f"{validation.data.length} samples", *settings])
