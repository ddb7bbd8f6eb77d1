"""Writes checkpoints, decisions and events to storage in the background, and retries through an outage."""

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from ...ops import system
from ...ops.background import in_background
from ...ops.errors import OutlastError
from ...ops.schema.events import clean_text
from ...ops.schema.stored import FrozenRef
from ...storage.backends import unexpected
from ...storage.backends.retry import retry
from ...storage.backends.store import StorageError
from ...storage.checkpoint.manifest import find_missing, find_missing_frozen, frozen_twin, write_manifest
from ...storage.run.eventlog import EventLog
from .effects import Commit, FlushJournal, Remove, StorageEffect
from .run_state import RunState
from .storage_health import StorageHealth

# A network file system may take a moment to show what another machine has written.
_VISIBILITY_DELAYS_S = (0.5, 1, 3)
_MAX_INCOMPLETE_IN_A_ROW = 3

T = TypeVar("T")
OnCompleted = Callable[[Commit | FlushJournal, BaseException | None], None]


class Committer:
    def __init__(self, run_state: RunState, events: EventLog) -> None:
        self.health = StorageHealth(run_state)
        self._run_state, self._run, self._events = run_state, run_state.run, events
        self._incomplete_in_a_row = 0

    def perform(self, effect: StorageEffect, on_completed: OnCompleted) -> None:
        """Calls `on_completed` from another thread, except for a Remove, which blocks."""
        if isinstance(effect, Remove):
            return self._remove(effect.folder)

        def work() -> None:
            try:
                self.commit(effect) if isinstance(effect, Commit) else self._flush_journal()
            except Exception as error:
                on_completed(effect, error)
            else:
                on_completed(effect, None)

        system.start_thread(work)

    def commit(self, commit: Commit) -> None:
        """Writes the checkpoint's manifest and then its journal entry. It blocks."""
        run_state, store, folder, share = self._run_state, self._run.store, commit.folder, commit.share
        frozen = run_state.frozen_with(share.contents.frozen_digest)
        write = functools.partial(
            write_manifest, store, folder, share.position, share.contents, commit.files, frozen
        )
        try:
            if not self._has_all_files(commit, None if share.contents.frozen_tensors else frozen):
                return self._remove(folder)
            ref = self._retry("manifest", write)
            # Steps before a checkpoint are never redone, so their history rows must be stored first.
            self._retry("history", functools.partial(run_state.history.flush, now=True))
        except OutlastError:
            self._remove(folder)
            raise
        if not run_state.commit(ref, share.position, share.incident):
            return self._remove(folder)
        self._flush_journal()
        # By folder, because the record's copy of the reference may be marked as permanent.
        confirmed = self._run.confirmed
        if folder not in {each.folder for each in (*confirmed.checkpoints, *confirmed.incidents)}:
            return  # A rollback has abandoned it while the journal was being written.
        url, seconds = store.url_of(folder), round(system.now() - commit.started, 3)
        run_state.goodput.uploaded(sum(entry.size for entry in commit.files.values()), seconds)
        if share.incident:
            run_state.emit("incident", ref.step + 1, url=url)
        else:
            run_state.emit("checkpoint", ref.step, url=url, bytes=ref.size, seconds=seconds)

    def journal(self) -> Future[None]:
        return in_background(self._flush_journal)

    def catch_up(self, is_last: bool = False) -> None:
        """Makes one attempt at each write that may lag: fault counts, events, reports, history, pruning."""
        for work, call in (
            ("journal", self._run.flush),
            ("events", self._flush_events),
            ("history", functools.partial(self._run_state.history.flush, now=is_last)),
            ("prune", self._prune),
        ):
            try:
                unexpected.attempt(self._run.store, call)
                self.health.succeeded(work)
            except StorageError as error:
                self.health.failed(work, error)
                if work == "journal":
                    return  # This coordinator may have been replaced, and must then store no events.

    def _has_all_files(self, commit: Commit, reused: FrozenRef | None) -> bool:
        """A node's word is not enough, because older checkpoints are pruned for this one."""
        store, share = self._run.store, commit.share
        find = functools.partial(find_missing, store, commit.folder, commit.files)
        missing = self._retry("manifest", find)
        for delay_s in _VISIBILITY_DELAYS_S:
            if missing:
                system.sleep(delay_s)
                missing = self._retry("manifest", find)
        if reused and not missing:
            if missing := self._retry("manifest", functools.partial(find_missing_frozen, store, reused)):
                self._run_state.mark_frozen_damaged(reused, missing)
        elif share.contents.frozen_digest and not (share.contents.frozen_tensors or missing):
            missing = "the frozen parameters that it leaves out are in no whole checkpoint"
        self._incomplete_in_a_row = self._incomplete_in_a_row + 1 if missing else 0
        if not missing:
            return True
        message = f"the snapshot of step {share.position.step} is not committed: {missing}."
        if self._incomplete_in_a_row >= _MAX_INCOMPLETE_IN_A_ROW:
            raise OutlastError(
                f"{message}\nThat has happened {self._incomplete_in_a_row} times in a row. Check that all "
                "nodes see the same storage, and that nothing else deletes from it."
            )
        self.health.failed("upload", StorageError(message, refused=False))
        return False

    def _retry(self, work: str, call: Callable[[], T]) -> T:
        attempt = functools.partial(unexpected.attempt, self._run.store, call)
        result = retry(attempt, functools.partial(self.health.attempt_failed, work))
        self.health.succeeded(work)
        return result

    def _remove(self, folder: str) -> None:
        with contextlib.suppress(StorageError):
            self._run.store.delete_folder(folder)
            self._run.store.delete_folder(frozen_twin(folder))

    def _flush_journal(self) -> None:
        self._retry("journal", self._run.flush)

    def _flush_events(self) -> None:
        for key, text in list(self._run_state.reports.items()):
            self._run.store.write(key, clean_text(text, limit=1024**2).encode())
            self._run_state.reports.pop(key, None)
        self._events.flush()

    def _prune(self) -> None:
        # Wait for this term's first commit: until then, someone may be repairing the run by hand.
        if self._run.has_committed:
            self._run.prune()
