"""Carries snapshots, decisions and events to storage in the background, through any outage."""

import contextlib
import functools
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from ..ops.background import in_background
from ..ops.errors import OutlastError
from ..ops.events import clean_text
from ..ops.messages import Share
from ..ops.quantities import format_duration
from .checkpoint import Upload
from .eventlog import EventLog
from .ledger import Ledger
from .patience import persist
from .slot import read_extent
from .store import StorageError

T = TypeVar("T")


class Scribe:
    def __init__(self, ledger: Ledger, events: EventLog, count_failure: Callable[[], None]) -> None:
        self._ledger, self._run = ledger, ledger.run
        self._events = events
        self._count_failure = count_failure
        # The last error of each kind of work that is failing now.
        self._failures: dict[str, StorageError] = {}

    def save(self, shares: list[tuple[Share, int]]) -> Future[str]:
        """Uploads and commits a snapshot, given each rank's share and slot. The result is its folder."""
        return in_background(lambda: self._save(shares))

    def journal(self) -> Future[None]:
        return in_background(lambda: self._persist("journal", self._run.flush))

    def catch_up(self) -> None:
        """One try at all that may lag: counts of faults, events, reports and pruning."""
        for work, call in (
            ("journal", self._run.flush),
            ("events", self._flush_events),
            ("prune", self._prune),
        ):
            try:
                call()
                self._succeeded(work)
            except StorageError as error:
                self._failed(work, error)

    def timed_out(self, waited_s: float) -> OutlastError:
        saved = [ref.step for ref in self._run.confirmed.checkpoints]
        kept = f"The checkpoint of step {saved[-1]} is safe." if saved else "No checkpoint was committed."
        reason = next(iter(self._failures.values()), f"{self._run.store.url} did not answer in time.")
        return OutlastError(f"{reason}\nWaited {format_duration(waited_s)} (--save-timeout). {kept}")

    def _save(self, shares: list[tuple[Share, int]]) -> str:
        started = time.monotonic()
        first = shares[0][0]
        assert first.contents
        sources = {
            name: functools.partial(read_extent, fd, extent)
            for share, fd in shares
            for name, extent in share.files.items()
        }
        folder = self._run.new_folder(first.position.step, first.incident)
        upload = Upload(self._run.store, folder, first.position, first.contents, sources)
        try:
            ref = self._persist("upload", upload.attempt)
        except StorageError:
            with contextlib.suppress(StorageError):
                self._run.store.delete_folder(folder)
            raise
        if not self._ledger.commit(ref, first.position, first.incident):
            with contextlib.suppress(StorageError):
                self._run.store.delete_folder(folder)
            return folder
        self._persist("journal", self._run.flush)
        url, seconds = self._run.store.url_of(folder), round(time.monotonic() - started, 3)
        if first.incident:
            self._ledger.emit("incident", ref.step + 1, url=url)
        else:
            self._ledger.emit("checkpoint", ref.step, url=url, bytes=ref.size, seconds=seconds)
        return folder

    def _persist(self, work: str, call: Callable[[], T]) -> T:
        def on_failure(error: StorageError) -> None:
            if error.refused and self._ledger.hello and not self._run.confirmed.checkpoints:
                raise error  # Nothing has been trained yet, so say so at once.
            self._failed(work, error)

        result = persist(call, on_failure)
        self._succeeded(work)
        return result

    def _flush_events(self) -> None:
        for key, text in list(self._ledger.reports.items()):
            self._run.store.write(key, clean_text(text, limit=1024**2).encode())
            self._ledger.reports.pop(key, None)
        self._events.flush()

    def _prune(self) -> None:
        # Not before this term has committed: until then, a person may be mending the run by hand.
        if self._run.has_committed:
            self._run.prune()

    def _failed(self, work: str, error: StorageError) -> None:
        self._count_failure()
        was_failing, self._failures[work] = bool(self._failures), error
        if not was_failing:
            self._ledger.emit("storage_failed", self._ledger.saved_step or 0, message=str(error))

    def _succeeded(self, work: str) -> None:
        if self._failures.pop(work, None) and not self._failures:
            self._ledger.emit("storage_recovered", self._ledger.saved_step or 0)
