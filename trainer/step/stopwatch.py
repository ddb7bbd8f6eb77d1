"""Times the phases of a step with the host's clock, and its passes with the device's."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch

from ...ops.schema.tally import PHASES


class Stopwatch:
    def __init__(self) -> None:
        self._seconds = dict.fromkeys(PHASES, 0.0)

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[phase] += time.perf_counter() - started

    def take(self) -> dict[str, float]:
        seconds, self._seconds = self._seconds, dict.fromkeys(PHASES, 0.0)
        return seconds


class DeviceTimer:
    """The host runs ahead of a GPU, so there it uses events."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._start = self._end = self._now()

    def stop(self) -> None:
        self._end = self._now()

    def seconds(self) -> float:
        """Call it after a later wait for the device."""
        if not self._stream:
            return self._end - self._start
        return self._start.elapsed_time(self._end) / 1000 if self._end.query() else 0.0

    def _now(self) -> Any:
        if self._stream:
            return self._stream.record_event(torch.cuda.Event(enable_timing=True))
        return time.perf_counter()
