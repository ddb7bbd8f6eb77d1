"""A run's metrics, one row per step. A new row replaces the rows of its step and of all later steps."""

import contextlib
import tempfile
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from ...ops import system
from ...ops.errors import OutlastError
from ...ops.schema.bounds import Count
from ...ops.schema.stored import Row
from ..backends.store import Store
from .segments import Segments, read_lines

_FLUSH_EVERY_S = 5
# Ranks keep more rows than this, and send them again to a new coordinator.
_FLUSH_EVERY_ROWS = 200
_BLOCK_VALUES = 20_000
_IN_MEMORY_BYTES = 16 * 1024**2


class HistoryLog:
    def __init__(self, store: Store, term: int, phase: int = 0) -> None:
        self._segments = Segments(store, _folder_of(phase), term, max_pending=100_000)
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


class _Block(NamedTuple):
    last_step: int
    offset: int
    size: int


class RowSpool:
    """One timeline's rows in step order, compressed, and in a temporary file if there are many.

    Any later row can undo a row, so none can be passed on before all are read. It can be iterated again.
    """

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        self._blocks: list[_Block] = []
        self._tail: list[Row] = []
        self._tail_values = 0

    def __iter__(self) -> Iterator[Row]:
        for block in self._blocks:
            yield from self._read(block)
        yield from self._tail

    @property
    def last(self) -> Row | None:
        return self._tail[-1] if self._tail else None

    def add(self, row: Row) -> None:
        step = step_of(row)
        while self._blocks and self._blocks[-1].last_step >= step:
            self._tail = self._read(self._blocks.pop())
            self._tail_values = sum(map(len, self._tail))
        while self._tail and step_of(self._tail[-1]) >= step:
            self._tail_values -= len(self._tail.pop())
        if self._tail_values >= _BLOCK_VALUES:
            self._write_tail()
        self._tail.append(row)
        self._tail_values += len(row)

    def close(self) -> None:
        self._file.close()

    def _read(self, block: _Block) -> list[Row]:
        self._file.seek(block.offset)
        return msgspec.json.decode(zlib.decompress(self._file.read(block.size)))

    def _write_tail(self) -> None:
        data = zlib.compress(msgspec.json.encode(self._tail), level=1)
        offset = self._blocks[-1].offset + self._blocks[-1].size if self._blocks else 0
        try:
            self._file.seek(offset)
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise OutlastError(
                f"cannot write the run's history to a temporary file: {error.strerror}.\n"
                "Set TMPDIR to a folder that has room."
            ) from None
        self._blocks.append(_Block(step_of(self._tail[-1]), offset, len(data)))
        self._tail, self._tail_values = [], 0


class _Numbered(msgspec.Struct):
    step: Count


def read_history(store: Store, phase: int = 0) -> RowSpool:
    """Returns the rows of the latest timeline, which the caller closes. Damaged lines are left out."""
    rows, numbered, whole = RowSpool(), msgspec.json.Decoder(_Numbered), msgspec.json.Decoder(Row)
    try:
        for _, _, line in read_lines(store, _folder_of(phase)):
            try:
                numbered.decode(line)
                row = whole.decode(line)
            except (ValueError, RecursionError):
                continue
            rows.add(row)
    except BaseException:
        with contextlib.suppress(OSError):  # A full disk fails the close too.
            rows.close()
        raise
    return rows


def _folder_of(phase: int) -> str:
    return f"history/phase-{phase + 1}" if phase else "history"


def step_of(row: Row) -> int:
    return int(row["step"] or 0)
