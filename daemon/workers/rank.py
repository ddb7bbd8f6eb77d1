"""One rank's process, as the agent sees it."""

import contextlib
import os
import signal
import socket
import time

import psutil

from ...ops.ipc.messages import FromRank, Hello, Plan, Ready, StepDone, ToRank
from ...ops.ipc.rank_progress import RankProgress
from ..net.message_socket import MessageSocket
from ..net.protocol import End, Failed
from .bootstrap import STACK_SIGNAL

# Waking the agent for each of a tiny model's steps would cost a fifth of them.
_READ_PAUSE_S = 0.025
_STACK_TIMEOUT_S = 1.0
_MAX_STACK_BYTES = 256 * 1024
_OUTERMOST_FRAMES = (b" in <module>\n", b" in _run_module_as_main\n", b"  ...\n")


class Rank:
    pid: int

    def __init__(self, number: int, in_world: int, slot_fd: int, is_late: bool) -> None:
        # Its number on this node never changes. Its rank in the world can, with each generation.
        self.number, self.in_world, self.slot_fd = number, in_world, slot_fd
        # It was started without its peers.
        self.is_late = is_late
        self.exit_code: int | None = None
        # Its failure has been dealt with, or it was told to go, so its exit is no news.
        self.is_exit_expected = False
        # What a new coordinator must be told: the loop that it is in, what it waits with, or how it failed.
        self.hello: Hello | None = None
        self.ready: Ready | None = None
        self.failure: Failed | End | None = None
        self.has_trained = self.has_left_loop = False
        # Until then, what it says can wait to be read.
        self.read_after = self._stepped_at = 0.0
        ours, self._their_channel = socket.socketpair()
        self.channel = MessageSocket(ours, FromRank)
        self._progress_fd = os.memfd_create("outlast-progress")
        self.progress = RankProgress(self._progress_fd)
        self._stack_fd = os.memfd_create("outlast-stack")
        self._their_parent_pipe, self._parent_pipe = os.pipe()

    @property
    def is_active(self) -> bool:
        return self.exit_code is None and not self.is_exit_expected

    def their_fds(self) -> list[int]:
        return [
            self._their_channel.fileno(),
            self._progress_fd,
            self.slot_fd,
            self._stack_fd,
            self._their_parent_pipe,
        ]

    def close_their_fds(self) -> None:
        self._their_channel.close()
        os.close(self._progress_fd)
        os.close(self._their_parent_pipe)

    def close(self) -> None:
        self.channel.close()
        os.close(self._stack_fd)
        os.close(self._parent_pipe)

    def send(self, message: ToRank) -> None:
        if isinstance(message, Plan):
            self.ready = None
            if message.action in ("finish", "exit"):
                self.hello, self.has_left_loop = None, True
            else:
                self.in_world, self.has_trained = message.rank, True
        self.read_after = self._stepped_at = 0
        self.channel.send(message)

    def receive(self) -> list[FromRank]:
        messages = self.channel.receive()
        if self.channel.is_garbled:
            self.signal(signal.SIGKILL)  # Something in it wrote to our descriptor, so it cannot be trusted.
        if messages:
            now, has_stepped = time.monotonic(), isinstance(messages[-1], StepDone)
            is_quick = has_stepped and now - self._stepped_at < _READ_PAUSE_S * len(messages) / 2
            self.read_after, self._stepped_at = (now + _READ_PAUSE_S) * is_quick, now * has_stepped
        return messages

    def remember(self, message: FromRank) -> None:
        if isinstance(message, Hello):
            self.hello = message
        elif isinstance(message, Ready):
            self.ready = message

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
        dump, deadline = b"", time.monotonic() + _STACK_TIMEOUT_S
        while time.monotonic() < deadline:
            time.sleep(0.02)
            earlier, size = size, os.fstat(self._stack_fd).st_size
            dump = os.pread(self._stack_fd, _MAX_STACK_BYTES, start)
            # It is written in many pieces, and the main thread comes last.
            if earlier == size and dump.endswith(_OUTERMOST_FRAMES):
                break
        return dump.decode(errors="replace")
