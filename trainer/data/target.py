"""Where a training loop ends. It is absolute, and does not count from where the loop was resumed."""

from dataclasses import dataclass

from ...ops.errors import UsageError
from ..common.results import require_count
from .batches import Batches, stride_of
from .feed import Assignment


@dataclass(frozen=True)
class Target:
    name: str
    # For epochs this is an estimate, because skipped batches make no step.
    total_steps: int
    end_step: int | None = None
    end_cursor: int | None = None
    end_epoch: int | None = None

    @classmethod
    def of(cls, data: Batches | None, steps: int | None, epochs: int | None) -> "Target":
        """Given both, the loop ends at whichever comes first."""
        if steps is None and epochs is None:
            raise UsageError(
                "give a number of steps or of epochs, such as steps(10_000) or steps(epochs=90)."
            )
        steps = None if steps is None else require_count("steps", steps, least=0)
        if epochs is None:
            return cls(f"{steps} steps", steps or 0, steps)
        epochs = require_count("epochs", epochs, least=0)
        if not data or data.stream:
            raise UsageError(
                "epochs need a DataLoader, or a Batches of a data set with a length.\nGive a number of steps."
            )
        name, total = f"{epochs} epochs of {data.length}", epochs * len(data)
        if steps is not None:
            name, total = f"{name}, or {steps} steps", min(total, steps)
        return cls(name, total, steps, epochs * stride_of(data))

    @classmethod
    def of_loader(cls, steps_per_epoch: int | None, steps: int | None, epochs: int | None) -> "Target":
        """The total is 0 if it is not known."""
        if epochs is None:
            return cls.of(None, steps, None)
        epochs = require_count("epochs", epochs, least=0)
        name, total = f"{epochs} epochs", epochs * (steps_per_epoch or 0)
        if steps is not None:
            steps = require_count("steps", steps, least=0)
            name, total = f"{name}, or {steps} steps", min(total or steps, steps)
        return cls(name, total, steps, end_epoch=epochs)

    def excludes(self, work: Assignment) -> bool:
        return self.end_step is not None and work.step > self.end_step
