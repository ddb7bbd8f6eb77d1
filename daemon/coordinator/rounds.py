"""Decides when ranks start: all together in a round, or one node at a time while others train."""

from msgspec.structs import replace

from ..control import inputs
from ..control.core import ControlCore
from ..control.job_state import JobPhase
from ..control.run_state import RunState
from ..net.protocol import Halt, Replace, Start
from ..settings import Pool
from .members import Member, NodeState, RemoteRank
from .membership import Membership
from .node_placement import is_complete

# The job waits at most this many last-call periods for a slow node before it grows without it.
_LAST_CALLS_FOR_A_SLOW_START = 5


class Rounds:
    def __init__(
        self, pool: Pool, membership: Membership, core: ControlCore[Member], run_state: RunState
    ) -> None:
        self.restarts = 0
        # Only the first round waits for further nodes.
        self.skips_last_call = False
        self.has_started = False
        self._pool = pool
        self._membership = membership
        self._core = core
        self._run_state = run_state
        self._start_at = 0.0
        # The world size of the last round, until its ranks are halted.
        self._started_size = 0
        self._could_grow_since: float | None = None

    @property
    def uses_trainer(self) -> bool:
        return bool(self._run_state.hello or self._run_state.run.record.all_checkpoints())

    @property
    def is_under_way(self) -> bool:
        return self._core.state.has_met or any(m.state is NodeState.RUNNING for m in self._membership.active)

    @property
    def is_complete(self) -> bool:
        active = self._membership.active
        return (
            any(each.is_usable for each in active)
            and all(each.is_done for each in active)
            and not self._core.state.must_restart
        )

    def restart(self, start_at: float) -> None:
        """Halts all ranks, and starts them again when they are gone."""
        if self.is_under_way:
            self.restarts += 1
        for member in self._membership.members:
            self.halt(member)
        self._core.start_over()
        self._start_at, self._started_size = start_at, 0

    def try_another_size(self, reason: str, now: float) -> bool:
        """Call it when the script has raised. True if the round's world size is taken for the cause."""
        size, state = self._started_size, self._core.state
        if (
            not size
            or state.has_met
            or state.is_after_loop
            or not self._membership.world_sizes.rule_out(size)
        ):
            return False
        message = f"the script does not start on {size} ranks, so the job leaves that size out: {reason}"
        self._run_state.emit("warning", self._core.planner.step, message=message)
        self.restart(now)
        return True

    def halt(self, member: Member) -> None:
        if member.state is NodeState.RUNNING:
            for rank in member.ranks:
                self._core.apply(inputs.RankLost(rank))
            member.state = NodeState.HALTING
            member.ranks = []
            member.status = replace(member.status, stuck=None)
            member.send(Halt(for_good=member.is_shut_out))

    def replace(self, rank: RemoteRank, wait_s: float) -> None:
        self.restarts += 1
        self._core.apply(inputs.RankLost(rank))
        rank.node.ranks[rank.number] = RemoteRank(rank.node, rank.number)
        rank.node.send(Replace(rank.number, wait_s, self.restarts))

    def advance(self, now: float) -> None:
        core = self._core
        if core.state.has_met and self._started_size:
            self._membership.world_sizes.note_start(self._started_size)
        if core.state.ranks_can_start_alone:
            self._start_late()
        elif not self.is_under_way:
            self._start_together(now)
        elif self._core.state.must_restart:
            has_left = not any(
                rank.is_alive for each in self._membership.active if each.leaving for rank in each.ranks
            )
            state = core.state
            if has_left and (state.job is JobPhase.HOLDING or not (state.has_met and state.ranks)):
                self.restart(now)
        else:
            for spare in self._membership.members:
                if not spare.is_active:
                    self.halt(spare)  # The loop has ended without this spare.

    def consider_growing(self, now: float) -> None:
        core, membership = self._core, self._membership
        candidates = membership.usable
        if core.state.ranks_can_start_alone:
            candidates = [
                member for member in candidates if member.is_active or is_complete(core.state, member)
            ]
        if all(member.is_active for member in membership.choose_from(candidates)) or not self.is_under_way:
            self._could_grow_since = None
            return self._announce_spares(candidates)
        self._could_grow_since = self._could_grow_since or now
        may_wait = now - self._could_grow_since < _LAST_CALLS_FOR_A_SLOW_START * self._pool.last_call_s
        if may_wait and self._expects_more(candidates, now):
            return
        if core.state.has_met:
            if core.state.restart_together:
                core.apply(inputs.RestartNeeded())
            core.apply(inputs.InterruptSoon())
        elif not self.uses_trainer and all(
            rank.is_alive for each in membership.active for rank in each.ranks
        ):
            self.restart(now)

    def _announce_spares(self, candidates: list[Member]) -> None:
        is_full = self.is_under_way and bool(self._membership.choose_from(candidates))
        for member in candidates:
            if is_full and not member.is_active and not member.is_known_as_spare:
                self._run_state.emit("spare", self._core.planner.step, node=member.name)
            member.is_known_as_spare = is_full and not member.is_active

    def _expects_more(self, candidates: list[Member], now: float) -> bool:
        usable = self._membership.usable
        is_last_call = now < max(member.joined_at for member in usable) + self._pool.last_call_s
        return len(candidates) < self._pool.max_nodes and (is_last_call or len(candidates) < len(usable))

    def _start_together(self, now: float) -> None:
        usable = self._membership.usable
        chosen = self._membership.choose_from(usable)
        # A finished run may run the code after its loop with fewer nodes than the `--nnodes` minimum.
        if not chosen and self._run_state.saved_step in self._run_state.run.record.ended.values():
            chosen = usable[: self._pool.max_nodes] if usable and not self._expects_more(usable, now) else []
        if not chosen or now < self._start_at or any(member.state is not NodeState.IDLE for member in chosen):
            return
        if self.uses_trainer and any(each.state is NodeState.HALTING and each.has_run for each in usable):
            return  # A node that is not chosen may still hold a shard, and has yet to say so.
        if not self.skips_last_call and self._expects_more(usable, now):
            return
        chosen.sort(key=lambda member: member.join.node_rank or 0)
        self._membership.place(chosen, self._core.planner.step)
        self.skips_last_call, self._started_size = True, sum(member.size for member in chosen)
        for place, member in enumerate(chosen):
            self._start(member, chosen[:place], chosen, chosen[0].store)

    def _start_late(self) -> None:
        """Spares start too, so that they are ready when they are needed."""
        for member in self._membership.usable:
            if member.state is NodeState.IDLE:
                others = [each for each in self._membership.members if each.state is NodeState.RUNNING]
                self._start(member, others, [*others, member], None)

    def _start(
        self, member: Member, before: list[Member], world: list[Member], store: tuple[str, int] | None
    ) -> None:
        member.run()
        self.has_started = True
        start = Start(
            group_rank=len(before),
            nodes=len(world),
            first_rank=sum(each.size for each in before),
            world_size=sum(each.size for each in world),
            restarts=self.restarts,
            store=store,
            fixed_settings=self._run_state.run.record.fixed_settings(),
        )
        member.send(start)
