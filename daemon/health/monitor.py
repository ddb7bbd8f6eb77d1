"""Detects whether one of this node's ranks has failed, and why."""

import time

from ...ops.ipc.messages import Crashed, Fault
from ...ops.ipc.rank_progress import ScriptState
from ..net.protocol import JobStatus, NodeStatus
from ..settings import Timeouts
from ..workers.node import Exit, Node
from ..workers.rank import Rank
from . import failures
from .hangs import HangDetector
from .memory import MemoryMonitor

# A rank's signal counts as a crash only after this delay, in case the agent gets the same signal.
_SIGNAL_SKEW_S = 0.5


class HealthMonitor:
    def __init__(self, timeouts: Timeouts, node: Node, memory: MemoryMonitor) -> None:
        self.hangs = HangDetector(timeouts, time.monotonic())
        self._node, self._memory = node, memory
        self._signalled_at: dict[Rank, float] = {}

    def diagnose(self, rank: Rank, ending: Exit | Crashed) -> Fault:
        crashed = ending if isinstance(ending, Crashed) else None
        what = f"raised {crashed.message}" if crashed else str(ending)
        fault = failures.crash(rank, what, crashed.traceback if crashed else "")
        if crashed and crashed.out_of_memory:
            message = fault.message
        elif ("SIGKILL" in what or "Killed" in what) and self._memory.kernel_just_killed(time.monotonic()):
            message = f"{fault.message} when the kernel ran out of memory"
        else:
            return fault
        return self._out_of_memory(rank, message, fault.traceback)

    def check(self, job_status: JobStatus, now: float) -> tuple[Rank, Fault] | None:
        active = self._node.active
        self._signalled_at = {
            rank: self._signalled_at.get(rank, now) for rank in active if rank.progress.signal
        }
        # Skip the memory check while a rank is exiting, because it still holds its memory.
        nobody_leaving = all(
            rank.is_active or rank.exit_code is not None for rank in self._node.ranks.values()
        )
        if nobody_leaving and (over := self._memory.check(active, now)):
            return over[0], self._out_of_memory(*over)
        uses_trainer = job_status.uses_trainer or any(rank.hello for rank in active)
        all_present = job_status.all_present and len(active) == len(self._node.ranks)
        if hung := self.hangs.check(active, now, uses_trainer, all_present):
            return hung
        for rank, at in self._signalled_at.items():
            if now - at > _SIGNAL_SKEW_S:
                return rank, failures.crash(rank, str(Exit(-rank.progress.signal)))
        return None

    def status(self, unreachable: frozenset[str], is_stopping: bool) -> NodeStatus:
        ranks = self._node.ranks.values()
        return NodeStatus(
            step=max(0, min((rank.progress.step for rank in ranks), default=0) - 1),
            script=ScriptState.of_all([rank.progress.script for rank in ranks]),
            stuck=self.hangs.stuck,
            frozen=tuple(rank.number for rank in self._node.active if is_stopping and rank.is_stopped()),
            unreachable=unreachable,
        )

    def _out_of_memory(self, rank: Rank, message: str, traceback: str = "") -> Fault:
        report = self._memory.report(list(self._node.ranks.values()))
        return failures.out_of_memory(rank, message, report, traceback)
