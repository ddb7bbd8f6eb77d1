"""How each side is started, with the settings under which it recovers soonest."""

import json
import re
import socket
import sys
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from rig.waiting import free_port, wait_until

from .jobs import Job

PEERS = Path(__file__).parents[1] / ".peers/bin"
# For scripts that need the packages of this environment, or that need no peer's.
OWN_TORCHRUN = Path(sys.executable).with_name("torchrun")
_RESTARTS = "--max-restarts=1000"
_WATCHFUL = "--monitor-interval=0.05"
# With keep_alive_max_attempt=2 as well, the job can fail to get back to its full size.
_QUICK_RENDEZVOUS = "last_call_timeout=1,keep_alive_interval=1"
# With its shared store, torchrun's restarted ranks meet the keys of the attempt before.
_FRESH_STORES = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}


def new_url() -> str:
    return f"s3://runs/{uuid.uuid4().hex[:8]}"


class Outlast(Job):
    def __init__(
        self,
        script: str = "with_trainer.py",
        ranks: int = 2,
        nodes: int = 1,
        url: str = "",
        flags: Sequence[str] = (),
        **options: Any,
    ) -> None:
        super().__init__(script, **options)
        self.url, self._ranks, self._size, self._flags = url or new_url(), ranks, nodes, flags
        for _ in range(nodes):
            self.add_node()

    def add_node(self) -> None:
        flags = [f"--nproc-per-node={self._ranks}", f"--run-url={self.url}", "--metrics-port=0", _RESTARTS]
        if self._size > 1:
            flags += [f"--nnodes={self._size - 1}:{self._size}", "--local-addr=127.0.0.1"]
        command = [sys.executable, "-m", "outlast.cli", "run", *flags, *self._flags, *self.script]
        self.nodes.append(self.spawn(command))

    def events(self, kind: str) -> list[dict[str, Any]]:
        events = map(json.loads, re.findall(r'^\{"time": .*\}(?=\n)', self.log, re.M))
        return [event for event in events if event["kind"] == kind]

    @property
    def coordinator(self) -> psutil.Popen:
        name = max(self.events("elected"), key=lambda event: event["term"])["node"]
        return next(node for node in self.nodes if name.endswith(f"-{node.pid}"))


class Torchrun(Job):
    def __init__(
        self,
        script: str = "with_ddp.py",
        ranks: int = 2,
        nodes: int = 1,
        program: Path = PEERS / "torchrun",
        **options: Any,
    ) -> None:
        super().__init__(script, **options)
        self._port, self._ranks, self._size, self._program = free_port(), ranks, nodes, program
        for _ in range(nodes):
            self.add_node()
        self.coordinator = self.nodes[0]

    def add_node(self) -> None:
        flags = [
            f"--nproc-per-node={self._ranks}",
            f"--nnodes={max(1, self._size - 1)}:{self._size}",
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint=127.0.0.1:{self._port}",
            f"--rdzv-conf={_QUICK_RENDEZVOUS},is_host={int(not self.nodes)}",
            "--local-addr=127.0.0.1",
        ]
        command = [self._program, *flags, _RESTARTS, _WATCHFUL, *self.script]
        self.nodes.append(self.spawn(command, **_FRESH_STORES))


class Baseline(Job):
    """Two ranks under torchrun with a static rendezvous, so that it misses no heartbeat while frozen."""

    def __init__(
        self, script: str = "with_ddp.py", program: Path = PEERS / "torchrun", **options: Any
    ) -> None:
        super().__init__(script, **options)
        flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        self.nodes.append(self.spawn([program, *flags, *self.script]))


class Torchft(Job):
    """Each replica group is one rank under a torchrun of its own, which starts it again."""

    def __init__(self, nodes: int = 2, **options: Any) -> None:
        super().__init__("with_torchft.py", **options)
        self._port = free_port()
        quick = ["--heartbeat_timeout_ms=500", "--join_timeout_ms=100", "--quorum_tick_ms=20"]
        self.coordinator = self.spawn(
            [PEERS / "torchft_lighthouse", f"--bind=127.0.0.1:{self._port}", "--min_replicas=1", *quick]
        )
        _wait_for_port(self._port)
        for _ in range(nodes):
            self.add_node()

    def add_node(self) -> None:
        flags = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", _RESTARTS, _WATCHFUL]
        command = [PEERS / "torchrun", *flags, *self.script]
        self.nodes.append(self.spawn(command, TORCHFT_LIGHTHOUSE=f"http://127.0.0.1:{self._port}"))


class Dlrover(Job):
    def __init__(self, script: str = "with_ddp.py", **options: Any) -> None:
        super().__init__(script, **options)
        port, name = free_port(), f"bench-{uuid.uuid4().hex[:8]}"
        master = ["-m", "dlrover.python.master.main", "--platform=local", "--node_num=1"]
        self.spawn([PEERS / "python", *master, f"--port={port}", f"--job_name={name}"])
        _wait_for_port(port)
        settings = {"DLROVER_MASTER_ADDR": f"127.0.0.1:{port}", "POD_IP": "127.0.0.1", "NODE_RANK": "0"}
        flags = ["--nnodes=1", "--nproc-per-node=2", "--local-addr=127.0.0.1", _RESTARTS, _WATCHFUL]
        command = [PEERS / "dlrover-run", *flags, *self.script]
        self.nodes.append(self.spawn(command, **settings, **_FRESH_STORES))


def _wait_for_port(port: int) -> None:
    def is_open() -> bool:
        with socket.socket() as trial:
            return trial.connect_ex(("127.0.0.1", port)) == 0

    wait_until(is_open, f"port {port}", every_s=0.1)
