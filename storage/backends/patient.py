"""A store whose calls wait out an outage, for work that cannot go on without them."""

import math
from collections.abc import Callable
from typing import TypeVar

from ...ops import system
from ...ops.errors import GaveUp
from ...ops.quantities import format_duration
from .retry import DEFAULT_SAVE_TIMEOUT_S, cause_of, grace_s, retry
from .store import MAX_READ_BYTES, Buffer, S, StorageError, Store

T = TypeVar("T")


class Unreadable(GaveUp):
    may_be_local = True


class PatientStore(Store):
    """Repeats only the call that failed, and gives up once no call has succeeded for the timeout."""

    def __init__(
        self,
        store: Store,
        warn: Callable[[str], None],
        save_timeout_s: float | None = None,
        show_alive: Callable[[], None] = lambda: None,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """`check` is called after each failure, and may raise to end the wait. Any thread may call these."""
        self.url = store.url
        self.on_progress = store.on_progress = show_alive
        self._store, self._warn, self._check = store, warn, check
        self._timeout_s = save_timeout_s or DEFAULT_SAVE_TIMEOUT_S
        self._flag = " (--save-timeout)" if save_timeout_s else ""
        self._succeeded_at = -math.inf
        self._has_warned = False

    def read(self, key: str, max_bytes: int = MAX_READ_BYTES) -> bytes | None:
        return self._call(lambda: self._store.read(key, max_bytes))

    def read_into(self, key: str, max_bytes: int, new_sink: Callable[[], S]) -> S | None:
        return self._call(lambda: self._store.read_into(key, max_bytes, new_sink))

    def write(self, key: str, data: Buffer) -> None:
        self._call(lambda: self._store.write(key, data))

    def create(self, key: str, data: bytes) -> bool:
        # Not repeated: after a lost reply, the next try would lose to the first.
        return self._store.create(key, data)

    def keys(self, folder: str) -> list[str]:
        return self._call(lambda: self._store.keys(folder))

    def sizes(self, folder: str) -> dict[str, int]:
        return self._call(lambda: self._store.sizes(folder))

    def delete(self, key: str) -> None:
        self._call(lambda: self._store.delete(key))

    def _call(self, call: Callable[[], T]) -> T:
        failed_at = math.inf

        def on_failure(error: StorageError) -> None:
            nonlocal failed_at
            failed_at = min(failed_at, system.now())
            # A part of a file does not count here, or a file that always breaks off would be read for ever.
            self._go_on_after(error, system.now() - max(failed_at, self._succeeded_at))

        result = retry(call, on_failure)
        self._succeeded_at = system.now()
        self.on_progress()
        return result

    def _go_on_after(self, error: StorageError, waited_s: float) -> None:
        may_be_mistake = error.refused or error.is_ambiguous
        limit_s = grace_s(error) if may_be_mistake else self._timeout_s
        limit = format_duration(limit_s) + ("" if may_be_mistake else self._flag)
        if waited_s >= limit_s:
            raise error if may_be_mistake else Unreadable(f"{error}\nNo file could be read for {limit}.")
        if not self._has_warned:
            self._has_warned = True
            self._warn(f"waiting for up to {limit}, because {cause_of(error)}")
        self.on_progress()
        self._check()
