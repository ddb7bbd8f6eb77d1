"""Handles nodes that join the job, leave it, or are removed from it."""

from ...ops.errors import ExitCode, OutlastError, RunInUse, UsageError
from ...storage.run.record import Peer
from ..control import inputs
from ..control.core import ControlCore
from ..control.inputs import TermPhase
from ..control.job_state import JobPhase
from ..control.run_state import RunState
from ..net.addresses import format_address
from ..net.protocol import End, Kill, Leaving, SitOut, Welcome
from ..settings import Settings
from .fault_handler import FaultHandler
from .members import Member, NodeState
from .membership import Membership
from .rounds import Rounds
from .takeover import Takeover


class NodeLifecycle:
    def __init__(
        self,
        settings: Settings,
        run_state: RunState,
        membership: Membership,
        core: ControlCore[Member],
        rounds: Rounds,
        fault_handler: FaultHandler,
        takeover: Takeover,
    ) -> None:
        self._settings, self._run_state, self._membership = settings, run_state, membership
        self._core, self._rounds, self._fault_handler = core, rounds, fault_handler
        self._takeover = takeover

    @property
    def has_taken_over(self) -> bool:
        return self._core.state.term is not TermPhase.TAKING_OVER

    def join(self, member: Member, now: float) -> None:
        join, core = member.join, self._core
        if not (member.shares_storage or self._settings.pool.endpoint):
            error = RunInUse(
                f"the run URL of node {member.name} is a copy of {self._run_state.run.store.url}, which is "
                "still training.\nTo make the copy a run of its own, run `outlast stop` on the copy first."
            )
            return self.refuse(member, error, now)
        member.send(Welcome(self._run_state.run.record.run_id))
        self._rounds.restarts = max(self._rounds.restarts, join.restarts)
        if not self._rounds.is_under_way:  # The start may have failed because of a node that is gone now.
            self._membership.world_sizes.forgive()
        self._membership.set_place(member, self._takeover.place_of(member.peer))
        if member.is_active:
            core.planner.take_over_at(join.step)
        if self.has_taken_over:
            self._keep_ranks_that_can_go_on([member])
        if member.is_active or not member.peer.port:
            return
        address = format_address(member.peer.host, member.peer.port)
        self._emit("node_joined", member, address=address, ranks=member.size)
        own = self._membership.own
        if own and join.arguments_digest != own.join.arguments_digest and not self._settings.pool.endpoint:
            message = f"node {member.name} gives the script other arguments than the coordinator's node does"
            self._emit("warning", member, message=message)

    def take_over(self, now: float) -> None:
        """Once the last term's nodes have rejoined or been lost, keeps their ranks or restarts them."""
        for peer in self._takeover.newly_lost(now):
            self._count_as_lost(peer)
        if not self._takeover.is_over:
            return
        self._core.apply(inputs.TermMoved(TermPhase.ACTIVE))
        membership, earlier = self._membership, self._run_state.run.earlier
        active = membership.active
        membership.record_placement()
        self._rounds.skips_last_call = bool(active)
        if not active:
            self._run_state.goodput.expect_steps()
        if all(member.join.can_go_on for member in active):
            self._keep_ranks_that_can_go_on(membership.members)
        elif earlier.keeps_ranks and len(active) == len(earlier.nodes) and _are_in_step(active):
            if all(member.join.has_left_loop for member in active):
                self._core.apply(inputs.LoopFinished())
            if any(member.leaving and not member.is_done for member in active):
                self._core.apply(inputs.RestartNeeded())
        else:
            self._rounds.restarts += not self._rounds.is_under_way  # The last term began this restart.
            self._rounds.restart(now)
        self._fault_handler.begin(now)

    def leave(self, member: Member, leaving: Leaving, now: float) -> None:
        core = self._core
        member.leaving, member.waits_until = leaving, now + leaving.wait_s
        if leaving.exit_code == ExitCode.PREEMPTED and not leaving.is_repeat:
            self._run_state.preempted(core.planner.step, leaving.reason, member.name)
        if not member.is_active:
            return
        self._run_state.goodput.lose_time_to(
            "preempted" if leaving.exit_code == ExitCode.PREEMPTED else "shutdown"
        )
        self._membership.record_placement()
        core.apply(inputs.Interrupt(leaving.step))
        needs_restart = not core.state.ranks_can_start_alone and bool(member.ranks) and not leaving.was_done
        if needs_restart and self.has_taken_over:
            core.apply(inputs.RestartNeeded())

    def release_leaving(self, now: float) -> None:
        """Releases a leaving node's ranks: a spare's at once, and an active node's at its deadline."""
        core = self._core
        for member in self._membership.members:
            state = core.state
            ranks = [rank for rank in member.ranks if rank in state.ranks]
            is_late = now >= member.waits_until
            if not (member.leaving and ranks):
                continue
            others_hold_state = core.state.ranks_can_start_alone and any(
                rank in state.ranks and rank.node.is_usable for rank in state.generation.ranks
            )
            if others_hold_state and (is_late or not member.is_active):
                core.release(member.ranks)
            if is_late:
                self._kill_busy_ranks(member, others_hold_state)

    def gone(self, member: Member, why: str, now: float) -> None:
        core = self._core
        core.planner.inventory.forget([member.memory])
        if member.is_active and not member.leaving:
            has_begun = (
                core.state.job is JobPhase.TRAINING
                or bool(core.state.generation.first_ready)
                or member.status.step > 0
            )
            step = core.planner.step if self._rounds.uses_trainer else member.status.step
            self._fault_handler.node_lost(
                member.name, why, step, has_begun and core.state.job is not JobPhase.HOLDING
            )
        else:
            self._emit("node_left", member)
        self._fault_handler.go_on_without(member, now)

    def deactivate_unreachable(self, now: float) -> None:
        for member in self._membership.find_cuts():
            why = "and another node cannot connect to each other, so it sits out until they can"
            if not member.is_active:
                self._emit("warning", member, message=f"node {member.name} {why}")
                continue
            self._fault_handler.node_lost(member.name, why, self._core.planner.step, was_training=False)
            if self._core.state.ranks_can_start_alone:
                # Its ranks are kept, like a spare's, because they may hold the only copy of the state.
                self._membership.deactivate(member)
                self._core.apply(inputs.NodesChanged())
                self._core.apply(inputs.Interrupt())
            else:
                self._fault_handler.go_on_without(member, now)

    def sit_out(self, member: Member, now: float) -> None:
        self._membership.dismiss(member, SitOut())
        why = "cannot write to storage while the others can, so it sits out until it can"
        self._fault_handler.node_lost(member.name, why, self._core.planner.step, was_training=False)
        self._fault_handler.go_on_without(member, now)

    def refuse(self, member: Member, error: OutlastError, now: float) -> None:
        self._emit("node_refused", member, message=str(error))
        self._membership.dismiss(member, End.of(error))
        self._fault_handler.go_on_without(member, now)

    def handle_fatal(self, member: Member, end: End, now: float) -> None:
        """Ends the job on an error that no restart can fix, or refuses the node if it may be to blame."""
        error, others = end.as_error(), [each for each in self._membership.usable if each is not member]
        assert error
        if member.is_active and self._rounds.try_another_size(str(error), now):
            return
        has_other_arguments = any(
            each.join.arguments_digest != member.join.arguments_digest for each in others
        )
        if not member.is_active or (has_other_arguments and not self._core.state.has_met):
            return self.refuse(member, error, now)
        is_newcomer = not member.has_trained and any(each.has_trained for each in others)
        # Or the others would wait for ever for a node that nobody starts.
        can_go_on = others and (member.join.is_replaced or self._membership.choose_from(others))
        if can_go_on and (is_newcomer or end.may_be_local):
            return self.refuse(member, error, now)
        error.may_be_local = False
        raise type(error)(f"on node {member.name}, {error}") if others else error

    def refuse_unshared_storage(self, member: Member, now: float) -> None:
        """Nodes that meet at a fixed address may have folders of their own, until a Trainer has to save."""
        error = UsageError(
            f"a Trainer saves from every node, but the run URL of {member.name} is not the coordinator's "
            "folder.\nGive all nodes one --run-url, in a bucket or on a shared file system."
        )
        self.handle_fatal(member, End.of(error), now)

    def refuse_mismatches(self, now: float) -> None:
        """Refuses a node whose Hello does not match the job. If all active nodes mismatch, the job fails."""
        state, mismatches = self._core.state, self._core.admission.mismatches
        for member, error in list(mismatches.items()):
            if all(each in mismatches for each in self._membership.active) and member.is_active:
                raise error
            if state.has_met or any(rank.node not in mismatches for rank in state.ranks):
                return self.refuse(member, error, now)

    def _count_as_lost(self, peer: Peer) -> None:
        planner, saved_step = self._core.planner, self._run_state.saved_step
        step = max(planner.step, self._run_state.run.earlier_progress.step)
        # With no survivor the step is unknown, so use the last checkpoint's to recognize a repeated loss.
        if self._rounds.uses_trainer and not self._membership.active:
            step, was_training = saved_step or 0, True
        else:
            was_training = step > (saved_step or 0)
        self._core.apply(inputs.NodesChanged())
        why = "did not come back to the new coordinator"
        last_seen = self._run_state.run.earlier_progress.tally.time
        self._fault_handler.node_lost(peer.name, why, step, was_training, last_seen)

    def _keep_ranks_that_can_go_on(self, members: list[Member]) -> None:
        core = self._core
        able = [member for member in members if member.state is NodeState.RUNNING and member.join.can_go_on]
        # These ranks prove that the script can start on one node while others train.
        if any(member.is_active or not self._rounds.is_under_way for member in able):
            core.apply(inputs.RanksMet())
            core.apply(inputs.NodesChanged())
        for member in members:
            if not (member in able and core.state.ranks_can_start_alone):
                self._rounds.halt(member)

    def _kill_busy_ranks(self, member: Member, others_hold_state: bool) -> None:
        core, state = self._core, self._core.state
        # During the final save every rank is needed, so only frozen ones are killed.
        is_saving = bool(state.plan and state.plan.exit_code and state.generation.ranks)
        if not is_saving:
            core.apply(inputs.Interrupt())
        can_save = others_hold_state or any(ready and ready.position for ready in state.ranks.values())
        for rank in member.ranks:
            if state.is_busy(rank) and (rank.number in member.status.frozen if is_saving else can_save):
                rank.has_failed = True
                member.send(Kill(rank.number))
                core.apply(inputs.RankLost(rank))

    def _emit(self, kind: str, member: Member, **details: object) -> None:
        self._run_state.emit(kind, self._core.planner.step, node=member.name, **details)


def _are_in_step(members: list[Member]) -> bool:
    """False if the last coordinator's order to start, or to finish a loop, has reached only some of them."""
    counts = {count for member in members for count in member.join.finished_loops}
    return all(member.ranks for member in members) and len(counts) == 1
