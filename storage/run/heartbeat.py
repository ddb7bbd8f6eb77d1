"""What a coordinator last said of itself. It shows a run between checkpoints, and that it is alive."""

import os
import socket
import time
from pathlib import Path
from typing import Annotated

import msgspec
import psutil
import xxhash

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
    # For more nodes.
    is_waiting: bool = False
    tally: Tally = Tally()
    timeline: int = 0


class Heartbeat(msgspec.Struct, frozen=True):
    host: str
    pid: Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
    # Containers can share a host's name, and yet not see each other's processes.
    pid_space: str
    time: Seconds
    progress: Progress
    # By the time that it has been silent for this long, any other node has noticed.
    timeout_s: Seconds


def write_heartbeat(store: Store, term: int, progress: Progress, timeout_s: float = EXPIRY_S) -> None:
    heartbeat = Heartbeat(socket.gethostname(), os.getpid(), _pid_space(), time.time(), progress, timeout_s)
    store.write(_key(term), msgspec.json.encode(heartbeat))


def read_heartbeat(store: Store, term: int) -> Heartbeat | None:
    try:
        return msgspec.json.decode(store.read(_key(term)) or b"", type=Heartbeat)
    except (ValueError, RecursionError):
        return None


def progress_of(record: RunRecord, heartbeat: Heartbeat | None) -> Progress:
    return heartbeat.progress if heartbeat else Progress(tally=record.tally)


def is_alive(store: Store, term: int, heartbeat: Heartbeat) -> bool:
    """Watches for a change, because another machine's clock cannot be trusted."""
    if has_exited(heartbeat):
        return False
    deadline = time.monotonic() + EXPIRY_S
    while time.monotonic() < deadline:
        time.sleep(0.25)
        if read_heartbeat(store, term) not in (heartbeat, None):
            return True
    return False


def has_exited(heartbeat: Heartbeat) -> bool:
    """Can be known only of a process that this one could see."""
    return heartbeat.pid_space == _pid_space() != "" and not _is_another_process(heartbeat.pid)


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
