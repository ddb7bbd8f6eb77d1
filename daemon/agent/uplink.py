"""This node's connection to the coordinator, which may be in this process. It reconnects on a loss."""

import collections
import functools
import socket
from collections.abc import Callable
from concurrent.futures import Future

from ...ops import system
from ...ops.background import in_background
from ...ops.errors import ExitCode
from ...storage.run.heartbeat import Progress
from ...storage.run.record import Peer
from ...storage.run.run import Run
from ..control.election import RunEnded
from ..coordinator.coordinator import Coordinator
from ..health.reporter import Reporter
from ..net.connections import TlsListener
from ..net.discovery import LeaderDiscovery
from ..net.handshake import HandshakeServer
from ..net.message_socket import CLOSE_TIMEOUT_S, MessageSocket, close_gracefully
from ..net.opening import retry_opening
from ..net.protocol import End, FromNode, JobStatus, LogEvent, Peers, SitOut, Successors, ToNode
from ..settings import Settings
from .keepalive import start_keepalive


class Attached:
    pass


class Detached:
    pass


class Uplink:
    def __init__(
        self,
        settings: Settings,
        handshakes: HandshakeServer,
        start: Run | LeaderDiscovery,
        reporter: Reporter,
        wake: Callable[[], None],
    ) -> None:
        """`start` finds the coordinator. In a single-node job it is the run, already open."""
        self.coordinator: Coordinator | None = None
        self._settings, self._handshakes, self._reporter, self._wake = settings, handshakes, reporter, wake
        self._discovery = start if isinstance(start, LeaderDiscovery) else None
        self._search: Future[Run | socket.socket] | None = None
        self._channel: MessageSocket | None = None
        self._inbox: collections.deque[ToNode | Attached | Detached] = collections.deque()
        self._outbox: collections.deque[FromNode] = collections.deque()
        self._lost_at: float | None = None
        self._successors: Successors | None = None
        self._peers: tuple[Peer, ...] = ()
        self._must_write_first = self._is_new = False
        if isinstance(start, Run):
            self._attach(start)

    @property
    def sources(self) -> list[TlsListener | MessageSocket]:
        return [
            *self._handshakes.sources,
            *filter(None, [self._channel]),
            *(self.coordinator.channels if self.coordinator else ()),
        ]

    @property
    def has_messages(self) -> bool:
        return bool(self._inbox)

    @property
    def has_sent_all(self) -> bool:
        return not self._outbox

    @property
    def is_attached(self) -> bool:
        """False until the supervisor has taken `Attached`, because Join must be the first message sent."""
        return self._channel is not None and not self._is_new

    def send(self, message: FromNode) -> None:
        """Drops the message if there is no coordinator. The next one gets a full JoinReport instead."""
        if self._channel and self.is_attached:
            self._channel.send(message)

    def send_later(self, message: FromNode) -> None:
        """Like `send`, but safe to call from other threads."""
        self._outbox.append(message)
        self._wake()

    def next(self) -> ToNode | Attached | Detached | None:
        message = self._inbox.popleft() if self._inbox else None
        if isinstance(message, Attached):
            self._is_new = False
        return message

    def advance(self, now: float, may_search: bool) -> None:
        self._send_queued()
        term = self.coordinator and self.coordinator.term
        is_searching = bool(self._search) or (may_search and not self._channel)
        is_standing = is_searching and self._discovery is not None and self._discovery.may_win
        for request, outcome in self._handshakes.poll(term, is_standing, now):
            assert self.coordinator
            self.coordinator.admit(request, outcome)
        if self.coordinator:
            self.coordinator.advance(now)
        if self._channel:
            self._receive(self._channel, now)
        elif self._search and self._search.done():
            search, self._search = self._search, None
            try:
                self._attach(search.result())
            except RunEnded as ended:
                record = ended.record
                step = record.checkpoints[-1].step if record.checkpoints else 0
                self._inbox += [
                    JobStatus(progress=Progress(step)),
                    End(ExitCode(record.exit_code), record.reason),
                ]
        if self._discovery and may_search and not (self._channel or self._search or self._inbox):
            successors, self._successors = self._successors, None
            find = functools.partial(self._discovery.find, self._must_write_first, successors)
            timeout_s, warn = self._settings.timeouts.open_s, self._reporter.warn
            self._search = in_background(lambda: retry_opening(find, timeout_s, warn))
            self._search.add_done_callback(lambda _: self._wake())

    def close(self, end: End, timeout_s: float) -> None:
        self._send_queued()
        if self.coordinator:
            self.coordinator.close(end, timeout_s)
        self._handshakes.close()
        close_gracefully(filter(None, [self._channel]), min(timeout_s, CLOSE_TIMEOUT_S))

    def _attach(self, found: Run | socket.socket) -> None:
        if isinstance(found, Run):
            self._handshakes.ended_term = found.record.term - 1
            ours, theirs = system.socket_pair()
            self.coordinator = Coordinator(
                self._settings, found, theirs, self._reporter, self._wake, self._lost_at
            )
            if self._discovery and self._discovery.listener:
                self._handshakes.listen_on(self._discovery.listener)
            found = ours
        self._channel, self._must_write_first, self._is_new = MessageSocket(found, ToNode), False, True
        self._inbox.append(Attached())
        if not self.coordinator:
            start_keepalive(self._channel, self._settings.timeouts)

    def _receive(self, channel: MessageSocket, now: float) -> None:
        messages = channel.receive()
        self._inbox.extend(messages)
        for message in messages:
            if isinstance(message, SitOut):
                self._must_write_first = True
            elif isinstance(message, Successors):
                self._successors, self._handshakes.ended_term = message, message.term
            elif isinstance(message, Peers):
                self._peers = message.peers
            if self._discovery and isinstance(message, Successors | Peers):
                self._discovery.prepare(self._peers, self._successors)
        if self.coordinator:
            if self.coordinator.ending:
                self._inbox.append(self.coordinator.ending)
            if not self.coordinator.is_over:
                return
            self._handshakes.ended_term = self.coordinator.term
            self._must_write_first = self.coordinator.cannot_write
            self.coordinator.end_term()
        elif channel.is_open and channel.silent_s < self._settings.timeouts.response_s:
            return
        channel.close()
        self.coordinator, self._channel, self._lost_at = None, None, now
        self._inbox.append(Detached())

    def _send_queued(self) -> None:
        while self._outbox:
            self.send(self._outbox.popleft())
        notes = self._reporter.unstored
        while notes and self.coordinator:
            self.coordinator.store(notes.popleft())
        while notes and self.is_attached:
            self.send(LogEvent(notes.popleft()))
