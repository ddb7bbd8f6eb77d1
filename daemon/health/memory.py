"""Watches the node's memory, so that the agent ends one rank before the kernel ends the whole container."""

import contextlib
import math
import time
from collections.abc import Sequence

import psutil

from ...ops.cgroup import Cgroup
from ...ops.quantities import format_size
from ..workers.rank import Rank

DEFAULT_SHARE_OF_CONTAINER = 0.95
_LEAST_FREE_BYTES = 256 * 1024**2
_EVIDENCE_LASTS_S = 5
_COUNT_KILLS_EVERY_S = 1
_LIST_PROCESSES_EVERY_S = 1


class MemoryMonitor:
    def __init__(self, limit_bytes: int | None, cgroup: Cgroup) -> None:
        self._cgroup = cgroup
        self._own_limit = limit_bytes
        container = cgroup.limit_bytes
        self.limit_bytes = limit_bytes or (int(container * DEFAULT_SHARE_OF_CONTAINER) if container else None)
        self._oom_kills = cgroup.oom_kills()
        self._last_oom_kill = self._next_count = -math.inf
        self._processes: list[psutil.Process] = []
        self._listed_at = -math.inf
        self._listed_ranks: list[Rank] = []
        self._next_exact_check = -math.inf

    def kernel_just_killed(self, now: float) -> bool:
        """Whether the kernel's OOM kill count rose recently. Each rise explains only one SIGKILL."""
        self._count_kills(now)
        recent, self._last_oom_kill = now - self._last_oom_kill < _EVIDENCE_LASTS_S, -math.inf
        return recent

    def check(self, ranks: list[Rank], now: float) -> tuple[Rank, str] | None:
        """The largest rank and the reason, if the node is over its limit."""
        if now >= self._next_count:
            self._count_kills(now)
        if not ranks or not self.limit_bytes or (used := self._used_bytes(ranks, now)) <= self.limit_bytes:
            return None
        largest = max(ranks, key=lambda rank: _proportional_bytes(_process_tree(rank.pid)))
        return largest, (
            f"this node uses {format_size(used)} of memory, past its --memory-limit of "
            f"{format_size(self.limit_bytes)}; rank {largest.in_world} is the largest"
        )

    def measure(self) -> int:
        """The memory use that is compared with the limit. Any thread may call it."""
        is_container = self._cgroup.limit_bytes and not self._own_limit
        return self._cgroup.used_bytes() if is_container else _proportional_bytes(_process_tree(None))

    def room_bytes(self, free_share: float) -> int:
        """What may still be taken, with that share of the node's memory left free."""
        machine = psutil.virtual_memory()
        free, total = machine.available, min(machine.total, self.limit_bytes or machine.total)
        if self.limit_bytes:
            free = min(free, self.limit_bytes - self.measure())
        return free - max(_LEAST_FREE_BYTES, int(total * free_share))

    def report(self, ranks: list[Rank]) -> str:
        def size(value: int | None) -> str:
            return format_size(value) if value else "none"

        lines = [
            f"--memory-limit: {size(self.limit_bytes)}",
            f"container limit: {size(self._cgroup.limit_bytes)}",
            f"container use: {size(self._cgroup.used_bytes())}",
            f"available on this machine: {size(psutil.virtual_memory().available)}",
            f"agent: {size(_proportional_bytes([psutil.Process()]))}",
        ]
        for rank in ranks:
            own, *children = _process_tree(rank.pid) or [None]
            held = f"{size(_proportional_bytes([own]))}, its children {size(_proportional_bytes(children))}"
            lines.append(f"rank {rank.in_world}, {rank.progress.phase.activity}: {held if own else 'gone'}")
        return "\n".join(lines) + "\n"

    def _count_kills(self, now: float) -> None:
        kills = self._cgroup.oom_kills()
        if kills > self._oom_kills:
            self._last_oom_kill = now
        self._oom_kills, self._next_count = kills, now + _COUNT_KILLS_EVERY_S

    def _used_bytes(self, ranks: list[Rank], now: float) -> int:
        if not self._own_limit:
            return self._cgroup.used_bytes()
        if ranks != self._listed_ranks or now - self._listed_at > _LIST_PROCESSES_EVERY_S:
            self._processes, self._listed_at, self._listed_ranks = _process_tree(None), now, ranks
        # RSS is cheap to read but counts shared pages repeatedly, so it only decides whether to read PSS.
        resident = 0
        for process in self._processes:
            with contextlib.suppress(psutil.Error):
                resident += process.memory_info().rss
        if resident <= self._own_limit or now < self._next_exact_check:
            return 0
        started = time.monotonic()
        used = _proportional_bytes(self._processes)
        self._next_exact_check = now + 5 * (time.monotonic() - started)
        return used


def _process_tree(pid: int | None) -> list[psutil.Process]:
    try:
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    except psutil.Error:
        return []


def _proportional_bytes(processes: Sequence[psutil.Process | None]) -> int:
    total = 0
    for process in filter(None, processes):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total
