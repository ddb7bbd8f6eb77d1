"""An agent with all of Outlast's membership code, and a rank that only answers its plans.

This process imports no torch. It forks one such agent for each line on its input.
"""

import contextlib
import json
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

from msgspec.structs import replace

from outlast.daemon.agent.stopping import Signals
from outlast.daemon.agent.supervisor import Supervisor, TickResult
from outlast.daemon.agent.uplink import Uplink
from outlast.daemon.control.run_state import Rules
from outlast.daemon.health.memory import MemoryMonitor
from outlast.daemon.health.monitor import HealthMonitor
from outlast.daemon.health.reporter import Reporter
from outlast.daemon.memory.service import MemoryService
from outlast.daemon.net.discovery import JournalDiscovery
from outlast.daemon.net.handshake import HandshakeServer
from outlast.daemon.net.network import RunNetwork
from outlast.daemon.settings import Command, Pool, Settings, Timeouts
from outlast.daemon.workers.fork_protocol import Launch
from outlast.daemon.workers.node import Node
from outlast.daemon.workers.output import Output
from outlast.ops.cgroup import Cgroup
from outlast.ops.ipc import messages as m
from outlast.ops.ipc.framing import Unframer, frame
from outlast.ops.ipc.rank_progress import Phase, RankProgress
from outlast.ops.telemetry.endpoints import listen
from outlast.ops.telemetry.logs import Log
from outlast.storage.backends.s3 import S3Store
from outlast.storage.backends.urls import open_store
from outlast.storage.run.record import Retention
from outlast.storage.run.run import new_peer

_HOST = "127.0.0.1"
options = json.loads(sys.argv[-1])
_stamps = os.open(options["stamps"], os.O_WRONLY | os.O_APPEND)


def stamp(kind: str, step: int = 0, world_size: int = 0) -> None:
    os.write(_stamps, f"{time.monotonic()} {os.getpid()} {kind} {step} {world_size} 0\n".encode())


def be_rank(channel: socket.socket, progress: RankProgress) -> None:
    """It does one step in each generation, which takes no time."""
    hello = m.Hello(identity={"": ""}, target="", total_steps=1, micro_size=1, save_every=1)
    channel.sendall(frame(hello) + frame(m.Ready(position=None, served_step=-1)))
    unframer, training_at = Unframer(m.ToRank), None
    progress.show(Phase.PAUSED)
    while data := channel.recv(1 << 16):
        for message in unframer.feed(data):
            if isinstance(message, m.Plan) and message.action == "train":
                training_at = replace(message.position, step=message.position.step + 1)
                progress.show(Phase.PAUSED, training_at.step + 1)
                stamp("step", training_at.step, message.world_size)
                if message.rank == 0:
                    channel.sendall(frame(m.StepDone(training_at.step, {"step": training_at.step}, (), 0)))
            elif isinstance(message, m.Plan):
                empty = m.Contents(b"null", {})
                share = m.Share(
                    position=message.position, incident=False, files={}, checksums={}, contents=empty
                )
                channel.sendall(frame(share) + frame(m.Ready(position=message.position, served_step=-1)))
            elif isinstance(message, m.Regroup | m.RegroupSoon) and training_at:
                channel.sendall(frame(m.Ready(position=training_at, served_step=-1)))
                training_at = None


class LightLauncher:
    is_loaded, scratch_dir = True, "."

    def __init__(self) -> None:
        self._never_ready = os.pipe()[0]

    def fileno(self) -> int:
        return self._never_ready

    def launch(self, _launch: Launch, fds: list[int]) -> int:
        def rank() -> None:
            for fd in set(map(int, os.listdir("/proc/self/fd"))) - {*fds[:2], _stamps, 1, 2}:
                with contextlib.suppress(OSError):
                    os.close(fd)
            be_rank(socket.socket(fileno=fds[0]), RankProgress(fds[1]))

        return _fork(rank)

    def exits(self) -> dict[int, int]:
        pid, status = os.waitpid(-1, os.WNOHANG) if _children else (0, 0)
        _children.discard(pid)
        return {pid: os.waitstatus_to_exitcode(status)} if pid else {}


def be_agent() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    settings = Settings(
        command=Command("script", "light"),
        run_url=options["url"],
        rules=Rules(script="light", retention=Retention(), max_restarts=1000),
        pool=Pool(min_nodes=options["nodes"] - 1, max_nodes=options["nodes"]),
        # All of them share this machine's cores, so they poll and send status less often than by default.
        timeouts=Timeouts(heartbeat_s=60),
        monitor_interval_s=1,
    )
    store, handshakes = _counted(open_store(settings.run_url)), listen(_HOST, 0, "")
    me, log, memory = new_peer(_HOST, handshakes.getsockname()[1]), Log(), MemoryMonitor(None, Cgroup(None))
    reporter, signals = Reporter(me.name, log, None, memory.measure), Signals(())
    launcher: Any = LightLauncher()
    node = Node(
        1,
        launcher,
        Output(settings.output, "", log.terminal, lambda: False),
        MemoryService(lambda _: 0, 0, print),
    )
    network = RunNetwork(store, me, reporter.count_stranger)
    discovery = JournalDiscovery(settings, store, me, {}, network, reporter.warn)
    uplink = Uplink(
        settings, HandshakeServer(me.id, {}, network.guard(handshakes)), discovery, reporter, node.wake
    )
    health = HealthMonitor(settings.timeouts, node, memory)
    supervisor = Supervisor(settings, me, store, node, uplink, health, reporter, signals)
    stamp("started")
    while start := supervisor.await_start(0):
        supervisor.launches.start({0: {"RANK": str(start.first_rank)}}, is_late=start.store is None)
        while supervisor.tick() is TickResult.GO_ON:
            pass


def _counted(store: Any) -> S3Store:
    def counting(call: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: (stamp("request"), call(*arguments))[1]

    for name in ("read", "write", "create", "keys", "delete"):
        setattr(store, name, counting(getattr(store, name)))
    return store


_children: set[int] = set()


def _fork(live: Callable[[], None]) -> int:
    if pid := os.fork():
        _children.add(pid)
        return pid
    _children.clear()
    _exit_after(live)


def _exit_after(live: Callable[[], None]) -> NoReturn:
    try:
        live()
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
    os._exit(0)


if __name__ == "__main__":
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for _ in sys.stdin:
        _fork(be_agent)
