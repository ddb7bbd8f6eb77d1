"""Messages on a byte stream: a length, then MessagePack."""

import socket
import struct
from collections.abc import Iterator
from typing import Any

import msgspec

from ..errors import UsageError
from ..quantities import format_size

MAX_MESSAGE_BYTES = 256 * 1024**2
_LENGTH = struct.Struct("<I")


def frame(message: msgspec.Struct) -> bytes:
    body = msgspec.msgpack.encode(message)
    if len(body) > MAX_MESSAGE_BYTES:
        raise UsageError(
            f"a {type(message).__name__} message would take {format_size(len(body))}, past the limit of "
            f"{format_size(MAX_MESSAGE_BYTES)}.\nKeep large state in a few tensors or NumPy arrays."
        )
    return _LENGTH.pack(len(body)) + body


class Unframer:
    """Splits a byte stream into messages. Raises ValueError if they are not of the given type."""

    def __init__(self, message_type: Any, max_bytes: int = MAX_MESSAGE_BYTES) -> None:
        self._max_bytes = max_bytes
        self._decoder = msgspec.msgpack.Decoder(message_type)
        self._pending = bytearray()

    def feed(self, data: bytes) -> Iterator[Any]:
        self._pending += data
        while len(self._pending) >= _LENGTH.size:
            (length,) = _LENGTH.unpack_from(self._pending)
            if length > self._max_bytes:
                raise ValueError(f"a message of {length} bytes is past the limit of {self._max_bytes}")
            end = _LENGTH.size + length
            if len(self._pending) < end:
                break
            message = self._decoder.decode(self._pending[_LENGTH.size : end])
            del self._pending[:end]
            yield message


def send(connection: socket.socket, message: msgspec.Struct, fd: int | None = None) -> None:
    """This and the next two block. A file descriptor can go with a message on a Unix socket."""
    data = frame(message)
    connection.sendall(data if fd is None else data[socket.send_fds(connection, [data], [fd]) :])


def receive(
    connection: socket.socket, message_type: Any, max_bytes: int = MAX_MESSAGE_BYTES
) -> tuple[Any, int | None]:
    """Reads no further than the message's end. Raises ConnectionError or ValueError."""
    start, fds = b"", []
    if connection.family == socket.AF_UNIX:
        start, fds, _, _ = socket.recv_fds(connection, _LENGTH.size, 1)
    header = bytearray(start.ljust(_LENGTH.size))
    receive_into(connection, memoryview(header)[len(start) :])
    (length,) = _LENGTH.unpack(header)
    if length > max_bytes:
        raise ValueError(f"a message of {length} bytes is past the limit of {max_bytes}")
    receive_into(connection, memoryview(body := bytearray(length)))
    return msgspec.msgpack.decode(body, type=message_type), next(iter(fds), None)


def receive_into(connection: socket.socket, room: memoryview) -> None:
    while room:
        if not (count := connection.recv_into(room)):
            raise ConnectionResetError("the other end has closed the connection")
        room = room[count:]
