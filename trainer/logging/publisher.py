"""Hands the run's history to the user's loggers, on a thread of its own, while this rank is main."""

import contextlib
import queue
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

import msgspec

from ...ops.backoff import Backoff
from ...ops.ipc.messages import RankEvent
from ...ops.schema.events import clean_text
from ...ops.schema.stored import Row
from ...storage.backends.store import StorageError
from ...storage.backends.urls import open_store
from ...storage.run.history import RowSpool, read_history, step_of
from ..runtime.link import Link
from .loggers import Csv, TensorBoard, Wandb

_BACKOFF = Backoff(2, 2)
_MAX_WAITING_ROWS = 100_000
# Lets one publisher at a time use the loggers, because the previous one may still be closing them.
_loggers_lock = threading.Lock()
# These only iterate over the history. Any other `open` is promised a list, which takes far more memory.
_STREAMING = (Csv.open, TensorBoard.open, Wandb.open)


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
        self._phase = link.phase
        # Encoded, because many rows can wait while a logger catches up with a long history.
        self._rows: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._is_closing = threading.Event()
        # The step that is being logged.
        self._step = step_of(recent[-1]) if recent else 0
        self._thread = threading.Thread(target=self._run, args=[recent], name="outlast-loggers", daemon=True)
        self._thread.start()

    def add(self, row: Row) -> None:
        if self._loggers and self._rows.qsize() < _MAX_WAITING_ROWS:
            self._rows.put(msgspec.msgpack.encode(row))

    def close(self, timeout_s: float) -> None:
        self._is_closing.set()
        self._rows.put(None)
        self._thread.join(timeout_s)

    def _run(self, recent: list[Row]) -> None:
        with _loggers_lock:
            try:
                self._publish(recent)
            except BaseException as error:
                self._loggers.clear()
                self._warn("all loggers are switched off, because passing the rows on has failed", error)

    def _publish(self, recent: list[Row]) -> None:
        if (history := self._stored_history(recent)) is None:
            return
        with contextlib.closing(history):
            for row in recent:
                history.add(row)
            last = history.last or {}
            self._each(lambda logger: self._open(logger, history))
        try:
            while (encoded := self._rows.get()) is not None:
                row: Row = msgspec.msgpack.decode(encoded)
                self._step, is_same_step = step_of(row), last.get("step") == row["step"]
                new = {name: value for name, value in row.items() if not (is_same_step and name in last)}
                self._each(lambda logger, new=new, row=row: logger.write({"step": row["step"]} | new))
                last = row
                if self._rows.empty():
                    self._each(lambda logger: logger.flush())
        finally:
            self._each(lambda logger: logger.close())

    def _stored_history(self, recent: list[Row]) -> RowSpool | None:
        if not recent or step_of(recent[0]) <= 1:
            return RowSpool()
        delays = _BACKOFF.delays()
        while True:
            with contextlib.suppress(StorageError):
                return read_history(open_store(self._link.url), self._phase)
            if self._is_closing.wait(next(delays)):
                return None

    def _open(self, logger: Logger, history: RowSpool) -> None:
        rows: Any = history if getattr(logger.open, "__func__", None) in _STREAMING else list(history)
        # Steps count from 1 again in each phase, which a tracker would refuse within one of its runs.
        run_id = f"{self._link.run_id}-{self._phase + 1}" if self._phase else self._link.run_id
        logger.open(run_id, self._settings, rows)

    def _each(self, call: Callable[[Logger], None]) -> None:
        """Calls each logger. One that raises is disabled, so that it cannot interrupt training."""
        for logger in list(self._loggers):
            try:
                call(logger)
            except BaseException as error:  # sys.exit() too, which would end only this thread.
                self._loggers = [each for each in self._loggers if each is not logger]
                self._warn(f"the logger {type(logger).__name__} has failed and is switched off", error)

    def _warn(self, what: str, error: BaseException) -> None:
        details = {
            "message": clean_text(f"{what}: {error!r}"),
            "traceback": clean_text("".join(traceback.format_exception(error))),
        }
        self._link.send(RankEvent("warning", self._step, details))
