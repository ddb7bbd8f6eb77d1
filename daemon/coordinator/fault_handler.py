"""What is done when a rank or a node fails: go on beside it, replace it, shut it out, or restart all."""

from ...ops.ipc.messages import Trouble
from ..control.run_state import Ledger
from ..health.peer_errors import blames_a_peer
from .generations import Generations
from .members import Member, RemoteRank
from .membership import Roster
from .quarantine import STRIKES_TO_SHUT_OUT, Strikes, back_off_s
from .rounds import Rounds

_WAIT_FOR_ROOT_CAUSE_S = 1.0
_FAILED_STARTS_BEFORE_RESTART = 3


class Recovery:
    def __init__(self, roster: Roster, generations: Generations, rounds: Rounds, ledger: Ledger) -> None:
        self._roster, self._generations, self._rounds, self._ledger = roster, generations, rounds, ledger
        self._strikes = Strikes(ledger.saved_step)
        self._echo: tuple[RemoteRank, Trouble, float] | None = None
        # The generation of the last fault, and the ranks that were there to share its cause.
        self._witnesses: tuple[int, set[RemoteRank]] = (-1, set())
        # Until the last term's nodes are back or lost, it is not known what a failure means.
        self._early: list[tuple[RemoteRank, Trouble]] | None = []
        # Nodes that are lost together are counted once.
        self._last_loss: tuple[int, int] | None = None

    def begin(self, now: float) -> None:
        early, self._early = self._early or [], None
        for rank, trouble in early:
            if self._is_current(rank):
                self.rank_failed(rank, trouble, now)

    def rank_failed(self, rank: RemoteRank, trouble: Trouble, now: float) -> None:
        member, rank.has_failed = rank.member, True
        if self._early is not None:
            self._early.append((rank, trouble))
            self._generations.loop.lose(rank)
        elif member.leaving or self._is_being_left():
            self._generations.loop.lose(rank)
        elif not member.is_seated:
            self._spare_failed(rank, trouble)
        elif blames_a_peer(trouble) and not self._generations.ranks_can_start_alone and self._living():
            self._echo = self._echo or (rank, trouble, now + _WAIT_FOR_ROOT_CAUSE_S)
        elif blames_a_peer(trouble) and self._echo and self._roster.members == [member]:
            self._recover(*self._echo[:2], now)
        elif not (blames_a_peer(trouble) and self._echo):
            self._recover(rank, trouble, now)

    def node_lost(
        self, name: str, why: str, step: int, was_training: bool, last_seen: float | None = None
    ) -> None:
        moment = (self._rounds.restarts, self._generations.planner.generation)
        is_first, self._last_loss = self._last_loss != moment, moment
        trouble = Trouble(kind="node_lost", step=step + 1, node=name, message=f"node {name} {why}")
        self._ledger.fault(trouble, spend=is_first and was_training, last_seen=last_seen)

    def go_on_without(self, member: Member, now: float) -> None:
        was_needed = member.is_seated and bool(member.ranks) and not member.is_done and self._early is None
        self._generations.lose_node(member)
        if member.is_seated:
            self._roster.unseat(member)
        if (
            was_needed
            and not self._generations.ranks_can_start_alone
            and not self._is_saving_to_restart(member)
        ):
            self._rounds.restart(now)

    def advance(self, now: float) -> None:
        if self._echo and (not self._is_current(self._echo[0]) or self._is_being_left()):
            self._echo = None  # Its cause has been found, and all ranks are restarted.
        if self._echo and now >= self._echo[2]:
            self._recover(*self._echo[:2], now)

    def _is_current(self, rank: RemoteRank) -> bool:
        return rank in rank.member.ranks and rank.member in self._roster.members

    def _is_being_left(self) -> bool:
        """The ranks cannot go on without a node that is leaving, so their failures are no news."""
        return self._rounds.is_broken and any(member.leaving for member in self._roster.seated)

    def _holds_the_only_state(self, failed: RemoteRank) -> bool:
        loop = self._generations.loop
        holders = {rank.member for rank in loop.planned if rank in loop.ranks and rank is not failed}
        return holders == {failed.member} and self._generations.ranks_can_start_alone

    def _is_saving_to_restart(self, member: Member) -> bool:
        return bool(member.leaving and self._generations.loop.has_met)

    def _living(self) -> set[RemoteRank]:
        return {rank for member in self._roster.seated for rank in member.ranks if rank.is_alive}

    def _spare_failed(self, rank: RemoteRank, trouble: Trouble) -> None:
        """This is no fault of the job, which does not depend on the node."""
        member = rank.member
        member.failed_starts += 1
        message = f"on a node that is not training, {trouble.message}"
        step = self._generations.planner.step
        self._ledger.emit("warning", step, node=member.name, message=message, traceback=trouble.traceback)
        if member.failed_starts >= STRIKES_TO_SHUT_OUT * member.size:
            self._shut_out(member, trouble)
        else:
            self._rounds.replace(rank, back_off_s(member.failed_starts // member.size))

    def _recover(self, rank: RemoteRank, trouble: Trouble, now: float) -> None:
        self._echo = None
        member, generations = rank.member, self._generations
        generation = generations.planner.generation
        is_new = not (self._witnesses[0] == generation and rank in self._witnesses[1])
        if is_new:
            self._witnesses = (generation, self._living())
            self._strikes.add(member.peer.id, trouble.step, self._ledger.saved_step)
        else:
            self._strikes.add_witness(member.peer.id)
        others = [each for each in self._roster.usable if each is not member]
        is_bad = trouble.kind != "oom" and self._strikes.fails_alone(member.peer.id)
        is_shut_out = (
            is_bad and bool(self._roster.choose_from(others)) and not self._holds_the_only_state(rank)
        )
        self._ledger.fault(trouble, spend=is_new and not is_shut_out)
        if is_shut_out:
            member.is_shut_out = True
            self.go_on_without(member, now)
            return self._shut_out(member, trouble)

        wait_s = back_off_s(self._strikes.repeats)
        # A replacement that cannot get as far as the loop may need its peers to start with it.
        member.failed_starts = 0 if rank in generations.loop.ranks else member.failed_starts + is_new
        if generations.ranks_can_start_alone and member.failed_starts < _FAILED_STARTS_BEFORE_RESTART:
            self._rounds.replace(rank, wait_s)
        else:
            self._rounds.restart(now + wait_s)

    def _shut_out(self, member: Member, last: Trouble) -> None:
        member.is_shut_out = True
        self._rounds.halt(member)
        message = (
            f"node {member.name} keeps failing while the others do not, so it gets no more work until its "
            f"agent is restarted. The last fault: {last.message}"
        )
        self._ledger.emit("node_shut_out", self._generations.planner.step, node=member.name, message=message)
