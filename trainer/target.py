"""Where a training loop ends. It is absolute, and does not count from where the loop was resumed."""

from dataclasses import dataclass

from ..ops.errors import UsageError
from .batches import Batches
from .feed import Assignment
from .results import require_count


@dataclass(frozen=True)
class Target:
    name: str
    # For epochs this is an estimate, because skipped batches make no step.
    total_steps: int
    end_cursor: int | None = None

    @classmethod
    def of(cls, data: Batches, steps: int | None, epochs: int | None) -> "Target":
        if (steps is None) == (epochs is None):
            raise UsageError(
                "give a number of steps or of epochs, such as steps(10_000) or steps(epochs=90)."
            )
        if epochs is None:
            return cls(f"{steps} steps", require_count("steps", steps, least=0))
        epochs = require_count("epochs", epochs, least=0)
        return cls(f"{epochs} epochs of {data.length}", epochs * len(data), epochs * data.length)

    def excludes(self, work: Assignment) -> bool:
        return (
            work.step > self.total_steps if self.end_cursor is None else work.batch.start >= self.end_cursor
        )
