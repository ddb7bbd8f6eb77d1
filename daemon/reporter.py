"""Tells the world how the run is doing: logs, metrics, health, and events and heartbeats in storage."""

import contextlib
import math
import os
import socket
import threading
import time
from typing import Any

from msgspec.structs import replace

from ..ops.background import in_background
from ..ops.endpoints import serve
from ..ops.events import new_event
from ..ops.logs import Log
from ..ops.metrics import Metrics
from ..storage.eventlog import EventLog
from ..storage.heartbeat import HEARTBEAT_EVERY_S, Heartbeat, delete_earlier_heartbeats, write_heartbeat
from ..storage.ledger import Ledger, Rules
from ..storage.run import Run
from ..storage.scribe import Scribe
from ..storage.store import StorageError
from .coordinator import Coordinator

_CATCH_UP_EVERY_S = 0.25
_UNHEALTHY_AFTER_S = 60


class Reporter:
    def __init__(self, run: Run, rules: Rules, log: Log, listener: socket.socket) -> None:
        self._log, self._metrics = log, Metrics()
        self._events = EventLog(run.store, run.record.term)
        self.ledger = Ledger(run, rules, self._emit)
        self.scribe = Scribe(self.ledger, self._events, self._metrics.storage_failures.inc)
        step = self.ledger.saved_step or 0
        self._heartbeat = Heartbeat(
            term=run.record.term,
            host=socket.gethostname(),
            pid=os.getpid(),
            time=time.time(),
            step=step,
            total_steps=None,
            loss=None,
            world_size=0,
        )
        self._is_ready, self._shown_at = False, math.inf
        self._closing = threading.Event()

        self._metrics.count_earlier_faults(run.record.faults)
        self._metrics.step.set(step)
        for ref in run.record.checkpoints[-1:]:
            self._metrics.observe({"kind": "checkpoint", "step": ref.step, "time": ref.time})
        checks = {
            "/healthz": lambda: time.monotonic() - self._shown_at < _UNHEALTHY_AFTER_S,
            "/readyz": lambda: self._is_ready,
        }
        serve(listener, self._metrics.registry, checks)
        self._writer = in_background(self._write_to_storage)

    def show(self, step: int, coordinator: Coordinator, ranks: int, is_ready: bool) -> None:
        """Raises if another process has taken the run over."""
        if self._writer.done():
            self._writer.result()
        self._is_ready, self._shown_at = is_ready, time.monotonic()
        hello, plan, loss = self.ledger.hello, coordinator.plan, coordinator.loss
        world_size = plan.world_size if plan else ranks
        total = hello.total_steps if hello else None
        self._heartbeat = replace(
            self._heartbeat, step=step, total_steps=total, loss=loss, world_size=world_size
        )
        self._metrics.step.set(step)
        self._metrics.world_size.set(world_size)
        self._metrics.generation.set(coordinator.planner.generation)
        if loss is not None and total and plan:
            self._metrics.loss.set(loss)
            if plan.action in ("finish", "exit"):
                self._log.terminal.hide_progress()
            else:
                self._log.progress(step, total, loss)

    def close(self, step: int, timeout_s: float) -> None:
        self._is_ready = False
        self._closing.set()
        self._heartbeat = replace(self._heartbeat, step=step)
        beat = in_background(self._beat)
        started = time.monotonic()
        self.scribe.finish(timeout_s)
        with contextlib.suppress(TimeoutError):
            beat.result(max(0, started + timeout_s - time.monotonic()))

    def _emit(self, kind: str, step: int, **details: Any) -> None:
        event = new_event(kind, step, **details)
        self._events.add(event)
        self._metrics.observe(event)
        self._log.event(event)

    def _write_to_storage(self) -> None:
        with contextlib.suppress(StorageError):
            delete_earlier_heartbeats(self.ledger.run.store, self._heartbeat.term)
        next_beat = time.monotonic()
        while not self._closing.wait(_CATCH_UP_EVERY_S):
            self.scribe.catch_up()
            if time.monotonic() >= next_beat and not self._closing.is_set():
                next_beat = time.monotonic() + HEARTBEAT_EVERY_S
                self._beat()

    def _beat(self) -> None:
        with contextlib.suppress(StorageError):
            write_heartbeat(self.ledger.run.store, replace(self._heartbeat, time=time.time()))
