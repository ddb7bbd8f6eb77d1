"""Carries snapshots, decisions and events to storage in the background, through any outage."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from ...ops import system
from ...ops.background import in_background
from ...ops.errors import OutlastError
from ...ops.ipc.messages import Share
from ...ops.quantities import format_duration
from ...ops.schema.events import clean_text
from ...storage.backends.retry import retry
from ...storage.backends.store import StorageError
from ...storage.checkpoint.manifest import FileEntry, Upload, frozen_twin, write_manifest
from ...storage.checkpoint.slot import sources_in
from ...storage.run.eventlog import EventLog
from .run_state import RunState

T = TypeVar("T")


class Committer:
    def __init__(self, run_state: RunState, events: EventLog) -> None:
        self._run_state, self._run = run_state, run_state.run
        self._events = events
        # The last error of each kind of work that is failing now.
        self._failures: dict[str, StorageError] = {}
        # In a row, and apart from the nodes' uploads.
        self.own_failures = 0

    def save(self, share: Share, slot_fd: int) -> None:
        """Uploads and commits the snapshot of a lone rank. It blocks."""
        started, folder = system.now(), self._run.new_folder(share.position.step, share.incident)
        upload = Upload(self._run.store, folder, sources_in(slot_fd, share.files))
        with self.removing_on_refusal(folder):
            files = self._retry("upload", upload.attempt)
        self.commit(folder, share, files, started)

    def commit(self, folder: str, first: Share, files: dict[str, FileEntry], started: float) -> None:
        """Makes a checkpoint of files that are all in storage. `first` speaks for all shares. It blocks."""
        store = self._run.store
        frozen = self._run_state.frozen_with(first.contents.frozen_digest)
        write = functools.partial(
            write_manifest, store, folder, first.position, first.contents, files, frozen
        )
        with self.removing_on_refusal(folder):
            ref = self._retry("manifest", write)
            # The steps before a checkpoint are never done again, so their rows must not be lost.
            self._retry("history", functools.partial(self._run_state.history.flush, now=True))
        if not self._run_state.commit(ref, first.position, first.incident):
            return self._remove(folder)
        self._retry("journal", self._run.flush)
        url, seconds = store.url_of(folder), round(system.now() - started, 3)
        self._run_state.goodput.uploaded(sum(entry.size for entry in files.values()), seconds)
        if first.incident:
            self._run_state.emit("incident", ref.step + 1, url=url)
        else:
            self._run_state.emit("checkpoint", ref.step, url=url, bytes=ref.size, seconds=seconds)

    def journal(self) -> Future[None]:
        return in_background(lambda: self._retry("journal", self._run.flush))

    def catch_up(self, is_last: bool = False) -> None:
        """One try at all that may lag: counts of faults, events, reports and pruning."""
        for work, call in (
            ("journal", self._run.flush),
            ("events", self._flush_events),
            ("history", functools.partial(self._run_state.history.flush, now=is_last)),
            ("prune", self._prune),
        ):
            try:
                call()
                self.succeeded(work)
            except StorageError as error:
                self._failed(work, error)
                if work == "journal":
                    return  # This term may be over, and then its events are no part of the run.

    @property
    def gives_up_if_refused(self) -> bool:
        """Before the first checkpoint nothing has been trained, so a refusal is reported at once."""
        return bool(self._run_state.hello and not self._run.confirmed.checkpoints)

    def attempt_failed(self, work: str, error: StorageError) -> None:
        """Raises the error if another attempt is not worth making."""
        if error.refused and self.gives_up_if_refused:
            raise error
        self._failed(work, error)

    def succeeded(self, work: str) -> None:
        had_failed = self._failures.pop(work, None)
        if self._failures.keys() <= {"upload"}:
            self.own_failures = 0
        if had_failed and not self._failures:
            self._run_state.emit("storage_recovered", self._run_state.saved_step or 0)

    @contextlib.contextmanager
    def removing_on_refusal(self, folder: str) -> Iterator[None]:
        try:
            yield
        except StorageError:
            self._remove(folder)
            raise

    def timed_out(self, waited_s: float) -> OutlastError:
        saved = [ref.step for ref in self._run.confirmed.checkpoints]
        kept = f"The checkpoint of step {saved[-1]} is safe." if saved else "No checkpoint was committed."
        reason = next(iter(list(self._failures.values())), f"{self._run.store.url} did not answer in time.")
        return OutlastError(f"{reason}\nWaited {format_duration(waited_s)} (--save-timeout). {kept}")

    def _retry(self, work: str, call: Callable[[], T]) -> T:
        result = retry(call, functools.partial(self.attempt_failed, work))
        self.succeeded(work)
        return result

    def _remove(self, folder: str) -> None:
        with contextlib.suppress(StorageError):
            self._run.store.delete_folder(folder)
            self._run.store.delete_folder(frozen_twin(folder))

    def _flush_events(self) -> None:
        for key, text in list(self._run_state.reports.items()):
            self._run.store.write(key, clean_text(text, limit=1024**2).encode())
            self._run_state.reports.pop(key, None)
        self._events.flush()

    def _prune(self) -> None:
        # Not before this term has committed: until then, a person may be mending the run by hand.
        if self._run.has_committed:
            self._run.prune()

    def _failed(self, work: str, error: StorageError) -> None:
        self._run_state.goodput.storage_failed()
        self.own_failures += work != "upload"
        was_failing, self._failures[work] = bool(self._failures), error
        if not was_failing:
            self._run_state.emit("storage_failed", self._run_state.saved_step or 0, message=str(error))
