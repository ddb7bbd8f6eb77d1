"""Background storage work for an open run: heartbeats, lagging writes and operators' requests."""

import collections
import contextlib
import functools
import math
from collections.abc import Iterator

from ...ops import system
from ...ops.background import in_background
from ...storage.backends import unexpected
from ...storage.backends.store import StorageError
from ...storage.run.heartbeat import (
    EXPIRY_S,
    HEARTBEAT_EVERY_S,
    Progress,
    delete_earlier_heartbeats,
    write_heartbeat,
)
from ...storage.run.requests import Inbox, Request
from ...storage.run.run import Run
from .committer import Committer

_CATCH_UP_EVERY_S = 0.25
_COLLECT_EVERY_S = 1


class RunMaintenance:
    def __init__(
        self,
        run: Run,
        committer: Committer,
        progress: Progress,
        beat_s: float = HEARTBEAT_EVERY_S,
        timeout_s: float = EXPIRY_S,
    ) -> None:
        self.progress = progress
        self.beats_until = math.inf
        self._beat_s, self._timeout_s = beat_s, timeout_s
        self._requests: collections.deque[Request] = collections.deque()
        self._run, self._committer = run, committer
        self._store, self._term = run.store, run.record.term
        self._closing = system.new_event()
        # Separate threads, so that a long prune does not delay the heartbeat.
        self._workers = [in_background(self._keep_catching_up), in_background(self._keep_beating)]
        self._collector = in_background(self._keep_collecting)

    def requests(self) -> Iterator[Request]:
        """Yields the requests that have arrived since the last call."""
        while self._requests:
            yield self._requests.popleft()

    def check(self) -> None:
        """Raises what has ended a background thread, such as Deposed if another process has the run."""
        for worker in (*self._workers, self._collector):
            if worker.done() and not self._closing.is_set():
                worker.result()

    def close(self, timeout_s: float) -> None:
        """Stops after one last heartbeat and catch-up. Their failure does not change how the run ended."""
        self._closing.set()
        system.wait(self._workers, timeout_s)

    def _keep_catching_up(self) -> None:
        checked_at = system.now()
        while not self._closing.wait(_CATCH_UP_EVERY_S):
            self._committer.catch_up()
            # A coordinator with nothing to commit would otherwise never learn that it has been replaced.
            if system.now() - checked_at > self._beat_s:
                checked_at = system.now()
                with contextlib.suppress(StorageError):
                    unexpected.attempt(self._store, self._run.check)
        self._committer.catch_up(is_last=True)

    def _keep_collecting(self) -> None:
        inbox = Inbox(self._store, self._term)
        while not self._closing.wait(_COLLECT_EVERY_S):
            with contextlib.suppress(StorageError):
                unexpected.attempt(self._store, lambda: self._requests.extend(inbox.collect()))

    def _keep_beating(self) -> None:
        self._beat()
        with contextlib.suppress(StorageError):
            delete_earlier_heartbeats(self._store, self._term)
        while not self._closing.wait(self._beat_s):
            if system.now() < self.beats_until:
                self._beat()
        self._beat()

    def _beat(self) -> None:
        with contextlib.suppress(StorageError):
            write = functools.partial(
                write_heartbeat, self._store, self._term, self.progress, self._timeout_s
            )
            unexpected.attempt(self._store, write)
