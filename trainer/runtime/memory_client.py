"""A rank's requests for the memory that its agent keeps through a restart."""

import contextlib
import select
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ...ops.ipc import framing
from ...ops.ipc import memory_messages as m
from ...ops.ipc.messages import Address, Held, InMemory, Plan, Position
from ...storage.checkpoint.manifest import Damaged

_POLL_MS = 50


class MemoryClient:
    def __init__(self, connection: socket.socket, on_wait: Callable[[], None]) -> None:
        # The newest state that is known to be whole in memory. The agent must not free it.
        self.keep: Position | None = None
        # While the main thread is in a call, it must not be held for a salvage.
        self.is_in_call = False
        self._connection, self._on_wait = connection, on_wait
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)
        self._lock = threading.Lock()
        self._start: tuple[int, int] | None = None
        self._unanswered_seals = 0
        self._seconds = 0.0

    def follow(self, plan: Plan) -> None:
        self._start = self._start or (plan.term, plan.generation)
        if plan.memory or plan.checkpoint:
            self.keep = plan.memory and plan.memory.label.position

    def reserve(self, held: Held, size: int) -> tuple[int, int] | None:
        """A buffer's number and file descriptor. None if there is no room, or no need."""
        reply, fd = self._ask(m.Reserve(held, size, self._lease()))
        return (reply.number, fd) if isinstance(reply, m.Buffer) and fd is not None else None

    def seal(self, buffer: int, held: Held, index: bytes, copy_to: Address | None = None) -> None:
        with self._calling():
            framing.send(self._connection, m.Seal(buffer, held, index, self._lease(), copy_to))
            self._unanswered_seals += 1

    def is_sealing(self) -> bool:
        with self._calling():
            while self._unanswered_seals and self._poller.poll(0):
                self._receive()
            return bool(self._unanswered_seals)

    def await_seals(self) -> None:
        """Returns once the agent has read all requests. It does not wait for copies to other nodes."""
        self._ask(m.Sync())

    def take_seconds(self) -> float:
        """The processor time that agents have spent on this rank's buffers since the last call."""
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    def release(self) -> None:
        """Frees what earlier ranks have left, but for `keep`."""
        with self._calling():
            framing.send(self._connection, m.Release(self._lease()))

    def read_index(self, state: InMemory, shard: int) -> bytes:
        return self._read(state, shard, index_only=True)[0].data

    def open_buffer(self, state: InMemory, shard: int) -> int:
        return self._read(state, shard, index_only=False)[1]

    def _read(self, state: InMemory, shard: int, index_only: bool) -> tuple[Any, Any]:
        holders = tuple(state.addresses[number] for number in state.holders[shard])
        reply, fd = self._ask(
            m.Read(Held(state.label, shard), tuple(each for each in holders if each[1]), index_only)
        )
        if isinstance(reply, m.Refused):
            raise Damaged(f"shard {shard} cannot be read: {reply.reason}")
        return reply, fd

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        self.is_in_call |= (is_main := threading.current_thread() is threading.main_thread())
        try:
            with self._lock:
                yield
        finally:
            self.is_in_call &= not is_main

    def _lease(self) -> m.Lease:
        assert self._start
        return m.Lease(self._start, self.keep)

    def _ask(self, request: m.Request) -> tuple[m.Reply, int | None]:
        with self._calling():
            framing.send(self._connection, request)
            while True:
                while not self._poller.poll(_POLL_MS):
                    self._on_wait()
                if not isinstance((answer := self._receive())[0], m.Sealed):
                    return answer

    def _receive(self) -> tuple[m.Reply, int | None]:
        reply, fd = framing.receive(self._connection, m.Reply)
        if isinstance(reply, m.Sealed):
            self._unanswered_seals, self._seconds = self._unanswered_seals - 1, self._seconds + reply.seconds
        return reply, fd
