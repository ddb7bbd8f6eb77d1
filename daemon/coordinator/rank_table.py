"""The ranks that are in a Trainer's loop, and which of them are waiting for a plan."""

import math

from msgspec.structs import replace

from ...ops.errors import UsageError
from ...ops.ipc.messages import Hello, Ready, Regroup, RegroupSoon, ToRank
from ..control.run_state import RunState, differences
from ..net.handshake import refusal_error
from .members import Member, RemoteRank


class RankTable:
    def __init__(self, run_state: RunState, hello: Hello | None) -> None:
        # Each rank, with what it said if it is waiting.
        self.ranks: dict[RemoteRank, Ready | None] = {}
        # Those of the last plan, with their numbers in it, and with any that have gone since.
        self.planned: dict[RemoteRank, int] = {}
        self.mismatches: dict[Member, UsageError] = {}
        self.has_met = self.restart_together = False
        self.has_changed = self.a_rank_left = False
        self.first_ready: Ready | None = None
        self._run_state = run_state
        # What each rank's own must match.
        self.hello = hello
        self._is_winding_down = False
        # The least step that all have been told to regroup after.
        self._called_after = math.inf

    @property
    def is_running(self) -> bool:
        return bool(self.planned) and all(self.ranks.get(rank, True) is None for rank in self.planned)

    def accept_hello(self, rank: RemoteRank, hello: Hello) -> None:
        unlike = differences(_terms(self.hello or hello), _terms(hello), "the job has {}, this node {}")
        if error := refusal_error(unlike) if unlike else self._run_state.objection_to(hello):
            self.mismatches[rank.member] = error
            return
        self._run_state.accept_hello(hello)
        self.hello, self.ranks[rank] = hello, None
        self.restart_together |= hello.restart_together

    def hear(self, rank: RemoteRank, ready: Ready) -> None:
        if rank not in self.ranks:
            return
        if rank in self.planned:
            self.ranks[rank], self.first_ready = ready, self.first_ready or ready
            self.regroup(ready.served_step)
        else:
            # Its trouble is old, and may have been counted in an earlier term. If it is real, it comes again.
            self.ranks[rank] = replace(ready, fault=None)

    def lose(self, rank: RemoteRank, left_at: int | None = None) -> None:
        """A rank that leaves on purpose, by exiting with 0, ends the loop for the others."""
        if rank not in self.ranks:
            return
        del self.ranks[rank]
        if left_at is None:
            self.has_changed = True
        else:
            self.a_rank_left |= rank.member.is_active
        if rank in self.planned:
            self.regroup(-1 if left_at is None else left_at)

    def regroup(self, after_step: int = -1) -> None:
        if after_step >= self._called_after:
            return
        self._called_after = after_step
        for rank in self.planned:
            if self.ranks.get(rank, True) is None:
                rank.send(Regroup(after_step))

    def regroup_soon(self) -> None:
        if self.is_running and not self._is_winding_down:
            self._is_winding_down = True
            self.tell_main(RegroupSoon())

    def tell_main(self, message: ToRank) -> None:
        next(iter(self.planned)).send(message)

    def readies(self, ranks: list[RemoteRank]) -> list[Ready]:
        return [ready for rank in ranks if (ready := self.ranks.get(rank))]

    def ready_ranks_of(self, members: list[Member]) -> list[RemoteRank]:
        return [rank for member in members for rank in member.ranks if self.ranks.get(rank)]

    def begin(self, ranks: list[RemoteRank]) -> None:
        self.planned = {rank: number for number, rank in enumerate(ranks)}
        self.first_ready, self._is_winding_down, self._called_after = None, False, math.inf
        self.ranks |= dict.fromkeys(ranks)


def _terms(hello: Hello) -> dict[str, str]:
    return hello.identity | {"target": hello.target, "save_every": str(hello.save_every)}
