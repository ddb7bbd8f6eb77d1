"""Answers the ranks' requests for memory, each rank on a thread of its own."""

import contextlib
import random
import socket
import threading
import time
import weakref
from collections.abc import Callable

from ...ops import system
from ...ops.background import run_detached
from ...ops.ipc import framing
from ...ops.ipc import memory_messages as m
from ...ops.ipc.messages import Address, Held
from ..net.network import Network
from .buffers import Buffer, Buffers, Contents, Room
from .transfers import CopySender, TransferServer, Unavailable, fetch, fetch_index

_ADVICE = "Give the node more memory; `outlast doctor` says how much."


class MemoryService:
    def __init__(self, room: Room, limit_bytes: int | None, warn: Callable[[str], None]) -> None:
        """A `limit_bytes` of 0 turns all off, without a warning."""
        self.buffers, self.warn = Buffers(room, limit_bytes), warn
        self.port = 0
        self._network: Network | None = None
        self._server: TransferServer | None = None
        self._has_warned = limit_bytes == 0
        self._locks: weakref.WeakValueDictionary[Held, _Lock] = weakref.WeakValueDictionary()
        self._guard = threading.Lock()

    @property
    def held(self) -> tuple[Held, ...]:
        return self.buffers.held

    def serve_nodes(self, network: Network, listener: socket.socket) -> None:
        guarded = network.guard(listener)
        self.port, self._network = guarded.port, network
        self._server = TransferServer(guarded, self.buffers, self.lacks_room)

    def dial(self, address: Address, timeout_s: float) -> socket.socket:
        assert self._network
        return self._network.connect(address, timeout_s)

    def admit_run(self, run_id: str) -> None:
        if self._server:
            self._server.run_id = run_id

    def connect(self) -> socket.socket:
        """Returns the end for a new rank."""
        ours, theirs = system.socket_pair()
        run_detached(_RankSession(self, ours).serve, self.warn)
        return theirs

    def lacks_room(self, what: str) -> None:
        with self._guard:
            is_first, self._has_warned = not self._has_warned, True
        if is_first:
            self.warn(
                f"a fault may go back to the last checkpoint, because there is no room for {what}. {_ADVICE}"
            )

    def lock_of(self, held: Held) -> "_Lock":
        """So that a node's ranks make or fetch a shard only once."""
        with self._guard:
            return self._locks.setdefault(held, _Lock())


class _Lock:
    def __init__(self) -> None:
        self.lock = threading.Lock()


class _RankSession:
    def __init__(self, service: MemoryService, connection: socket.socket) -> None:
        self._service, self._buffers, self._connection = service, service.buffers, connection
        self._reserved: dict[int, Buffer] = {}
        self._sender = CopySender(service.dial)
        self._sending = threading.Lock()
        # It holds the lock of a salvage, from its Reserve to its Seal.
        self._salvage = contextlib.ExitStack()

    def serve(self) -> None:
        with self._connection, self._salvage, contextlib.suppress(OSError, ValueError):
            self._connection.setblocking(True)
            while True:
                match request := framing.receive(self._connection, m.Request)[0]:
                    case m.Reserve():
                        self._reserve(request)
                    case m.Seal():
                        self._seal(request)
                    case m.Release():
                        self._buffers.drop_older(request.lease)
                    case m.Sync():
                        self._reply(request)
                    case m.Read():
                        self._read(request)
        for buffer in self._reserved.values():
            if not buffer.contents:
                self._buffers.drop(buffer)
        self._sender.close()

    def _reply(self, reply: m.Reply, fd: int | None = None) -> None:
        with self._sending:
            framing.send(self._connection, reply, fd)

    def _reserve(self, request: m.Reserve) -> None:
        source = request.held.label.source
        if source == "salvage":
            self._salvage.enter_context((shared := self._service.lock_of(request.held)).lock)
            self._salvage.callback(lambda: shared)  # The table of locks holds it weakly.
            if self._buffers.find(request.held):
                self._salvage.close()
                return self._reply(m.Refused(""))
        self._buffers.drop_older(request.lease)
        for outgrown in [each for each in self._reserved.values() if each.size != request.size]:
            if not (outgrown.contents and outgrown.contents.held.label.position == request.lease.keep):
                self._buffers.drop(self._reserved.pop(outgrown.number))
        try:
            buffer = self._buffers.add(request.size, "rank", request.lease.start, source)
        except MemoryError as error:
            self._salvage.close()
            self._service.lacks_room(f"this node's {source}: {error}")
            return self._reply(m.Refused(str(error)))
        self._reserved[buffer.number] = buffer
        self._reply(m.Buffer(buffer.number), buffer.fd)

    def _seal(self, request: m.Seal) -> None:
        buffer = self._reserved[request.buffer]
        contents = buffer.seal(request.held, request.index)
        self._salvage.close()
        self._buffers.drop_older(request.lease)
        # On another thread, so that a frozen node cannot keep this rank from salvaging.
        run_detached(lambda: self._hash_and_copy(buffer, contents, request), self._service.warn)

    def _hash_and_copy(self, buffer: Buffer, contents: Contents, request: m.Seal) -> None:
        started, other_s = time.thread_time(), 0.0
        buffer.hash(contents)
        if request.copy_to:
            with contextlib.suppress(Unavailable):  # The coordinator notices a lost node, and says so.
                other_s = self._sender.send(request.copy_to, buffer, contents, request.lease)
        with contextlib.suppress(OSError):
            self._reply(m.Sealed(time.thread_time() - started + other_s))

    def _read(self, request: m.Read) -> None:
        try:
            if request.index_only:
                return self._reply(m.Index(self._index_of(request)))
            with (_held := self._service.lock_of(request.held)).lock:
                buffer = self._intact_copy_of(request)
        except (Unavailable, MemoryError) as error:
            return self._reply(m.Refused(str(error)))
        self._reply(m.Buffer(buffer.number), buffer.fd)

    def _index_of(self, request: m.Read) -> bytes:
        if found := self._buffers.find(request.held):
            return found[1].index
        problem = Unavailable("no node holds it")
        for address in random.sample(request.holders, len(request.holders)):
            try:
                return fetch_index(self._service.dial, address, request.held)
            except Unavailable as error:
                problem = error
        raise problem

    def _intact_copy_of(self, request: m.Read) -> Buffer:
        holders, problems = random.sample(request.holders, len(request.holders)), []
        while (found := self._buffers.find(request.held)) or holders:
            try:
                buffer, contents = found or fetch(
                    self._service.dial, holders.pop(), request.held, self._buffers
                )
            except Unavailable as error:
                problems.append(str(error))
                continue
            if buffer.is_intact(contents):
                return buffer
            self._buffers.drop(buffer)
            problems.insert(0, "it does not match its checksum")
        raise Unavailable(next(iter(problems), "no node holds it"))
