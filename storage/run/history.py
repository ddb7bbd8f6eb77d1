"""A run's metrics, one row per step. A new row replaces the rows of its step and of all later steps."""

from typing import Any

import msgspec

from ...ops import system
from ...ops.schema.bounds import Count
from ...ops.schema.stored import Row
from ..backends.store import Store
from .segments import Segments, read_lines

_FLUSH_EVERY_S = 5
# Ranks keep more rows than this, and send them again to a new coordinator.
_FLUSH_EVERY_ROWS = 200


class HistoryLog:
    def __init__(self, store: Store, term: int) -> None:
        self._segments = Segments(store, "history", term, max_pending=100_000)
        self._flushed_at = system.now()

    def add(self, rows: list[Row]) -> None:
        for row in rows:
            self._segments.add(row)

    def flush(self, now: bool) -> None:
        is_due = (
            self._segments.pending >= _FLUSH_EVERY_ROWS or system.now() - self._flushed_at > _FLUSH_EVERY_S
        )
        if now or is_due:
            self._segments.flush()
            self._flushed_at = system.now()


class _Numbered(msgspec.Struct):
    step: Count


def read_history(store: Store) -> list[Row]:
    """Returns the rows of the latest timeline, in step order."""
    rows: list[Any] = []
    for _, _, line in read_lines(store, "history"):
        try:
            msgspec.json.decode(line, type=_Numbered)
            extend(rows, [msgspec.json.decode(line, type=Row)])
        except (ValueError, RecursionError):
            continue
    return rows


def extend(rows: list[Row], more: list[Row]) -> None:
    for row in more:
        while rows and step_of(rows[-1]) >= step_of(row):
            rows.pop()
        rows.append(row)


def step_of(row: Row) -> int:
    return int(row["step"] or 0)
