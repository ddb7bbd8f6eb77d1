"""What `outlast run` was asked to do."""

import os
import signal
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ..storage.backends.retry import DEFAULT_SAVE_TIMEOUT_S
from ..storage.run.heartbeat import HEARTBEAT_EVERY_S
from .control.run_state import Rules

MAX_RANKS = MAX_NODES = 1024
DEFAULT_STEP_TIMEOUT_S = 300.0
DEFAULT_START_TIMEOUT_S = 1800.0
# The most that a gap between two checks adds to a timer, so that a frozen agent does not time others out.
MAX_COUNTED_GAP_S = 1.0
_MIN_RESPONSE_S = 1.0


@dataclass(frozen=True)
class Command:
    kind: Literal["script", "module", "program"]
    target: str
    arguments: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return os.path.basename(os.path.abspath(self.target))


@dataclass(frozen=True, kw_only=True)
class Timeouts:
    # None means the default, which does not apply to a script without a Trainer.
    start_s: float | None = None
    step_s: float | None = None
    validation_s: float | None = None
    open_s: float | None = None
    save_s: float = DEFAULT_SAVE_TIMEOUT_S
    shutdown_s: float = 30
    # The coordinator drops a node whose link is silent for this long.
    heartbeat_s: float = 10

    @property
    def response_s(self) -> float:
        """The wait for what is slower than a link: storage, a probe, a takeover or the coordinator's loop."""
        return max(_MIN_RESPONSE_S, self.heartbeat_s)

    @property
    def beat_s(self) -> float:
        """The interval between the coordinator's heartbeats in storage."""
        return min(HEARTBEAT_EVERY_S, self.response_s / 4)

    @property
    def status_s(self) -> float:
        """The interval between status messages, which also show that an agent is alive."""
        return min(0.5, self.response_s / 10)


@dataclass(frozen=True, kw_only=True)
class Pool:
    min_nodes: int = 1
    max_nodes: int = 1
    world_size_divides: int | None = None
    local_addr: str | None = None
    node_rank: int | None = None
    # How long the job waits for another node after one has joined.
    last_call_s: float = 2
    # The address of a fixed coordinator.
    endpoint: tuple[str, int] | None = None
    # Whether this node is that coordinator. None means that it is if the address is on this machine.
    is_host: bool | None = None
    join_timeout_s: float = 600
    # What nodes at a fixed address know each other by.
    secret: bytes = field(default=b"", repr=False)


@dataclass(frozen=True, kw_only=True)
class OutputSettings:
    log_dir: Path | None = None
    # By local rank: 1 for stdout, 2 for stderr, 3 for both.
    redirects: dict[int, int] = field(default_factory=dict)
    tee: dict[int, int] = field(default_factory=dict)
    shown_ranks: frozenset[int] | None = None


@dataclass(frozen=True, kw_only=True)
class Settings:
    command: Command
    run_url: str
    rules: Rules
    ranks: int = 1
    pool: Pool = Pool()
    timeouts: Timeouts = Timeouts()
    output: OutputSettings = field(default_factory=OutputSettings)
    protect: bool = False
    save_every: int | None = None
    save_interval_s: float | None = None
    memory_limit_bytes: int | None = None
    # The most that salvages and snapshots may take in memory. None leaves that to what is free.
    snapshot_bytes: int | None = None
    cgroup_dir: Path | None = None
    min_gpus: int = 0
    stays_with_bad_device: bool = False
    # Whatever started this node starts another after an error of its own.
    is_replaced: bool = False
    metrics_host: str = "127.0.0.1"
    metrics_port: int | None = None
    warm_start: bool = True
    preload: tuple[str, ...] = ()
    auto_preload: bool = True
    stop_signals: tuple[signal.Signals, ...] = (signal.SIGTERM, signal.SIGINT)
    preemption_notice: str | None = None
    preemption_endpoint: str | None = None
    monitor_interval_s: float = 0.1
    master_port: int = 0
    rendezvous_id: str | None = None
    role: str = "default"
    event_log_handler: str = "null"
    virtual_local_rank: bool = False
