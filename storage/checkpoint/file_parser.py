"""Copies a safetensors file into the tensors that want it, as its bytes arrive."""

import math
from typing import NamedTuple

import msgspec
import numpy as np

from ...ops.schema.stored import TensorEntry
from .state_reader import Wanted

_LENGTH_BYTES = 8


class _Stored(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class _Span(NamedTuple):
    start: int
    end: int
    wanted: Wanted


class FileParser:
    """A `Sink`. It holds no more than the header, and one piece that its tensor cannot take in place."""

    def __init__(self, file: str, wanted: list[Wanted], tensors: dict[str, TensorEntry]) -> None:
        self._file, self._wanted, self._tensors = file, wanted, tensors
        self._header: bytearray | None = bytearray()
        # What is still to come, last first. Positions count from the header's end.
        self._spans: list[_Span] = []
        self._position = 0
        self._place: np.ndarray | None = None
        self._is_in_place = False
        self._error: Exception | None = None

    def write(self, data: bytes) -> None:
        if self._error:
            return
        try:
            self._copy(self._after_header(data))
        except Exception as error:
            self._error = error

    def finish(self) -> None:
        """Raises ValueError unless every wanted piece has arrived."""
        if self._error:
            raise self._error
        if self._header is not None or self._spans:
            raise ValueError(f"{self._file} ends before its tensors do")

    def _after_header(self, data: bytes) -> memoryview:
        if (header := self._header) is None:
            return memoryview(data)
        header += data
        end = _LENGTH_BYTES + int.from_bytes(header[:_LENGTH_BYTES], "little")
        if len(header) < end:
            return memoryview(b"")
        self._header = None
        self._spans = self._spans_in(msgspec.json.decode(header[_LENGTH_BYTES:end], type=dict[str, _Stored]))
        return memoryview(header)[end:]

    def _spans_in(self, index: dict[str, _Stored]) -> list[_Span]:
        spans = []
        for each in self._wanted:
            stored, expected = index.get(each.name), (self._tensors[each.name].dtype, each.piece.shape)
            if not stored or (stored.dtype, stored.shape) != expected:
                raise ValueError(f"{self._file} does not hold its piece of {each.name}")
            spans.append(_Span(*stored.data_offsets, each))
        spans.sort(key=lambda span: span.start)
        first_free = 0
        for start, end, each in spans:
            if start < first_free or end - start != math.prod(each.piece.shape) * each.target.element_size():
                raise ValueError(f"{self._file} gives wrong offsets for {each.name}")
            first_free = end
        return spans[::-1]

    def _copy(self, data: memoryview) -> None:
        first = self._position
        self._position += len(data)
        while self._spans and self._spans[-1].start < self._position:
            start, end, wanted = self._spans[-1]
            if self._place is None:
                self._place = wanted.place()
                self._is_in_place = self._place is not None
            if self._place is None:
                self._place = np.empty(wanted.piece.shape, f"<i{wanted.target.element_size()}")
            low, high = max(start, first), min(end, self._position)
            self._place.data.cast("B")[low - start : high - start] = data[low - first : high - first]
            if high < end:
                return
            if not self._is_in_place:
                wanted.fill(self._place)
            self._place = None
            self._spans.pop()
