"""The metrics of recent steps. They are part of the state, so that any rank that becomes main has them."""

import collections
import math
import resource
import time
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import torch

from ...ops.ipc.messages import Plan, Recorded
from ...ops.schema.stored import Row
from ..runtime.link import Link
from .publisher import Logger, Publisher

# More rows than a coordinator buffers, so that those lost with it can be sent again.
_KEPT_ROWS = 512
_LOGGERS_CLOSING_S = 60


class History:
    def __init__(self, link: Link, loggers: Sequence[Logger], device: torch.device) -> None:
        self.settings: dict[str, str] = {}
        self._link, self._loggers, self._device = link, loggers, device
        self._rows: collections.deque[Row] = collections.deque(maxlen=_KEPT_ROWS)
        # The same rows. A snapshot in memory may come at every step, and must not encode them all again.
        self._encoded: collections.deque[msgspec.Raw] = collections.deque(maxlen=_KEPT_ROWS)
        self._publisher: Publisher | None = None
        # The term in which this rank is main. None if it is not.
        self._main_in: int | None = None
        self._was_loaded = False
        self._counted_at = time.monotonic()

    def follow(self, plan: Plan) -> None:
        was, self._main_in = self._main_in, plan.term if plan.rank == 0 else None
        if self._main_in and self._rows and (was != self._main_in or self._was_loaded):
            self._link.send(Recorded(list(self._rows)))
        if self._was_loaded or not self._main_in:
            self.close(timeout_s=0)
        if self._main_in and self._loggers and not self._publisher:
            self._publisher = Publisher(self._loggers, self._link, self.settings, list(self._rows))
        if self._was_loaded or not self._rows:
            self._counted_at = time.monotonic()
        self._was_loaded = False

    def add(self, figures: Mapping[str, Any]) -> Row:
        now = time.monotonic()
        total_s = float(self._rows[-1]["total_seconds"] or 0) if self._rows else 0.0
        usage = {
            "total_seconds": round(total_s + now - self._counted_at, 4),
            "peak_memory_bytes": self._peak_bytes(),
        }
        self._counted_at = now
        self._append(row := _finite(figures) | usage)
        self._publish(row)
        return row

    def note_step(self, step: int) -> None:
        """Gives a step a row, if its rank is stopped before the ranks have combined their metrics."""
        if step and not (self._rows and self._rows[-1]["step"] == step):
            total_s = self._rows[-1]["total_seconds"] if self._rows else 0
            self._append({"step": step, "total_seconds": total_s})

    def amend(self, step: int, figures: Mapping[str, Any]) -> None:
        if not self._rows:
            self._append({"step": step, "total_seconds": 0})
        self._encoded.pop()
        self._append(self._rows.pop() | _finite(figures))
        if self._main_in:
            self._link.send(Recorded([self._rows[-1]]))
        self._publish(self._rows[-1])

    def close(self, timeout_s: float = _LOGGERS_CLOSING_S) -> None:
        publisher, self._publisher = self._publisher, None
        if publisher:
            publisher.close(timeout_s)

    def state_dict(self) -> bytes:
        return msgspec.msgpack.encode(list(self._encoded))

    def load_state_dict(self, saved: bytes | None) -> None:
        self._rows.clear()
        self._encoded.clear()
        for row in msgspec.msgpack.decode(saved, type=list[Row]) if saved else ():
            self._append(row)
        self._was_loaded = True

    def _append(self, row: Row) -> None:
        self._rows.append(row)
        self._encoded.append(msgspec.Raw(msgspec.msgpack.encode(row)))

    def _publish(self, row: Row) -> None:
        if self._publisher:
            self._publisher.add(row)

    def _peak_bytes(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _finite(figures: Mapping[str, Any]) -> Row:
    return {
        name: value if math.isfinite(value) else None for name, value in figures.items() if value is not None
    }
