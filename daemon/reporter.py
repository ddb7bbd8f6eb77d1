"""Tells the world how the run is doing: logs, metrics, health, and events and heartbeats in storage."""

import math
import socket
import time
from typing import Any

from ..ops.endpoints import serve
from ..ops.events import new_event
from ..ops.logs import Log
from ..ops.metrics import Metrics
from ..storage.eventlog import EventLog
from ..storage.heartbeat import Progress
from ..storage.ledger import Ledger, Rules
from ..storage.run import Run
from ..storage.scribe import Scribe
from ..storage.upkeep import Upkeep

_UNHEALTHY_AFTER_S = 60


class Reporter:
    def __init__(self, run: Run, rules: Rules, log: Log, listener: socket.socket) -> None:
        self._log, self._metrics = log, Metrics()
        self._events = EventLog(run.store, run.record.term)
        self.ledger = Ledger(run, rules, self._emit)
        self.scribe = Scribe(self.ledger, self._events, self._metrics.storage_failures.inc)
        self._upkeep = Upkeep(run, self.scribe, run.earlier_progress)
        self._is_ready, self._shown_at = False, math.inf

        self._metrics.count_earlier_faults(run.record.faults)
        self._metrics.step.set(self.ledger.saved_step or 0)
        for ref in run.record.checkpoints[-1:]:
            self._metrics.observe({"kind": "checkpoint", "step": ref.step, "time": ref.time})
        checks = {
            "/healthz": lambda: time.monotonic() - self._shown_at < _UNHEALTHY_AFTER_S,
            "/readyz": lambda: self._is_ready,
        }
        serve(listener, self._metrics.registry, checks)

    def show(self, progress: Progress, generation: int, is_ready: bool) -> None:
        """Raises if another process has taken the run over."""
        self._upkeep.check()
        self._upkeep.progress = progress
        self._is_ready, self._shown_at = is_ready, time.monotonic()
        self._metrics.step.set(progress.step)
        self._metrics.world_size.set(progress.world_size or 0)
        self._metrics.generation.set(generation)
        if progress.loss is not None:
            self._metrics.loss.set(progress.loss)
        if is_ready and progress.loss is not None and progress.total_steps:
            self._log.progress(progress.step, progress.total_steps, progress.loss)
        else:
            self._log.terminal.hide_progress()

    def close(self, progress: Progress, timeout_s: float) -> None:
        self._is_ready = False
        self._upkeep.progress = progress
        self._upkeep.close(timeout_s)

    def _emit(self, kind: str, step: int, **details: Any) -> None:
        event = new_event(kind, step, **details)
        self._events.add(event)
        self._metrics.observe(event)
        self._log.event(event)
