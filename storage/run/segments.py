"""A log split into JSON Lines files. Each term writes its own files, and rewrites only its newest."""

import collections
import functools
import math
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from ...ops import system
from ...ops.background import in_background
from ..backends.store import Store

_SEGMENT_BYTES = 64 * 1024
_READ_AT_ONCE = 8


class Segments:
    def __init__(self, store: Store, folder: str, term: int, max_pending: int) -> None:
        """`max_pending` bounds memory during an outage. Past it, the oldest are dropped."""
        self._store, self._stem = store, f"{folder}/{term:010}"
        self._pending: collections.deque[Any] = collections.deque(maxlen=max_pending)
        self._segment = b""
        self._number = 0
        self._unwritten = False
        self._written_at = -math.inf
        self._flushing = system.new_lock()

    @property
    def pending(self) -> int:
        return len(self._pending)

    def add(self, item: Any) -> None:
        self._pending.append(item)

    def flush(self) -> None:
        with self._flushing:
            while self._pending or self._unwritten:
                # After a failed write the file may hold its lines already, so they must not move to another.
                if not self._unwritten and self._needs_new_file():
                    self._segment, self._number = b"", self._number + 1
                while self._pending and len(self._segment) < _SEGMENT_BYTES:
                    self._segment += msgspec.json.encode(self._pending.popleft()) + b"\n"
                    self._unwritten = True
                self._store.write(f"{self._stem}-{self._number:010}.jsonl", self._segment)
                self._unwritten, self._written_at = False, system.now()

    def _needs_new_file(self) -> bool:
        # Waiting until the store allows a rewrite would hold up a commit or an exit.
        is_too_soon = system.now() - self._written_at < self._store.write_gap_s
        return is_too_soon or len(self._segment) >= _SEGMENT_BYTES


def append_line(store: Store, folder: str, term: int, item: Any) -> None:
    """Writes `item` to a new segment, after those that the term has written."""
    stem, data = f"{folder}/{term:010}", msgspec.json.encode(item) + b"\n"
    number = sum(key.startswith(stem) for key in store.keys(folder))
    while not store.create(f"{stem}-{number:010}.jsonl", data):
        number += 1


def read_lines(store: Store, folder: str) -> Iterator[tuple[str, int, bytes]]:
    """Yields (file key, line number, line), oldest first."""
    keys = [key for key in store.keys(folder) if re.fullmatch(rf"{folder}/\d+-\d+\.jsonl", key)]
    for start in range(0, len(keys), _READ_AT_ONCE):
        reads = {
            key: in_background(functools.partial(store.read, key)) for key in keys[start:][:_READ_AT_ONCE]
        }
        for key, read in reads.items():
            for number, line in enumerate((read.result() or b"").splitlines(), 1):
                yield key, number, line
