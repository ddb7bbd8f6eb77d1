"""Writes checkpoints, decisions and events to storage in the background, and retries through an outage."""

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from ...ops import system
from ...ops.background import in_background
from ...ops.schema.events import clean_text
from ...storage.backends.retry import retry
from ...storage.backends.store import StorageError
from ...storage.checkpoint.manifest import frozen_twin, write_manifest
from ...storage.run.eventlog import EventLog
from .effects import Commit, FlushJournal, Remove, StorageEffect
from .run_state import RunState
from .storage_health import StorageHealth

T = TypeVar("T")
OnCompleted = Callable[[Commit | FlushJournal, BaseException | None], None]


class Committer:
    def __init__(self, run_state: RunState, events: EventLog) -> None:
        self.health = StorageHealth(run_state)
        self._run_state, self._run, self._events = run_state, run_state.run, events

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
            ref = self._retry("manifest", write)
            # Steps before a checkpoint are never redone, so their history rows must be stored first.
            self._retry("history", functools.partial(run_state.history.flush, now=True))
        except StorageError:
            self._remove(folder)
            raise
        if not run_state.commit(ref, share.position, share.incident):
            return self._remove(folder)
        self._flush_journal()
        if ref not in (*self._run.confirmed.checkpoints, *self._run.confirmed.incidents):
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
                call()
                self.health.succeeded(work)
            except StorageError as error:
                self.health.failed(work, error)
                if work == "journal":
                    return  # This coordinator may have been replaced, and must then store no events.

    def _retry(self, work: str, call: Callable[[], T]) -> T:
        result = retry(call, functools.partial(self.health.attempt_failed, work))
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
