"""Tracks which kinds of storage work are failing, and announces each outage once."""

from ...ops.errors import OutlastError
from ...ops.quantities import format_duration
from ...storage.backends.store import StorageError
from .run_state import RunState


class StorageHealth:
    def __init__(self, run_state: RunState) -> None:
        self._run_state, self._run = run_state, run_state.run
        # The last error of each kind of work that is failing now.
        self._failures: dict[str, StorageError] = {}
        # Failures in a row, not counting the nodes' uploads.
        self.own_failures = 0

    @property
    def gives_up_if_refused(self) -> bool:
        """Before the first checkpoint no work is at risk, so a refusal by storage is not retried."""
        return bool(self._run_state.hello and not self._run.confirmed.checkpoints)

    def attempt_failed(self, work: str, error: StorageError) -> None:
        """Raises the error if another attempt is not worth making."""
        if error.refused and self.gives_up_if_refused:
            raise error
        self.failed(work, error)

    def failed(self, work: str, error: StorageError) -> None:
        self._run_state.goodput.storage_failed()
        self.own_failures += work != "upload"
        was_failing, self._failures[work] = bool(self._failures), error
        if not was_failing:
            self._run_state.emit("storage_failed", self._run_state.saved_step or 0, message=str(error))

    def succeeded(self, work: str) -> None:
        had_failed = self._failures.pop(work, None)
        if self._failures.keys() <= {"upload"}:
            self.own_failures = 0
        if had_failed and not self._failures:
            self._run_state.emit("storage_recovered", self._run_state.saved_step or 0)

    def timed_out(self, waited_s: float) -> OutlastError:
        saved = [ref.step for ref in self._run.confirmed.checkpoints]
        kept = f"The checkpoint of step {saved[-1]} is safe." if saved else "No checkpoint was committed."
        reason = next(iter(list(self._failures.values())), f"{self._run.store.url} did not answer in time.")
        return OutlastError(f"{reason}\nWaited {format_duration(waited_s)} (--save-timeout). {kept}")
