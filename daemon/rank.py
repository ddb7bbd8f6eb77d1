"""One rank's process, as the agent sees it."""

import contextlib
import os
import signal
import socket
import time

import psutil

from ..ops.beacon import Beacon
from ..ops.framing import Unframer, frame
from ..ops.messages import FromRank, ToRank
from .bootstrap import STACK_SIGNAL

_STACK_TIMEOUT_S = 1.0
_MAX_STACK_BYTES = 256 * 1024


class Rank:
    pid: int

    def __init__(self, number: int, slot_fd: int) -> None:
        self.number, self.slot_fd = number, slot_fd
        self.exit_code: int | None = None
        # Its failure has been dealt with, or it was told to go, so its exit is no news.
        self.is_written_off = False
        self.is_listening = True
        self._channel, self._their_channel = socket.socketpair()
        self._channel.setblocking(False)
        self._unframer = Unframer(FromRank)
        self._unsent = bytearray()
        self._beacon_fd = os.memfd_create("outlast-beacon")
        self.beacon = Beacon(self._beacon_fd)
        self._stack_fd = os.memfd_create("outlast-stack")
        self._their_lifeline, self._lifeline = os.pipe()

    def fileno(self) -> int:
        return self._channel.fileno()

    @property
    def is_active(self) -> bool:
        return self.exit_code is None and not self.is_written_off

    def their_fds(self) -> list[int]:
        return [
            self._their_channel.fileno(),
            self._beacon_fd,
            self.slot_fd,
            self._stack_fd,
            self._their_lifeline,
        ]

    def close_their_fds(self) -> None:
        self._their_channel.close()
        os.close(self._beacon_fd)
        os.close(self._their_lifeline)

    def close(self) -> None:
        self.is_listening = False
        self._channel.close()
        os.close(self._stack_fd)
        os.close(self._lifeline)

    def send(self, message: ToRank) -> None:
        self._unsent += frame(message)
        self.flush()

    def flush(self) -> None:
        """Never blocks, so a frozen rank cannot hold up the agent."""
        with contextlib.suppress(OSError):
            while self._unsent:
                del self._unsent[: self._channel.send(self._unsent)]

    def receive(self) -> list[FromRank]:
        messages: list[FromRank] = []
        try:
            while data := self._channel.recv(1 << 18):
                messages += self._unframer.feed(data)
        except BlockingIOError:
            return messages
        except ValueError:
            self.signal(signal.SIGKILL)  # Something in it wrote to our descriptor, so it cannot be trusted.
        except OSError:
            pass
        self.is_listening = False
        return messages

    def signal(self, number: int) -> None:
        """To its whole process group."""
        if self.exit_code is None:
            with contextlib.suppress(ProcessLookupError):
                try:
                    os.killpg(self.pid, number)
                except ProcessLookupError:
                    os.kill(self.pid, number)  # It has not made its group yet.

    def is_stopped(self) -> bool:
        try:
            return psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        except psutil.Error:
            return False

    def stack(self) -> str:
        """Works on a blocked main thread too. A stopped rank is woken for it."""
        start = size = os.fstat(self._stack_fd).st_size
        if not start or self.exit_code is not None:
            return ""
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, STACK_SIGNAL)
            os.kill(self.pid, signal.SIGCONT)
        deadline = time.monotonic() + _STACK_TIMEOUT_S
        while time.monotonic() < deadline:
            time.sleep(0.02)
            earlier, size = size, os.fstat(self._stack_fd).st_size
            if start < earlier == size:
                break
        return os.pread(self._stack_fd, _MAX_STACK_BYTES, start).decode(errors="replace")
