"""Messages over a socket, without ever blocking, so that a frozen peer cannot hold up the agent."""

import contextlib
import select
import socket
import threading
from collections.abc import Iterable
from typing import Any

import msgspec

from ...ops import system
from ...ops.ipc.framing import MAX_MESSAGE_BYTES, Unframer, frame
from ..settings import MAX_COUNTED_GAP_S

CLOSE_TIMEOUT_S = 1.0


class MessageSocket:
    """Any thread may call `send`."""

    def __init__(self, connection: socket.socket, incoming: Any, max_bytes: int = MAX_MESSAGE_BYTES) -> None:
        connection.setblocking(False)
        if connection.family != socket.AF_UNIX:
            with contextlib.suppress(OSError):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self.is_open = True
        self.is_garbled = False
        self.silent_s = 0.0
        self._unframer = Unframer(incoming, max_bytes)
        self._unsent = bytearray()
        self._sending = threading.Lock()
        self.polled_at = self.sent_at = system.now()

    def fileno(self) -> int:
        return self.socket.fileno()

    @property
    def poll_mask(self) -> int:
        return select.POLLIN | (select.POLLOUT if self._unsent else 0)

    def send(self, message: msgspec.Struct) -> None:
        if self.is_open:
            self.send_framed(frame(message))

    def send_framed(self, data: bytes) -> None:
        if self.is_open:
            self.sent_at = system.now()
            self._flush(data)

    def receive(self, max_gap_s: float = MAX_COUNTED_GAP_S) -> list[Any]:
        """Returns the messages that have arrived, including those from before the connection closed."""
        messages: list[Any] = []
        now = system.now()
        self.silent_s += min(now - self.polled_at, max_gap_s)
        self.polled_at = now
        if self._unsent:
            self._flush()
        try:
            while self.is_open and (data := self.socket.recv(1 << 18)):
                self.silent_s = 0
                for message in self._unframer.feed(data):
                    messages.append(message)
        except BlockingIOError:
            return messages
        except (ValueError, RecursionError):
            self.is_garbled = True
        except OSError:
            pass
        self.is_open = False
        return messages

    def close(self) -> None:
        self.is_open = False
        with self._sending:
            self.socket.close()

    def _flush(self, more: bytes = b"") -> None:
        with self._sending, contextlib.suppress(OSError):
            self._unsent += more
            while self._unsent:
                del self._unsent[: self.socket.send(self._unsent)]

    def finish_sending(self) -> None:
        if not self._unsent:
            with contextlib.suppress(OSError):
                self.socket.shutdown(socket.SHUT_WR)


def close_gracefully(channels: Iterable[MessageSocket], timeout_s: float) -> None:
    """Waits for the other ends to close, because closing first can discard our last messages."""
    channels, deadline = list(channels), system.now() + timeout_s
    while (waiting := [channel for channel in channels if channel.is_open]) and system.now() < deadline:
        for channel in waiting:
            channel.finish_sending()
        system.poll({channel.socket: channel.poll_mask for channel in waiting}, 0.05)
        for channel in waiting:
            channel.receive()
    for channel in channels:
        channel.close()
