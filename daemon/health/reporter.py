"""Publishes this node's view of the run as logs, metrics and health checks."""

import collections
import math
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from prometheus_client import CollectorRegistry

from ...ops.schema.events import Event, new_event
from ...ops.telemetry.endpoints import serve
from ...ops.telemetry.figures import NodeFigures
from ...ops.telemetry.logs import Log
from ...ops.telemetry.metrics import Metrics
from ..net.protocol import JobStatus

_UNHEALTHY_AFTER_S = 60
_MAX_UNSTORED = 1000
_STRANGER_WARNING_EVERY_S = 600


class Reporter:
    """Any thread may log an event."""

    def __init__(
        self, node_name: str, log: Log, memory_limit_bytes: int | None, measure_memory: Callable[[], int]
    ) -> None:
        self._node = NodeFigures(name=node_name, memory_limit_bytes=memory_limit_bytes)
        self.metrics = Metrics(self._node, measure_memory)
        self.job_status = JobStatus()
        # This node's own events, until there is a coordinator to store them.
        self.unstored: collections.deque[Event] = collections.deque(maxlen=_MAX_UNSTORED)
        self.kinds_logged: set[str] = set()
        self._log, self._shown_at = log, math.inf
        self._counting, self._next_stranger_warning = threading.Lock(), -math.inf

    def serve(self, listener: socket.socket) -> None:
        """Answers /metrics, /healthz and /readyz from now on."""
        checks = {
            "/healthz": lambda: time.monotonic() - self._shown_at < _UNHEALTHY_AFTER_S,
            "/readyz": lambda: self._node.is_training,
        }
        registry = CollectorRegistry()
        registry.register(self.metrics)
        serve(listener, registry, checks)

    def note(self, kind: str, **details: Any) -> None:
        """Emits an event that concerns only this node."""
        event = new_event(kind, self.job_status.progress.step, node=self._node.name, **details)
        self.unstored.append(event)
        self.log(event)

    def warn(self, message: str) -> None:
        self.note("warning", message=message)

    def count_stranger(self, host: str, why: str) -> None:
        with self._counting:
            self._node.refused_connections += 1
            if time.monotonic() < self._next_stranger_warning:
                return
            self._next_stranger_warning = time.monotonic() + _STRANGER_WARNING_EVERY_S
        self.warn(f"refused a connection from {host}, because {why}. Those that follow soon are only counted")

    def log(self, event: Event) -> None:
        node = self._node
        self.kinds_logged.add(event["kind"])
        if event.get("node") == node.name:
            node.is_shut_out |= event["kind"] == "node_shut_out"
            if event["kind"] == "fault":
                node.faults[event["cause"]] = node.faults.get(event["cause"], 0) + 1
        self._log.event(event)

    def show(self, is_ready: bool) -> None:
        progress = self.job_status.progress
        self._node.is_training, self._shown_at = is_ready, time.monotonic()
        if is_ready and progress.loss is not None and progress.total_steps:
            self._log.progress(progress.step, progress.total_steps, progress.loss)
        else:
            self._log.terminal.hide_progress()
