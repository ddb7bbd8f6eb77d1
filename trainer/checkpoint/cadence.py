"""When to take a snapshot. All ranks reach the same decision, from the plan and the combined votes."""

import contextlib
from collections.abc import Iterator

from ...ops import system
from ...ops.ipc.messages import Plan, SaveDelayed
from ...ops.ipc.rank_progress import Phase
from ..runtime.link import Link

# A due snapshot waits for the previous upload, until that upload is this old. This keeps checkpoints on
# multiples of `save_every` when steps are faster than uploads.
_UPLOAD_WAIT_S = 1.0


class Cadence:
    def __init__(self, plan: Plan, save_every: int, link: Link) -> None:
        self._due = set(plan.saves_due)
        self._every, self._link = save_every, link
        self._is_main = plan.rank == 0
        self._has_reported_delay = False
        self._stall_s = 0.0

    @contextlib.contextmanager
    def stalling(self) -> Iterator[None]:
        started = system.now()
        yield
        self._stall_s += system.now() - started

    def take_stall_s(self) -> float:
        stall_s, self._stall_s = self._stall_s, 0.0
        return stall_s

    def is_due(self, step: int) -> bool:
        return step >= min(self._due)

    def is_busy(self, step: int) -> bool:
        """Whether this rank's shared memory still holds a snapshot that is being uploaded."""
        link = self._link
        if self.is_due(step) and not link.slot_is_free.is_set():
            link.progress.show(Phase.SAVING)
            with self.stalling():
                link.slot_is_free.wait(link.snapshot_time + _UPLOAD_WAIT_S - system.now())
        return not link.slot_is_free.is_set()

    def admits(self, step: int, busy: bool, requested: bool) -> bool:
        if busy and self.is_due(step) and self._is_main and not self._has_reported_delay:
            self._link.send(SaveDelayed(step))
            self._has_reported_delay = True
        if busy or not (requested or self.is_due(step)):
            return False
        self._due = {due for due in self._due if due > step} | {(step // self._every + 1) * self._every}
        self._has_reported_delay = False
        return True
