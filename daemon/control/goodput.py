"""Counts each second of a run as useful, or as lost to one cause."""

import math
import threading
from collections.abc import Callable

from msgspec.structs import replace

from ...ops import system
from ...ops.schema.stored import Row
from ...ops.schema.tally import PHASES, RECOVERY_BOUNDS_S, Tally


class GoodputTracker:
    """Time is counted once its use is known. The time of a redone step counts as lost.

    Any thread may call it.
    """

    def __init__(self, tally: Tally, losing_to: str, clock: Callable[[], float]) -> None:
        """`tally` is the last term's. Time from its end to the next new step is lost to `losing_to`."""
        self.tally = tally
        # The cause that time is being lost to. None while the run makes progress.
        self.losing_to: str | None = losing_to
        # Steps redone up to this one count as lost to a rollback, even if another fault occurs meanwhile.
        self.undone_step = 0
        self._clock, self._lock = clock, threading.RLock()
        self._counted_to = clock() - max(0, system.wall_time() - tally.time)
        # The ranks have had a plan since `losing_to` was set, so the next step was not already in flight.
        self._has_resumed = False

    def lose_time_to(self, losing_to: str) -> None:
        with self._lock:
            self.advance()
            self.losing_to, self._has_resumed = losing_to, False

    def pause_for(self, reason: str) -> None:
        """A planned pause. Time that is already being lost keeps its cause."""
        with self._lock:
            # Except to a save, which may be the first part of a resize.
            if self.losing_to in (None, "checkpoint"):
                self.lose_time_to(reason)

    def begin_phase(self) -> None:
        """Steps are counted anew, so low numbers are not steps that are redone."""
        with self._lock:
            self.tally, self.undone_step = replace(self.tally, furthest_step=0), 0
            self.lose_time_to("startup")

    def resume(self) -> None:
        self._has_resumed = True

    def expect_steps(self) -> None:
        """Restarts the stall timer, because no step was possible until this moment."""
        with self._lock:
            self.tally = replace(self.tally, stepped_at=system.wall_time())

    def advance(self, is_waiting: bool = False) -> None:
        """Counts the time that is certainly lost. The step under way may still turn out useful."""
        with self._lock:
            if is_waiting:
                self.losing_to = self.losing_to or "resize"
                self._count_time(math.inf, "waiting")
                self.expect_steps()
            elif self.losing_to:
                self._count_time(self._uncounted_s - self.tally.step_s, self.losing_to)

    def step_done(self, step: int, row: Row | None = None, stall_s: float = 0) -> None:
        """`stall_s` is how long snapshots have stalled training since the previous step."""
        with self._lock:
            tally, new_steps = self.tally, step - self.tally.furthest_step
            row = row or {}
            self.tally = replace(
                tally,
                furthest_step=max(step, tally.furthest_step),
                steps_redone=tally.steps_redone + (new_steps <= 0),
                samples=tally.samples + int(row.get("samples") or 0),
                phase_s={
                    phase: tally.phase_s.get(phase, 0) + (row.get(f"seconds/{phase}") or 0)
                    for phase in PHASES
                },
                last_stall_s=stall_s or tally.last_stall_s,
            )
            if new_steps > 0:
                return self.progressed(new_steps, stall_s)
            if self.losing_to in (None, "startup") or (step <= self.undone_step and self._has_resumed):
                self.lose_time_to("rollback")
            self._has_resumed = True
            self._count_steps(1)
            self._count_time(math.inf, self.losing_to)

    def progressed(self, steps: int, stall_s: float = 0) -> None:
        """Records `steps` steps that have never been run before."""
        with self._lock:
            self._count_steps(steps)
            if self.losing_to:
                self._count_time(self._uncounted_s - steps * self.tally.step_s, self.losing_to)
                self.losing_to = None if self._has_resumed else self.losing_to
            else:
                self._count_time(stall_s, "checkpoint")
                self.tally = replace(self.tally, step_s=self._uncounted_s / steps)
            self._count_time(math.inf, None)

    def validated(self, step: int) -> None:
        with self._lock:
            if step >= self.tally.furthest_step:
                self._count_time(math.inf, None)

    def recovered(self, seconds: float) -> None:
        with self._lock:
            tally, bounds = self.tally, (*RECOVERY_BOUNDS_S, math.inf)
            counts = (
                count + (seconds <= bound) for count, bound in zip(tally.recoveries, bounds, strict=False)
            )
            self.tally = replace(tally, recoveries=tuple(counts), recovery_s=tally.recovery_s + seconds)

    def uploaded(self, size: int, seconds: float) -> None:
        with self._lock:
            tally = self.tally
            self.tally = replace(
                tally,
                uploads=tally.uploads + 1,
                upload_bytes=tally.upload_bytes + size,
                upload_s=tally.upload_s + seconds,
            )

    def storage_failed(self) -> None:
        with self._lock:
            self.tally = replace(self.tally, storage_failures=self.tally.storage_failures + 1)

    def close(self) -> None:
        with self._lock:
            self.losing_to = self.losing_to or "shutdown"
            self._count_time(math.inf, self.losing_to)

    @property
    def _uncounted_s(self) -> float:
        return self._clock() - self._counted_to

    def _count_steps(self, steps: int) -> None:
        self.tally = replace(self.tally, steps=self.tally.steps + steps, stepped_at=system.wall_time())

    def _count_time(self, at_most_s: float, losing_to: str | None) -> None:
        tally, seconds = self.tally, min(at_most_s, self._uncounted_s)
        if seconds <= 0:
            return
        self._counted_to += seconds
        tally = replace(tally, time=system.wall_time() - self._uncounted_s)
        if losing_to:
            lost_s = {**tally.lost_s, losing_to: tally.lost_s.get(losing_to, 0) + seconds}
            self.tally = replace(tally, lost_s=lost_s)
        else:
            self.tally = replace(tally, useful_s=tally.useful_s + seconds)
