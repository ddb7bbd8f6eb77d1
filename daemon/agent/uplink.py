"""This node's line to the coordinator, which may be in this process. If it is lost, another is sought."""

import collections
import functools
import socket
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from ...ops.background import in_background
from ...ops.errors import ExitCode
from ...storage.run.heartbeat import Progress
from ...storage.run.run import Run
from ..control.election import RunEnded
from ..coordinator.coordinator import Office
from ..health.reporter import Reporter
from ..net.discovery import Seeker
from ..net.handshake import Door
from ..net.message_socket import HANG_UP_S, Line, hang_up
from ..net.opening import patiently
from ..net.protocol import End, FromNode, Note, Outlook, StandAside, ToNode
from ..settings import Settings


class Attached:
    pass


class Detached:
    pass


@dataclass
class Way:
    """How this node comes by a coordinator. In a job of one node, that is the run it has already opened."""

    door: Door
    start: Run | Seeker


class Uplink:
    def __init__(self, settings: Settings, way: Way, reporter: Reporter, wake: Callable[[], None]) -> None:
        self.office: Office | None = None
        self._settings, self._door, self._reporter, self._wake = settings, way.door, reporter, wake
        self._seeker = way.start if isinstance(way.start, Seeker) else None
        self._seeking: Future[Run | socket.socket] | None = None
        self._line: Line | None = None
        self._inbox: collections.deque[ToNode | Attached | Detached] = collections.deque()
        self._outbox: collections.deque[FromNode] = collections.deque()
        self._lost_at: float | None = None
        self._must_write_first = self._is_new = False
        if isinstance(way.start, Run):
            self._attach(way.start)

    @property
    def sources(self) -> list[socket.socket | Line]:
        return [*self._door.sources, *filter(None, [self._line]), *(self.office.lines if self.office else ())]

    @property
    def has_news(self) -> bool:
        return bool(self._inbox)

    @property
    def has_sent_all(self) -> bool:
        return not self._outbox

    @property
    def is_attached(self) -> bool:
        """Only once the node has been told, because it must introduce itself before it says anything else."""
        return self._line is not None and not self._is_new

    def send(self, message: FromNode) -> None:
        """Dropped while there is no coordinator, since the next one is told how things stand."""
        if self._line and self.is_attached:
            self._line.send(message)

    def send_later(self, message: FromNode) -> None:
        """For other threads."""
        self._outbox.append(message)
        self._wake()

    def next(self) -> ToNode | Attached | Detached | None:
        news = self._inbox.popleft() if self._inbox else None
        if isinstance(news, Attached):
            self._is_new = False
        return news

    def advance(self, now: float, may_seek: bool) -> None:
        self._send_queued()
        for knock, entry in self._door.answer(self.office and self.office.term, now):
            assert self.office
            self.office.let_in(knock, entry)
        if self.office:
            self.office.advance(now)
        if self._line:
            self._listen(self._line, now)
        elif self._seeking and self._seeking.done():
            seeking, self._seeking = self._seeking, None
            try:
                self._attach(seeking.result())
            except RunEnded as ended:
                record = ended.record
                step = record.checkpoints[-1].step if record.checkpoints else 0
                self._inbox += [
                    Outlook(progress=Progress(step)),
                    End(ExitCode(record.exit_code), record.reason),
                ]
        if self._seeker and may_seek and not (self._line or self._seeking or self._inbox):
            seeker, must_write_first = self._seeker, self._must_write_first
            find = functools.partial(seeker.find, must_write_first)
            timeout_s, warn = self._settings.timeouts.open_s, self._reporter.warn
            self._seeking = in_background(lambda: patiently(find, timeout_s, warn))
            self._seeking.add_done_callback(lambda _: self._wake())

    def close(self, end: End, timeout_s: float) -> None:
        self._send_queued()
        if self.office:
            self.office.close(end, timeout_s)
        self._door.close()
        hang_up(filter(None, [self._line]), min(timeout_s, HANG_UP_S))

    def _attach(self, found: Run | socket.socket) -> None:
        if isinstance(found, Run):
            ours, theirs = socket.socketpair()
            self.office = Office(self._settings, found, theirs, self._reporter, self._wake, self._lost_at)
            if self._seeker and self._seeker.listener:
                self._door.listen_on(self._seeker.listener)
            found = ours
        self._line, self._must_write_first, self._is_new = Line(found, ToNode), False, True
        self._inbox.append(Attached())

    def _listen(self, line: Line, now: float) -> None:
        messages = line.receive()
        self._inbox.extend(messages)
        self._must_write_first |= any(isinstance(message, StandAside) for message in messages)
        if self.office:
            if self.office.ending:
                self._inbox.append(self.office.ending)
            if not self.office.is_over:
                return
            self._door.ended_term, self._must_write_first = self.office.term, self.office.cannot_write
            self.office.vacate()
        elif line.is_open and line.silent_s < self._settings.timeouts.heartbeat_s:
            return
        line.close()
        self.office, self._line, self._lost_at = None, None, now
        self._inbox.append(Detached())

    def _send_queued(self) -> None:
        while self._outbox:
            self.send(self._outbox.popleft())
        notes = self._reporter.unstored
        while notes and self.office:
            self.office.store(notes.popleft())
        while notes and self.is_attached:
            self.send(Note(notes.popleft()))
