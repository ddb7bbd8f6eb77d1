"""One rank's process, as the agent sees it."""

import contextlib
import os
import signal
import socket
import time

import psutil

from ...ops import memfd
from ...ops.ipc.messages import FromRank, StepDone, ToRank
from ...ops.ipc.rank_progress import RankProgress
from ..net.message_socket import MessageSocket
from .bootstrap import STACK_SIGNAL
from .tracked_rank import TrackedRank

# Fast steps are read in batches: waking the agent for each would slow a tiny model by a fifth.
_READ_PAUSE_S = 0.025
_STACK_TIMEOUT_S = 1.0
_MAX_STACK_BYTES = 256 * 1024
_OUTERMOST_FRAMES = (b" in <module>\n", b" in _run_module_as_main\n", b"  ...\n")


class Rank(TrackedRank):
    pid: int

    def __init__(self, number: int, in_world: int, slot_fd: int, is_late: bool) -> None:
        super().__init__(number, in_world, slot_fd, is_late)
        # Until `read_after`, the rank's messages do not wake the agent.
        self.read_after = self._stepped_at = 0.0
        ours, self._their_channel = socket.socketpair()
        self.channel = MessageSocket(ours, FromRank)
        self._progress_fd = memfd.create("outlast-progress")
        self.progress = RankProgress(self._progress_fd)
        self._stack_fd = memfd.create("outlast-stack")
        self._their_parent_pipe, self._parent_pipe = os.pipe()

    def their_fds(self, memory_fd: int) -> list[int]:
        return [
            self._their_channel.fileno(),
            self._progress_fd,
            self.slot_fd,
            memory_fd,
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
        self.remember(message)
        self.read_after = self._stepped_at = 0
        self.channel.send(message)

    def receive(self) -> list[FromRank]:
        messages = self.channel.receive()
        if self.channel.is_garbled:
            self.signal(signal.SIGKILL)  # The rank wrote garbage to the agent's socket.
        if messages:
            now, has_stepped = time.monotonic(), isinstance(messages[-1], StepDone)
            is_quick = has_stepped and now - self._stepped_at < _READ_PAUSE_S * len(messages) / 2
            self.read_after, self._stepped_at = (now + _READ_PAUSE_S) * is_quick, now * has_stepped
        return messages

    def signal(self, number: int) -> None:
        """Signals the rank's whole process group."""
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
        """The stacks of the rank's threads, even if it is blocked. A stopped rank gets SIGCONT first."""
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
            # The dump is written in many pieces, and the main thread comes last.
            if earlier == size and dump.endswith(_OUTERMOST_FRAMES):
                break
        return dump.decode(errors="replace")
