"""Carries out the coordinator's orders to start, replace and halt this node's ranks."""

import signal

from ...ops.ipc.messages import Salvage, SalvageDone
from ..health.reporter import Reporter
from ..net.protocol import Replace
from ..workers.node import Node
from ..workers.rank import Rank

# For a script's own clean-up, before a restart.
_HALT_GRACE_S = 2.0
# A rank that salvages its state is killed if it shows no progress for this long.
_SALVAGE_SILENCE_S = 2.0


class Launches:
    def __init__(self, node: Node, reporter: Reporter) -> None:
        self._node, self._reporter = node, reporter
        self._replace_at: dict[Rank, float] = {}
        self._kill_at: float | None = None
        # Each with its last count of ticks, and the time at which that was new.
        self._salvaging: dict[Rank, tuple[int, float]] = {}
        self._has_warned = False

    @property
    def is_halting(self) -> bool:
        return self._kill_at is not None

    def is_replacing(self, rank: Rank) -> bool:
        return rank in self._replace_at

    def start(self, environments: dict[int, dict[str, str]], is_late: bool) -> dict[int, int]:
        self._has_warned = False
        self._node.start(environments, is_late)
        for rank in self._node.ranks.values():
            self._announce(rank)
        return {number: rank.pid for number, rank in self._node.ranks.items()}

    def replace(self, order: Replace, now: float) -> None:
        rank = self._node.ranks[order.number]
        self._node.kill(rank)
        self._node.restarts = order.restarts
        self._replace_at[rank] = now + order.wait_s

    def salvage_and_kill(self, rank: Rank, now: float) -> None:
        if rank in self._salvaging:
            return
        if rank.is_active and rank.hello and rank.hello.salvages and _may_salvage(rank):
            self._salvaging[rank] = (rank.progress.ticks, now)
            rank.send(Salvage())
        else:
            self._node.kill(rank)

    def halt(self, now: float) -> None:
        for rank in self._node.ranks.values():
            if rank.hello:
                self.salvage_and_kill(rank, now)
            elif rank.is_active:
                rank.is_exit_expected = True
                rank.signal(signal.SIGTERM)
        self._replace_at.clear()
        self._kill_at = self._kill_at or now + _HALT_GRACE_S

    def salvage_done(self, rank: Rank, done: SalvageDone) -> None:
        rank.has_salvaged = True
        if done.problem and not self._has_warned:
            self._has_warned = True
            self._reporter.warn(f"this node has not kept its state through the restart: {done.problem}")

    def wind_down(self) -> None:
        for rank in self._node.active:
            if not rank.hello:
                rank.signal(signal.SIGTERM)

    def advance(self, now: float) -> bool:
        """True when a halt is complete."""
        for rank, due in list(self._replace_at.items()):
            # Wait for the old process to exit, which frees its device memory.
            if now >= due and rank.exit_code is not None and self._node.can_launch:
                del self._replace_at[rank]
                self._announce(self._node.replace(rank))
        self._end_salvages(now)
        if self._kill_at is None:
            return False
        for rank in self._node.ranks.values() if now >= self._kill_at else ():
            if rank not in self._salvaging:
                self._node.kill(rank)
        if not (self._node.is_empty and self._node.can_launch):
            return False
        self._kill_at = None
        self._node.ranks.clear()
        return True

    def _end_salvages(self, now: float) -> None:
        for rank, (ticks, since) in list(self._salvaging.items()):
            if rank.progress.ticks != ticks:
                self._salvaging[rank] = (rank.progress.ticks, since := now)
            if not _may_salvage(rank) or now - since > _SALVAGE_SILENCE_S:
                del self._salvaging[rank]
                self._node.kill(rank)

    def _announce(self, rank: Rank) -> None:
        self._reporter.note("rank_started", rank=rank.in_world, pid=rank.pid)


def _may_salvage(rank: Rank) -> bool:
    return rank.exit_code is None and not rank.has_salvaged and not rank.is_stopped()
