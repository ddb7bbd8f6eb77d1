"""Spaces the writes to each key, once a store has shown that it limits them."""

import threading

from ...ops import system


class WriteSpacing:
    """Most stores have no such limit, and there a wait would only slow heartbeats, starts and exits."""

    def __init__(self, gap_s: float) -> None:
        self._gap_s = gap_s
        self._is_limited = False
        # When each key was last written, oldest first. Only recent ones are kept.
        self._written_at: dict[str, float] = {}
        self._lock = threading.Lock()

    def wait_for_turn(self, key: str) -> None:
        if self._is_limited and (left_s := self._left_s(key)) > 0:
            system.sleep(left_s)

    def note_write(self, key: str, was_throttled: bool) -> None:
        self._is_limited |= was_throttled and self._left_s(key) > 0
        with self._lock:
            self._written_at.pop(key, None)
            self._written_at[key] = system.now()
            while (oldest := next(iter(self._written_at))) != key and self._left_s(oldest) <= 0:
                del self._written_at[oldest]

    def _left_s(self, key: str) -> float:
        written_at = self._written_at.get(key)
        return 0 if written_at is None else written_at + self._gap_s - system.now()
