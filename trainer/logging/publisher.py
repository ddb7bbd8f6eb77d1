"""Hands the run's history to the user's loggers, on a thread of its own, while this rank is main."""

import contextlib
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

from ...ops.backoff import Backoff
from ...ops.ipc.messages import RankEvent
from ...ops.schema.stored import Row
from ...storage.backends.store import StorageError
from ...storage.backends.urls import open_store
from ...storage.run.history import extend, read_history, step_of
from ..runtime.link import Link

_BACKOFF = Backoff(2, 2)
_MAX_WAITING_ROWS = 100_000
# Lets one publisher at a time use the loggers, because the previous one may still be closing them.
_loggers_lock = threading.Lock()


@runtime_checkable
class Logger(Protocol):
    def open(self, run_id: str, settings: dict[str, str], history: list[Row]) -> None:
        """`history` is the whole run so far. It replaces whatever was logged before."""

    def write(self, row: Row) -> None:
        """Logs the next step's row, or further metrics of the last step."""

    def flush(self) -> None: ...

    def close(self) -> None: ...


class Publisher:
    def __init__(
        self, loggers: Sequence[Logger], link: Link, settings: dict[str, str], recent: list[Row]
    ) -> None:
        self._loggers, self._link, self._settings = list(loggers), link, settings
        self._rows: queue.SimpleQueue[Row | None] = queue.SimpleQueue()
        self._is_closing = threading.Event()
        self._step = step_of(recent[-1]) if recent else 0
        self._thread = threading.Thread(target=self._run, args=[recent], name="outlast-loggers", daemon=True)
        self._thread.start()

    def add(self, row: Row) -> None:
        if self._rows.qsize() < _MAX_WAITING_ROWS:
            self._rows.put(row)

    def close(self, timeout_s: float) -> None:
        self._is_closing.set()
        self._rows.put(None)
        self._thread.join(timeout_s)

    def _run(self, recent: list[Row]) -> None:
        with _loggers_lock:
            if (history := self._history(recent)) is None:
                return
            last = history[-1] if history else {}
            self._each(lambda logger: logger.open(self._link.run_id, self._settings, history))
            del history[:]
            while (row := self._rows.get()) is not None:
                is_same_step = last.get("step") == row["step"]
                new = {name: value for name, value in row.items() if not (is_same_step and name in last)}
                self._each(lambda logger, new=new, row=row: logger.write({"step": row["step"]} | new))
                last = row
                if self._rows.empty():
                    self._each(lambda logger: logger.flush())
            self._each(lambda logger: logger.close())

    def _history(self, recent: list[Row]) -> list[Row] | None:
        delays = _BACKOFF.delays()
        while True:
            with contextlib.suppress(StorageError):
                history = (
                    read_history(open_store(self._link.url)) if recent and step_of(recent[0]) > 1 else []
                )
                extend(history, recent)
                return history
            if self._is_closing.wait(next(delays)):
                return None

    def _each(self, call: Callable[[Logger], None]) -> None:
        """Calls each logger. One that raises is disabled, so that it cannot interrupt training."""
        for logger in list(self._loggers):
            try:
                call(logger)
            except Exception as error:
                self._loggers.remove(logger)
                message = f"the logger {type(logger).__name__} has failed and is switched off: {error!r}"
                self._link.send(RankEvent("warning", self._step, {"message": message}))
