"""Cumulative counters of a run's work and time, over all of its terms."""

from msgspec import Struct

from .bounds import Seconds
from .events import CAUSES

# The causes that lost time is attributed to.
LOSSES: tuple[str, ...] = (*CAUSES, "startup", "resize", "waiting", "checkpoint", "rollback", "shutdown")
PHASES: tuple[str, ...] = ("data", "forward", "backward", "exchange", "update")
RECOVERY_BOUNDS_S: tuple[float, ...] = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300)


class Tally(Struct, frozen=True, kw_only=True):
    # All time up to this timestamp is counted, as useful or as lost. 0 before the first term.
    time: Seconds = 0
    useful_s: Seconds = 0
    lost_s: dict[str, Seconds] = {}

    furthest_step: int = 0
    # The duration of the last undisturbed step, and the time at which the latest step finished.
    step_s: Seconds = 0
    stepped_at: Seconds = 0
    steps: int = 0
    steps_redone: int = 0
    samples: int = 0
    phase_s: dict[str, Seconds] = {}

    # A cumulative histogram of recovery times over RECOVERY_BOUNDS_S. The last entry is the total count.
    recoveries: tuple[int, ...] = (0,) * (len(RECOVERY_BOUNDS_S) + 1)
    recovery_s: Seconds = 0

    uploads: int = 0
    upload_s: Seconds = 0
    upload_bytes: int = 0
    last_stall_s: Seconds = 0
    storage_failures: int = 0

    @property
    def total_s(self) -> float:
        return self.useful_s + sum(self.lost_s.values())

    @property
    def goodput(self) -> float | None:
        return self.useful_s / self.total_s if self.total_s else None
