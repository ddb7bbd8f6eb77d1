"""A run's events, in JSON Lines files. Each term writes its own, and rewrites only its newest."""

import collections
import re
import threading
from collections.abc import Iterator

import msgspec

from ..ops.events import Event
from .store import Store

_SEGMENT_BYTES = 64 * 1024
# Bounds memory during an outage. The oldest are dropped; the log on stderr has them all.
_MAX_PENDING = 10_000
_SEGMENT_KEY = re.compile(r"events/\d+-\d+\.jsonl")


class EventLog:
    def __init__(self, store: Store, term: int) -> None:
        self._store, self._term = store, term
        self._pending: collections.deque[Event] = collections.deque(maxlen=_MAX_PENDING)
        self._segment = b""
        self._number = 0
        self._unwritten = False
        self._flushing = threading.Lock()

    def add(self, event: Event) -> None:
        self._pending.append(event)

    def flush(self) -> None:
        with self._flushing:
            while self._pending or self._unwritten:
                while self._pending and len(self._segment) < _SEGMENT_BYTES:
                    self._segment += msgspec.json.encode(self._pending.popleft()) + b"\n"
                    self._unwritten = True
                self._store.write(f"events/{self._term:010}-{self._number:010}.jsonl", self._segment)
                self._unwritten = False
                if len(self._segment) >= _SEGMENT_BYTES:
                    self._segment, self._number = b"", self._number + 1


class _Required(msgspec.Struct):
    time: float
    kind: str
    step: int


def read_events(store: Store) -> Iterator[Event]:
    """Oldest first. A line that is not an event is shown as a warning in its place."""
    last = _Required(0, "", 0)
    for key in filter(_SEGMENT_KEY.fullmatch, store.keys("events")):
        for number, line in enumerate((store.read(key) or b"").splitlines(), 1):
            try:
                last = msgspec.json.decode(line, type=_Required)
                yield msgspec.json.decode(line)
            except (ValueError, RecursionError):
                message = f"line {number} of {store.url_of(key)} is damaged"
                yield {"time": last.time, "kind": "warning", "step": last.step, "message": message}
