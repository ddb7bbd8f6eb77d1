"""Brings failed ranks back: one at a time beside living peers, or else all together."""

import signal
from dataclasses import dataclass

from ..ops.messages import Trouble
from ..storage.ledger import Ledger
from .coordinator import Coordinator
from .failures import back_off_s, blames_a_peer
from .node import Node
from .rank import Rank

_WAIT_FOR_ROOT_CAUSE_S = 1.0
# For a script's own clean-up, before a restart.
_RESTART_GRACE_S = 2.0
_FAILED_STARTS_BEFORE_RESTART = 3


@dataclass(frozen=True)
class _Restart:
    kill_at: float
    start_at: float


class Recovery:
    def __init__(self, node: Node, ledger: Ledger, coordinator: Coordinator) -> None:
        self._node, self._ledger, self._coordinator = node, ledger, coordinator
        self._replace_at: dict[Rank, float] = {}
        self._failed_starts = self._repeats = 0
        self._fault_step, self._saved_step = -1, ledger.saved_step
        self._restart: _Restart | None = None
        self._echo: tuple[Rank, Trouble, float] | None = None
        # The generation of the last fault, and the ranks that were there to share its cause.
        self._witnesses: tuple[int, set[Rank]] = (-1, set())

    @property
    def is_under_way(self) -> bool:
        return bool(self._replace_at or self._restart or self._echo)

    def failed(self, rank: Rank, trouble: Trouble, now: float) -> None:
        rank.is_written_off = True
        if blames_a_peer(trouble) and not self._coordinator.can_replace_one_rank and self._node.active:
            self._echo = self._echo or (rank, trouble, now + _WAIT_FOR_ROOT_CAUSE_S)
        elif blames_a_peer(trouble) and self._echo:
            self._recover(*self._echo[:2], now)
        else:
            self._recover(rank, trouble, now)

    def advance(self, now: float) -> bool:
        """True when all ranks are gone, and it is time to start them again."""
        if self._echo and now >= self._echo[2]:
            self._recover(*self._echo[:2], now)
        for rank, due in list(self._replace_at.items()):
            # Not before the old process is gone, since its device memory goes with it.
            if now >= due and rank.exit_code is not None and self._node.can_launch:
                del self._replace_at[rank]
                self._node.restarts += 1
                started = self._node.replace(rank.number)
                self._ledger.emit(
                    "rank_started", self._coordinator.planner.step, rank=rank.number, pid=started.pid
                )
        if not self._restart:
            return False
        if now >= self._restart.kill_at:
            for rank in self._node.ranks.values():
                self._node.kill(rank)
        if not (self._node.is_empty and now >= self._restart.start_at and self._node.can_launch):
            return False
        self._restart = None
        self._node.restarts += 1
        return True

    def _recover(self, rank: Rank, trouble: Trouble, now: float) -> None:
        self._echo = None
        generation = self._coordinator.planner.generation
        shares_last_cause = self._witnesses[0] == generation and rank in self._witnesses[1]
        self._ledger.fault(trouble, spend=not shares_last_cause)
        if not shares_last_cause:
            self._witnesses = (generation, set(self._node.active))
            got_further = trouble.step > self._fault_step or self._ledger.saved_step != self._saved_step
            self._repeats = 0 if got_further else self._repeats + 1
            self._fault_step, self._saved_step = trouble.step, self._ledger.saved_step
        wait_s = back_off_s(self._repeats)

        # A replacement that cannot get as far as the loop may need its peers to start with it.
        self._failed_starts = (
            0 if self._coordinator.is_in_loop(rank) else self._failed_starts + (not shares_last_cause)
        )
        if self._coordinator.can_replace_one_rank and self._failed_starts < _FAILED_STARTS_BEFORE_RESTART:
            self._node.kill(rank)
            self._coordinator.lose(rank)
            self._replace_at[rank] = now + wait_s
            return
        for each in self._node.ranks.values():
            if self._coordinator.is_in_loop(each) or (each is rank and trouble.kind != "crash"):
                self._node.kill(each)
            elif each.is_active:
                each.is_written_off = True
                each.signal(signal.SIGTERM)
        self._coordinator.start_over()
        self._replace_at.clear()
        self._restart = _Restart(kill_at=now + _RESTART_GRACE_S, start_at=now + wait_s)
