"""Handles a failed rank or node: continue without it, replace it, shut it out, or restart all ranks."""

from ...ops.ipc.messages import Fault
from ..control import inputs
from ..control.core import ControlCore
from ..control.fault_policy import RESTART_BACKOFF
from ..control.run_state import RunState
from ..health.peer_errors import blames_a_peer
from .members import Member, RemoteRank
from .membership import Membership
from .quarantine import FAILURES_TO_SHUT_OUT, FailureTracker
from .rounds import Rounds

_WAIT_FOR_ROOT_CAUSE_S = 1.0
_FAILED_STARTS_BEFORE_RESTART = 3


class FaultHandler:
    def __init__(
        self, membership: Membership, core: ControlCore[Member], rounds: Rounds, run_state: RunState
    ) -> None:
        self._membership = membership
        self._core = core
        self._rounds = rounds
        self._run_state = run_state
        self._failures = FailureTracker(run_state.saved_step)
        self._peer_error: tuple[RemoteRank, Fault, float] | None = None
        # The last fault's generation, and the ranks alive then, whose failures count as the same fault.
        self._last_fault: tuple[int, set[RemoteRank]] = (-1, set())
        # Failures are deferred until the last term's nodes have rejoined or been lost. None after that.
        self._deferred: list[tuple[RemoteRank, Fault]] | None = []
        # Nodes that are lost together are counted once.
        self._last_loss: tuple[int, int] | None = None

    def begin(self, now: float) -> None:
        deferred, self._deferred = self._deferred or [], None
        for rank, fault in deferred:
            if self._is_current(rank):
                self.rank_failed(rank, fault, now)

    def rank_failed(self, rank: RemoteRank, fault: Fault, now: float) -> None:
        member, rank.has_failed = rank.node, True
        if self._deferred is not None:
            self._deferred.append((rank, fault))
            self._core.apply(inputs.RankLost(rank))
        elif member.leaving or self._is_being_left():
            self._core.apply(inputs.RankLost(rank))
        elif not member.is_active:
            self._spare_failed(rank, fault)
        elif blames_a_peer(fault) and not self._core.state.ranks_can_start_alone and self._living():
            self._peer_error = self._peer_error or (rank, fault, now + _WAIT_FOR_ROOT_CAUSE_S)
        elif blames_a_peer(fault) and self._peer_error and self._membership.members == [member]:
            self._recover(*self._peer_error[:2], now)
        elif not (blames_a_peer(fault) and self._peer_error):
            self._recover(rank, fault, now)

    def node_lost(
        self, name: str, why: str, step: int, was_training: bool, last_seen: float | None = None
    ) -> None:
        moment = (self._rounds.restarts, self._core.planner.generation)
        is_first, self._last_loss = self._last_loss != moment, moment
        fault = Fault(kind="node_lost", step=step + 1, node=name, message=f"node {name} {why}")
        self._run_state.fault(fault, spend=is_first and was_training, last_seen=last_seen)

    def go_on_without(self, member: Member, now: float) -> None:
        was_needed = member.is_active and bool(member.ranks) and not member.is_done and self._deferred is None
        self._core.lose_node(member, member.ranks)
        if member.is_active:
            self._membership.deactivate(member)
        if (
            was_needed
            and not self._core.state.ranks_can_start_alone
            and not self._is_saving_to_restart(member)
        ):
            self._rounds.restart(now)

    def advance(self, now: float) -> None:
        if self._peer_error and (not self._is_current(self._peer_error[0]) or self._is_being_left()):
            self._peer_error = None  # The root cause has been found, and all ranks will restart.
        if self._peer_error and now >= self._peer_error[2]:
            self._recover(*self._peer_error[:2], now)

    def _is_current(self, rank: RemoteRank) -> bool:
        return rank in rank.node.ranks and rank.node in self._membership.members

    def _is_being_left(self) -> bool:
        """Whether the ranks depend on a node that is leaving, so that their failures are expected."""
        return self._core.state.must_restart and any(member.leaving for member in self._membership.active)

    def _holds_the_only_state(self, failed: RemoteRank) -> bool:
        state = self._core.state
        holders = {rank.node for rank in state.generation.ranks if rank in state.ranks and rank is not failed}
        return holders == {failed.node} and state.ranks_can_start_alone

    def _is_saving_to_restart(self, member: Member) -> bool:
        return bool(member.leaving and self._core.state.has_met) and not self._may_block_peers(member)

    def _may_block_peers(self, member: Member) -> bool:
        """Whether other ranks may be waiting for this node's, in a collective that they cannot leave."""
        state, hello = self._core.state, self._run_state.hello
        ranks = state.generation.ranks
        return (
            bool(hello and not hello.can_abandon_step)
            and any(rank.node is member for rank in ranks)
            and any(map(state.is_busy, ranks))
        )

    def _living(self) -> set[RemoteRank]:
        return {rank for member in self._membership.active for rank in member.ranks if rank.is_alive}

    def _spare_failed(self, rank: RemoteRank, fault: Fault) -> None:
        """A spare's failure is only a warning, because the job does not depend on that node."""
        member = rank.node
        member.failed_starts += 1
        message = f"on a node that is not training, {fault.message}"
        step = self._core.planner.step
        self._run_state.emit("warning", step, node=member.name, message=message, traceback=fault.traceback)
        if fault.is_node_broken or member.failed_starts >= FAILURES_TO_SHUT_OUT * member.size:
            self._shut_out(member, fault)
        else:
            self._rounds.replace(rank, RESTART_BACKOFF.delay_s(member.failed_starts // member.size))

    def _recover(self, rank: RemoteRank, fault: Fault, now: float) -> None:
        self._peer_error = None
        has_raised = fault.kind == "crash" and fault.traceback and not fault.is_node_broken
        if has_raised and self._rounds.try_another_size(fault.message, now):
            return
        member, core = rank.node, self._core
        generation = core.planner.generation
        is_new = not (self._last_fault[0] == generation and rank in self._last_fault[1])
        if is_new:
            self._last_fault = (generation, self._living())
            self._failures.add(member.peer.id, fault.step, self._run_state.saved_step)
        else:
            self._failures.add_concurrent(member.peer.id)
        others = [each for each in self._membership.surely_usable if each is not member]
        is_bad = fault.kind != "oom" and self._failures.fails_alone(member.peer.id)
        is_shut_out = fault.is_node_broken or (
            is_bad and bool(self._membership.choose_from(others)) and not self._holds_the_only_state(rank)
        )
        self._run_state.fault(fault, spend=is_new and not is_shut_out, is_in_loop=rank in core.state.ranks)
        if is_shut_out:
            member.is_shut_out = True
            self.go_on_without(member, now)
            return self._shut_out(member, fault)

        wait_s = RESTART_BACKOFF.delay_s(self._failures.repeats)
        # A replacement that keeps failing before the loop may need its peers to start with it.
        member.failed_starts = 0 if rank in core.state.ranks else member.failed_starts + is_new
        if core.state.ranks_can_start_alone and member.failed_starts < _FAILED_STARTS_BEFORE_RESTART:
            self._rounds.replace(rank, wait_s)
        else:
            self._rounds.restart(now + wait_s)

    def _shut_out(self, member: Member, last: Fault) -> None:
        member.is_shut_out = True
        self._rounds.halt(member)
        why = "cannot train" if last.is_node_broken else "keeps failing while the others do not"
        message = (
            f"node {member.name} {why}, so it gets no more work until its "
            f"agent is restarted. The last fault: {last.message}"
        )
        self._run_state.emit("node_shut_out", self._core.planner.step, node=member.name, message=message)
