"""The agent's side of the fork server. If the server dies, the ranks live on and a new one is started."""

import contextlib
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import msgspec
import psutil

from ...ops.errors import OutlastError, UsageError
from ...ops.ipc.nccl_environment import ERROR_HANDLING, NCCL_DEFAULTS
from ..settings import DEFAULT_START_TIMEOUT_S, Settings
from . import forkserver
from .fork_protocol import MAX_PACKET_BYTES, Exited, Forked, Launch, Loaded, Preloaded, Preloading, Setup
from .orphans import adopt_orphans, clear_children, kill_children

# Optimizers import torch._dynamo at their first step, which takes seconds.
_ALWAYS_PRELOADED = ("torch", "torch._dynamo", "outlast.trainer")
_FORK_TIMEOUT_S = 20
_STARTS_IN_A_ROW = 3


class _ServerLost(Exception):
    pass


class Launcher:
    def __init__(
        self, settings: Settings, store_module: str, interface: str | None, note: Callable[..., None]
    ) -> None:
        adopt_orphans()
        self.scratch_dir = tempfile.mkdtemp(prefix="outlast-")
        self.warning = ""
        warm = settings.warm_start and settings.command.kind != "program"
        preload = [*_ALWAYS_PRELOADED, store_module, *settings.preload] if warm else []
        self._setup = Setup(settings.command, preload, self.scratch_dir, settings.auto_preload)
        self._note = note
        self._load_timeout_s = settings.timeouts.start_s or DEFAULT_START_TIMEOUT_S
        self._environment = _server_environment(settings, interface)
        self._not_ours = {child.pid for child in psutil.Process().children()}
        self._exits: dict[int, int] = {}
        self._forked: set[int] = set()
        # Ranks whose fork server died, and which became the agent's own children.
        self._adopted: set[int] = set()
        self._start_server()

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def is_loaded(self) -> bool:
        """False also for the moment that a nearly finished preload is worth waiting for."""
        return self._loaded and time.monotonic() >= self._wait_until

    def wait_until_loaded(self, should_stop: Callable[[], bool]) -> None:
        deadline = time.monotonic() + self._load_timeout_s
        while not self._loaded and not should_stop():
            select.select([self], [], [], 0.05)
            self._drain()
            if time.monotonic() > deadline:
                raise OutlastError("importing the preloaded modules took longer than --start-timeout.")

    def launch(self, launch: Launch, fds: list[int]) -> int | None:
        """Returns the pid, or None if the fork server died. The descriptors must then not be reused."""
        self.wait_until_loaded(lambda: False)
        try:
            socket.send_fds(self._socket, [msgspec.msgpack.encode(launch)], fds)
            while not isinstance(message := self._receive(_FORK_TIMEOUT_S), Forked):
                if message is None:
                    raise _ServerLost
        except (_ServerLost, ConnectionError):
            self._replace_server()
            return None
        self._forked.add(message.pid)
        return message.pid

    def exits(self) -> dict[int, int]:
        """The exit codes, by process id, of the ranks that have ended since the last call."""
        self._drain()
        self._reap_own_children()
        exits, self._exits = self._exits, {}
        return exits

    def close(self) -> None:
        self._socket.close()
        self._server.kill()
        self._server.wait()
        clear_children(self._is_stray)
        shutil.rmtree(self.scratch_dir, ignore_errors=True)

    def _start_server(self, starts: int = 1) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._loaded, self._starts, self._wait_until = False, starts, 0.0
        code = f"from {forkserver.__name__} import main; main()"
        with theirs:
            # The script's name is there for people who read `ps`.
            argv = [sys.executable, "-u", "-P", "-c", code, str(theirs.fileno()), self._setup.command.target]
            self._server = subprocess.Popen(
                argv, pass_fds=[theirs.fileno()], env=self._environment, start_new_session=True
            )
        self._socket.send(msgspec.msgpack.encode(self._setup))

    def _replace_server(self) -> None:
        self._socket.close()
        self._server.kill()
        code = self._server.wait()
        self._adopted |= self._forked
        self._forked.clear()
        starts = 1 if self._loaded else self._starts + 1
        if starts > _STARTS_IN_A_ROW:
            raise OutlastError(
                f"the fork server keeps dying while it imports (exit code {code}).\n"
                "Check --preload and the node's memory, or use --start-method spawn."
            )
        self._start_server(starts)
        kill_children(lambda child: self._is_stray(child) and child.pid not in self._adopted)

    def _drain(self) -> None:
        try:
            while self._receive(0):
                pass
        except (_ServerLost, ConnectionError):
            self._replace_server()

    def _receive(self, timeout_s: float) -> Any:
        if not select.select([self], [], [], timeout_s)[0]:
            return None
        if not (packet := self._socket.recv(MAX_PACKET_BYTES)):
            raise _ServerLost
        message = msgspec.msgpack.decode(packet, type=Loaded | Forked | Exited | Preloading | Preloaded)
        if isinstance(message, Exited):
            self._forked.discard(message.pid)
            self._exits[message.pid] = message.code
        elif isinstance(message, Loaded):
            if message.error:
                raise UsageError(f"{message.error}.\nCheck --preload.")
            self._loaded, self.warning = True, message.warning
        elif isinstance(message, Preloading):
            self._wait_until = time.monotonic() + message.wait_s
        elif isinstance(message, Preloaded):
            self._wait_until = 0.0
            self._note("preloaded", modules=message.modules, left_out=message.left_out)
        return message

    def _reap_own_children(self) -> None:
        for pid in list(self._adopted):
            try:
                reaped, status = os.waitpid(pid, os.WNOHANG)
            except ChildProcessError:
                # The server reaped it, and died before reporting that.
                reaped = pid
                status = int(signal.SIGKILL)
            if reaped:
                self._adopted.remove(pid)
                self._exits[pid] = os.waitstatus_to_exitcode(status)
                clear_children(lambda child: self._is_stray(child) and child.pid not in self._adopted)
        # Reap zombies inherited as PID 1 or a subreaper. Those in our session are reaped by their starter.
        with contextlib.suppress(ChildProcessError, ProcessLookupError):
            ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            known = {self._server.pid, *self._adopted, *self._forked}
            if ended and ended.si_pid not in known and os.getsid(ended.si_pid) != os.getsid(0):
                os.waitpid(ended.si_pid, 0)

    def _is_stray(self, child: psutil.Process) -> bool:
        is_server = child.pid == self._server.pid and self._server.returncode is None
        return not is_server and child.pid not in self._not_ours and os.getsid(child.pid) != os.getsid(0)


def _server_environment(settings: Settings, interface: str | None) -> dict[str, str]:
    defaults = dict(NCCL_DEFAULTS)
    if settings.command.kind == "program":
        defaults[ERROR_HANDLING] = "1"  # As under torchrun. A Python rank watches for the errors itself.
    if interface:
        defaults["GLOO_SOCKET_IFNAME"] = interface  # Else gloo looks up the host's name.
    if interface == "lo":
        defaults["NCCL_SOCKET_IFNAME"] = interface
    elif interface and settings.pool.local_addr:
        defaults["NCCL_SOCKET_IFNAME"] = f"={interface}"  # Without the sign, it is a prefix.
    if settings.ranks > 1:
        defaults["OMP_NUM_THREADS"] = "1"  # Read at import, so the server must have it.
    return defaults | dict(os.environ)
