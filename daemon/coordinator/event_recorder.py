"""Sends the job's events to storage, to this node's log, and to the other nodes' logs."""

import collections
from collections.abc import Callable
from typing import Any

from ...ops.schema.events import Event, new_event
from ...storage.run.eventlog import EventLog
from ..health.reporter import Reporter
from ..net.protocol import LogEvent
from .membership import Membership


class EventRecorder:
    def __init__(self, log: EventLog, reporter: Reporter, wake: Callable[[], None]) -> None:
        self._log, self._reporter, self._wake = log, reporter, wake
        self._unsent: collections.deque[Event] = collections.deque()

    def emit(self, kind: str, step: int, **details: Any) -> None:
        """Any thread may call it."""
        event = new_event(kind, step, **details)
        self._log.add(event)
        self._reporter.log(event)
        self._unsent.append(event)
        self._wake()

    def broadcast(self, membership: Membership) -> None:
        while self._unsent:
            membership.broadcast(
                [each for each in membership.members if not each.is_own], LogEvent(self._unsent.popleft())
            )
