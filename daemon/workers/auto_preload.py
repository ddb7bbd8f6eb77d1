"""Has a child of the fork server, the preloader, import what the first ranks import.

The server stays free to fork ranks meanwhile. A preloader that meets a module which is not safe to share
ends, and the next one leaves that module out. Once one gets through, it forks all later ranks.
"""

import contextlib
import mmap
import os
import signal
import socket
import struct
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec

from ...ops.imports import importing_for_good
from ...ops.ipc.agent_channel import CHANNEL_VARIABLE, LAZY_GLOO_VARIABLE
from ...ops.ipc.rank_progress import RankProgress
from ..preload.import_checks import ImportChecker
from ..preload.import_record import Entry, ImportRecord, ImportRecorder, has_stepped
from ..preload.import_replay import replay_imports
from ..settings import Command
from .bootstrap import import_root
from .fork_protocol import MAX_PACKET_BYTES, SHIELDED, Child, Preloaded, Preloading
from .orphans import die_with_parent

_POLL_S = 0.05
_MAX_ATTEMPTS = 8
_MAX_WAIT_S = 10
_MAX_REPORTED = 20
# The module that the preloader is importing, how many it has begun, and whether all have passed so far.
_STATUS = struct.Struct("255pq?")


class _Attempt(msgspec.Struct):
    is_clean: bool
    modules: int
    left_out: dict[str, str]


class _FollowedRank(NamedTuple):
    pid: int
    environment: dict[str, str]
    progress: RankProgress


class AutoPreloader:
    """Lives in the fork server."""

    def __init__(self, command: Command, is_on: bool, agent: socket.socket) -> None:
        self.pid: int | None = None
        self._command, self._agent = command, agent
        self._record = ImportRecord() if is_on else None
        self._followed: _FollowedRank | None = None
        self._is_recording, self._is_ready = is_on, False
        self._socket: socket.socket | None = None
        self._status = mmap.mmap(-1, _STATUS.size)
        self._left_out: dict[str, str] = {}
        self._attempts, self._started_at = 0, 0.0
        # The agent has been told to wait for this preloader, which happens once at most.
        self._is_awaited = False

    @property
    def sockets(self) -> list[socket.socket]:
        return [self._socket] if self._socket else []

    @property
    def poll_s(self) -> float | None:
        return _POLL_S if self._followed else None

    def fork_rank(self, packet: bytes, fds: list[int]) -> int | None:
        """The pid of a rank that the preloader has forked. None if the server has to fork it."""
        if not (self._is_ready and self._socket):
            return None
        try:
            socket.send_fds(self._socket, [packet], fds)
        except OSError:
            return None
        with contextlib.suppress(OSError, ValueError):
            return int(self._socket.recv(64))
        # A rank may have the descriptors by now. The agent makes new ones when it replaces the server.
        os._exit(1)

    def on_fork(self, pid: int, environment: dict[str, str], progress_fd: int) -> None:
        if self._is_recording and not self._followed:
            self._followed = _FollowedRank(pid, environment, RankProgress(progress_fd))

    def leave(self, progress_fd: int | None) -> list[Callable[[], None]]:
        """Call it in a new child of the server. Returns its preparations, if it is to run the script."""
        self._followed = None
        if self._socket:
            self._socket.close()
        if self._record and self._is_recording and progress_fd is not None:
            return [ImportRecorder(self._record, RankProgress(progress_fd)).install]
        if self._record:
            self._record.close()
        return []

    def on_exit(self, pid: int) -> None:
        """Call it before the agent hears of a rank's exit."""
        self._end_record()
        if not (self._followed and self._record):
            return
        if self._is_recording and pid == self._followed.pid:
            # It ended before its first step, so learn from the next rank.
            self._stop()
            self._record.close()
            self._record, self._followed, self._attempts = ImportRecord(), None, 0
        elif not self._is_awaited and self._is_nearly_done(self._record, self._followed.pid):
            # The rest should take less time than the preloader has had.
            self._send(Preloading(min(time.monotonic() - self._started_at, _MAX_WAIT_S)))
            self._is_awaited = True

    def advance(self, readable: Sequence[object], leave_server: Callable[[], None]) -> Child | None:
        """Returns None in the server, and a Child in each rank that the preloader forks."""
        self._end_record()
        if self._socket and self._socket in readable:
            self._receive(self._socket)
        if self._is_awaited and not (self._socket and _STATUS.unpack(self._status)[2]):
            self._send(Preloading(0))
            self._is_awaited = False
        if self._socket or not (self._followed and self._record):
            return None
        if self._attempts == _MAX_ATTEMPTS:
            return self._finish(0)
        self._attempts, self._started_at = self._attempts + 1, time.monotonic()
        self._show("", 0, True)
        try:
            self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            self.pid = os.fork()
        except OSError:
            self._stop()
            return self._finish(0)
        if self.pid:
            return theirs.close()
        try:
            leave_server()
            self._socket.close()
            repairs = self._preload(theirs, self._record, self._followed)
            self._followed = None
            return _serve(theirs, repairs)
        except BaseException:
            os._exit(1)

    def _end_record(self) -> None:
        if self._is_recording and self._record and self._followed and has_stepped(self._followed.progress):
            self._record.append(Entry(0, "end"))
            self._is_recording = False

    def _is_nearly_done(self, record: ImportRecord, pid: int) -> bool:
        _, begun, is_clean = _STATUS.unpack(self._status)
        if self._is_recording or not (self._socket and is_clean):
            return False
        names = {entry.name for entry in record.read()[0] if entry.kind == "import" and entry.pid == pid}
        return begun >= len(names) / 2

    def _receive(self, preloader: socket.socket) -> None:
        packet = b""
        with contextlib.suppress(OSError):
            packet = preloader.recv(MAX_PACKET_BYTES)
        if self._is_ready:
            return self._stop()
        if packet:
            attempt = msgspec.msgpack.decode(packet, type=_Attempt)
            self._left_out, self._is_ready = attempt.left_out, attempt.is_clean
            if attempt.is_clean:
                return self._finish(attempt.modules)
        elif name := _STATUS.unpack(self._status)[0]:
            self._left_out[name.decode(errors="replace")] = "ends the process, or hangs"
        else:
            self._attempts = _MAX_ATTEMPTS
        self._stop()

    def _stop(self) -> None:
        """The fork server kills the preloader, as it does any child that it does not know."""
        if self._socket:
            self._socket.close()
        self.pid, self._socket, self._is_ready = None, None, False
        signal.raise_signal(signal.SIGCHLD)

    def _finish(self, modules: int) -> None:
        if self._record:
            self._record.close()
        self._record = self._followed = None
        self._is_recording = self._is_awaited = False
        causes = [(name, reason) for name, reason in self._left_out.items() if reason]
        self._send(Preloaded(modules, dict(causes[:_MAX_REPORTED])))

    def _send(self, message: Preloaded | Preloading) -> None:
        self._agent.send(msgspec.msgpack.encode(message))

    def _show(self, name: str, begun: int, is_clean: bool) -> None:
        _STATUS.pack_into(self._status, 0, name.encode(errors="replace"), begun, is_clean)

    def _preload(
        self, server: socket.socket, record: ImportRecord, rank: _FollowedRank
    ) -> list[Callable[[], None]]:
        """Runs in the preloader, which it ends unless all has passed. Returns the repairs for each rank."""
        die_with_parent()
        # The ranks have shown what these imports print.
        with open(os.devnull, "w") as nowhere:
            for stream in (1, 2):
                os.dup2(nowhere.fileno(), stream)
        variables = {*rank.environment, CHANNEL_VARIABLE, LAZY_GLOO_VARIABLE}
        checker = ImportChecker(import_root(self._command), variables, self._left_out, self._show)
        with importing_for_good():
            replay_imports(record, rank.pid, rank.environment, self._command, checker)
        record.close()
        server.send(msgspec.msgpack.encode(_Attempt(checker.is_clean, len(checker.loaded), checker.left_out)))
        if not checker.is_clean:
            os._exit(0)
        return checker.repairs


def _serve(server: socket.socket, repairs: list[Callable[[], None]]) -> Child:
    """Forks twice for each rank, so that the fork server adopts it and treats it like any other."""
    # A rank unblocks these once it has its default handlers, so that an early signal is not lost.
    signal.pthread_sigmask(signal.SIG_BLOCK, SHIELDED)
    while True:
        packet, fds, _, _ = socket.recv_fds(server, MAX_PACKET_BYTES, 16)
        if not packet:
            os._exit(0)
        if (middle := os.fork()) == 0:
            if pid := os.fork():
                server.send(str(pid).encode())
                os._exit(0)
            server.close()
            return Child(packet, fds, repairs)
        for fd in fds:
            os.close(fd)
        if os.waitpid(middle, 0)[1]:
            os._exit(1)
