"""Sends shards between agents: a snapshot's copy to the next node, and a fetch after a restart."""

import contextlib
import select
import socket
import time
from collections.abc import Callable
from typing import Annotated

from msgspec import Meta, Struct

from ...ops import system
from ...ops.ipc import framing
from ...ops.ipc.memory_messages import Lease, Refused, Sealed
from ...ops.ipc.messages import Address, Held
from ..net.connections import TlsListener
from .buffers import Buffer, Buffers, Contents

# For each read or write, not for a whole shard.
_SILENCE_S = 10
_SENT_AT_ONCE = 4 * 1024**2

Dial = Callable[[Address, float], socket.socket]


class Shard(Struct, frozen=True, tag=True):
    held: Held
    index: bytes
    size: Annotated[int, Meta(ge=0, lt=2**50)]
    checksum: int


class Put(Struct, frozen=True, tag=True):
    """If it is answered by Proceed, the shard's bytes follow, and are answered by Sealed."""

    shard: Shard
    lease: Lease


class Proceed(Struct, frozen=True, tag=True):
    pass


class Get(Struct, frozen=True, tag=True):
    """Is answered by Refused, or by Shard and, unless `index_only`, its bytes."""

    held: Held
    index_only: bool


class Unavailable(Exception):
    pass


class CopySender:
    """One rank's connection to the node that holds its copies."""

    def __init__(self, dial: Dial) -> None:
        self._dial = dial
        self._connection: tuple[Address, socket.socket] | None = None

    def send(self, address: Address, buffer: Buffer, contents: Contents, lease: Lease) -> float:
        """Returns the other agent's processor time. Raises Unavailable."""
        try:
            if not self._connection or self._connection[0] != address:
                self.close()
                self._connection = address, _connect(self._dial, address)
            connection = self._connection[1]
            framing.send(connection, Put(_shard_of(buffer, contents), lease))
            if isinstance(reply := framing.receive(connection, Proceed | Refused)[0], Proceed):
                _send_bytes(connection, buffer)
                reply = framing.receive(connection, Sealed)[0]
        except (OSError, ValueError) as error:
            self.close()
            raise Unavailable(str(error)) from None
        # A node that has no room says so itself.
        return reply.seconds if isinstance(reply, Sealed) else 0.0

    def close(self) -> None:
        if self._connection:
            self._connection[1].close()
        self._connection = None


def fetch_index(dial: Dial, address: Address, held: Held) -> bytes:
    """Raises Unavailable."""
    try:
        with _connect(dial, address) as connection:
            return _ask(connection, Get(held, index_only=True)).index
    except (OSError, ValueError) as error:
        raise Unavailable(f"{address[0]} does not answer: {error}") from None


def fetch(dial: Dial, address: Address, held: Held, buffers: Buffers) -> tuple[Buffer, Contents]:
    """Raises Unavailable or MemoryError. The caller checks the shard."""
    buffer = None
    try:
        with _connect(dial, address) as connection:
            shard = _ask(connection, Get(held, index_only=False))
            buffer = buffers.add(shard.size, "fetch", (0, 0), "salvage")
            framing.receive_into(connection, buffer.data)
            return buffer, buffer.seal(held, shard.index, shard.checksum)
    except (OSError, ValueError) as error:
        if buffer:
            buffers.drop(buffer)
        raise Unavailable(f"{address[0]} does not answer: {error}") from None


class TransferServer:
    def __init__(self, listener: TlsListener, buffers: Buffers, lacks_room: Callable[[str], None]) -> None:
        self.run_id = ""
        self._listener, self._buffers, self._lacks_room = listener, buffers, lacks_room
        system.start_thread(self._accept)

    def _accept(self) -> None:
        poller = select.poll()
        poller.register(self._listener, select.POLLIN)
        while poller.poll():
            connection = self._listener.accept()[0]
            system.start_thread(lambda connection=connection: self._serve(connection))

    def _serve(self, connection: socket.socket) -> None:
        copies: list[Buffer] = []
        with connection, contextlib.suppress(OSError, ValueError):
            _tune(connection)
            while True:
                request = framing.receive(connection, Put | Get)[0]
                connection.settimeout(_SILENCE_S)
                if isinstance(request, Get):
                    return self._give(connection, request)
                if request.shard.held.label.run_id != self.run_id:
                    return
                self._take(connection, request, copies)
                connection.settimeout(None)  # A large state has minutes between two snapshots.

    def _give(self, connection: socket.socket, request: Get) -> None:
        if not (found := self._buffers.find(request.held)):
            return framing.send(connection, Refused("it is no longer there"))
        buffer, contents = found
        contents.is_hashed.wait()
        framing.send(connection, _shard_of(buffer, contents))
        if not request.index_only:
            _send_bytes(connection, buffer)

    def _take(self, connection: socket.socket, request: Put, copies: list[Buffer]) -> None:
        """`copies` are this sender's two buffers, with the one to overwrite first."""
        started, shard = time.thread_time(), request.shard
        self._buffers.drop_older(request.lease)
        for outgrown in [each for each in copies[-2:-1] if each.size != shard.size]:
            copies.remove(outgrown)
            self._buffers.drop(outgrown)
        if len(copies) < 2:
            try:
                copies.insert(0, self._buffers.add(shard.size, "copy", request.lease.start, "snapshot"))
            except MemoryError as error:
                self._lacks_room(f"another node's snapshot: {error}")
        if not copies or copies[0].size != shard.size:
            return framing.send(connection, Refused("there is no room"))
        copies.append(buffer := copies.pop(0))
        buffer.contents = None
        framing.send(connection, Proceed())
        framing.receive_into(connection, buffer.data)
        buffer.seal(shard.held, shard.index, shard.checksum)
        framing.send(connection, Sealed(time.thread_time() - started))


def _connect(dial: Dial, address: Address) -> socket.socket:
    return _tune(dial(address, _SILENCE_S))


def _tune(connection: socket.socket) -> socket.socket:
    connection.settimeout(_SILENCE_S)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return connection


def _ask(connection: socket.socket, request: Get) -> Shard:
    framing.send(connection, request)
    if isinstance(reply := framing.receive(connection, Shard | Refused)[0], Refused):
        raise Unavailable(reply.reason)
    return reply


def _shard_of(buffer: Buffer, contents: Contents) -> Shard:
    return Shard(contents.held, contents.index, buffer.size, contents.checksum)


def _send_bytes(connection: socket.socket, buffer: Buffer) -> None:
    for start in range(0, buffer.size, _SENT_AT_ONCE):  # The timeout of sendall() is for the whole call.
        connection.sendall(buffer.data[start : start + _SENT_AT_ONCE])
