"""The heartbeat shows that the coordinator is alive, and how far the run is beyond its checkpoint."""

import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import msgspec
import psutil
import xxhash

from ...ops import system
from ...ops.schema.bounds import Count, Seconds
from ...ops.schema.tally import Tally
from ..backends.store import Store
from .record import RunRecord

HEARTBEAT_EVERY_S = 2
MISSED_BEATS_TO_EXPIRE = 3
EXPIRY_S = MISSED_BEATS_TO_EXPIRE * HEARTBEAT_EVERY_S


class Progress(msgspec.Struct, frozen=True):
    step: Count = 0
    total_steps: int | None = None
    loss: float | None = None
    world_size: int | None = None
    nodes: int = 1
    spare_nodes: int = 0
    # The job is waiting for more nodes.
    is_waiting: bool = False
    tally: Tally = Tally()
    timeline: int = 0
    # The step after which NaN was first seen in an unchanged script's weights, if they still hold it.
    nan_step: Count | None = None


class Heartbeat(msgspec.Struct, frozen=True):
    host: str
    pid: Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
    # Identifies the boot and PID namespace. Containers can share a host name but not their processes.
    pid_space: str
    time: Seconds
    progress: Progress
    # After this much silence, every other node has noticed that the coordinator is gone.
    timeout_s: Seconds


def write_heartbeat(store: Store, term: int, progress: Progress, timeout_s: float = EXPIRY_S) -> None:
    heartbeat = Heartbeat(
        socket.gethostname(), os.getpid(), _pid_space(), system.wall_time(), progress, timeout_s
    )
    store.write(_key(term), msgspec.json.encode(heartbeat))


def read_heartbeat(store: Store, term: int) -> Heartbeat | None:
    try:
        return msgspec.json.decode(store.read(_key(term)) or b"", type=Heartbeat)
    except (ValueError, RecursionError):
        return None


def progress_of(record: RunRecord, heartbeat: Heartbeat | None) -> Progress:
    return heartbeat.progress if heartbeat else Progress(tally=record.tally)


class HeartbeatMonitor:
    """Tracks whether a term's coordinator is alive. Each caller compares `silent_s` with its own limit.

    Silence is timed by this process's clock, because another machine's cannot be trusted.
    """

    def __init__(self, store: Store, max_gap_s: float = 1, clock: Callable[[], float] | None = None) -> None:
        """Time between two reads counts for `max_gap_s` at most, since more means that the reader stalled."""
        self.heartbeat: Heartbeat | None = None
        self.silent_s = 0.0
        # How often the heartbeat has changed since the term was first read.
        self.beats = 0
        self._store, self._max_gap_s, self._clock = store, max_gap_s, clock or system.now
        self._term: int | None = None
        self._read_at: float | None = None

    def read(self, term: int) -> bool:
        """True if the term or its heartbeat has changed since the last read."""
        heartbeat, now = read_heartbeat(self._store, term), self._clock()
        has_changed = (term, heartbeat) != (self._term, self.heartbeat)
        if has_changed:
            self.silent_s, self.beats = 0, self.beats + 1 if heartbeat and term == self._term else 0
        elif self._read_at is not None:
            self.silent_s += min(now - self._read_at, self._max_gap_s)
        self.heartbeat, self._term, self._read_at = heartbeat, term, now
        return has_changed

    def skip_gap(self) -> None:
        """Call it after a storage error. An outage also blocks heartbeats, so it is not silence."""
        self._read_at = None

    def reset(self) -> None:
        self._term = None

    @property
    def has_exited(self) -> bool:
        """Whether the writer has exited. Always False unless it ran in this process's PID namespace."""
        last = self.heartbeat
        return last is not None and last.pid_space == _pid_space() != "" and not _is_another_process(last.pid)

    @property
    def age_s(self) -> float:
        """The heartbeat's age, or 0. It relies on both wall clocks, so use it only for a single read."""
        return system.wall_time() - self.heartbeat.time if self.heartbeat else 0


def delete_earlier_heartbeats(store: Store, term: int) -> None:
    for key in store.keys("nodes"):
        if key.endswith(".json") and key < _key(term):
            store.delete(key)


def _pid_space() -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_bytes()
        return xxhash.xxh3_64_hexdigest(boot + os.readlink(b"/proc/self/ns/pid"))
    except OSError:
        return ""


def _is_another_process(pid: int) -> bool:
    try:
        return pid != os.getpid() and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _key(term: int) -> str:
    return f"nodes/{term:010}.json"
