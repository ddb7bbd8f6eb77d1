"""Decides when ranks are started: all together in a round, or a node at a time beside those that train."""

from msgspec.structs import replace

from ..control.run_state import Ledger
from ..net.protocol import Halt, Replace, Start
from ..settings import Pool
from .generations import Generations
from .members import Member, RemoteRank, Stage
from .membership import Roster

# A node that is slow to start keeps those that came with it waiting for this many last calls at most.
_LAST_CALLS_FOR_A_SLOW_START = 5


class Rounds:
    def __init__(self, pool: Pool, roster: Roster, generations: Generations, ledger: Ledger) -> None:
        self.restarts = 0
        # Only the first round waits for further nodes.
        self.skips_last_call = False
        self.has_started = False
        self._pool, self._roster, self._generations, self._ledger = pool, roster, generations, ledger
        self._start_at = 0.0
        self._could_grow_since: float | None = None

    @property
    def uses_trainer(self) -> bool:
        return bool(self._ledger.hello or self._ledger.run.record.identity)

    @property
    def is_under_way(self) -> bool:
        return self._generations.loop.has_met or any(m.stage is Stage.RUNNING for m in self._roster.seated)

    @property
    def is_broken(self) -> bool:
        """The nodes are changing under ranks that cannot live through that."""
        return self._generations.must_save_and_hold

    @property
    def is_complete(self) -> bool:
        seated = self._roster.seated
        return (
            any(each.is_usable for each in seated)
            and all(each.is_done for each in seated)
            and not self.is_broken
        )

    def restart(self, start_at: float) -> None:
        """Halts all ranks, and starts them again when they are gone."""
        if self.is_under_way:
            self.restarts += 1
        for member in self._roster.members:
            self.halt(member)
        self._generations.start_over()
        self._start_at = start_at

    def halt(self, member: Member) -> None:
        if member.stage is Stage.RUNNING:
            for rank in member.ranks:
                self._generations.loop.lose(rank)
            member.stage, member.ranks, member.pulse = Stage.HALTING, [], replace(member.pulse, stuck=None)
            member.send(Halt(for_good=member.is_shut_out))

    def replace(self, rank: RemoteRank, wait_s: float) -> None:
        self.restarts += 1
        self._generations.loop.lose(rank)
        rank.member.ranks[rank.number] = RemoteRank(rank.member, rank.number)
        rank.member.send(Replace(rank.number, wait_s, self.restarts))

    def advance(self, now: float) -> None:
        generations = self._generations
        if generations.ranks_can_start_alone:
            self._start_late()
        elif not self.is_under_way:
            self._start_together(now)
        elif self.is_broken:
            has_left = not any(
                rank.is_alive for each in self._roster.seated if each.leaving for rank in each.ranks
            )
            loop = generations.loop
            if has_left and (generations.is_holding or not (loop.has_met and loop.ranks)):
                self.restart(now)
        else:
            for spare in self._roster.members:
                if not spare.is_seated:
                    self.halt(spare)  # The loop has ended without it.

    def consider_growing(self, now: float) -> None:
        generations, roster = self._generations, self._roster
        candidates = roster.usable
        if generations.ranks_can_start_alone:
            candidates = [
                member for member in candidates if member.is_seated or generations.is_complete(member)
            ]
        if all(member.is_seated for member in roster.choose_from(candidates)) or not self.is_under_way:
            self._could_grow_since = None
            return self._announce_spares(candidates)
        self._could_grow_since = self._could_grow_since or now
        is_patient = now - self._could_grow_since < _LAST_CALLS_FOR_A_SLOW_START * self._pool.last_call_s
        if is_patient and self._expects_more(candidates, now):
            return
        if generations.loop.has_met:
            generations.must_save_and_hold |= generations.loop.is_lockstep
            generations.loop.regroup_soon()
        elif not self.uses_trainer and all(rank.is_alive for each in roster.seated for rank in each.ranks):
            self.restart(now)

    def _announce_spares(self, candidates: list[Member]) -> None:
        is_full = self.is_under_way and bool(self._roster.choose_from(candidates))
        for member in candidates:
            if is_full and not member.is_seated and not member.is_known_as_spare:
                self._ledger.emit("spare", self._generations.planner.step, node=member.name)
            member.is_known_as_spare = is_full and not member.is_seated

    def _expects_more(self, candidates: list[Member], now: float) -> bool:
        usable = self._roster.usable
        is_last_call = now < max(member.joined_at for member in usable) + self._pool.last_call_s
        return len(candidates) < self._pool.max_nodes and (is_last_call or len(candidates) < len(usable))

    def _start_together(self, now: float) -> None:
        usable = self._roster.usable
        chosen = self._roster.choose_from(usable)
        # A run that is at its end needs no MIN to restore, and to run the code after its loop.
        if not chosen and self._ledger.saved_step in self._ledger.run.record.ended.values():
            chosen = usable[: self._pool.max_nodes] if usable and not self._expects_more(usable, now) else []
        if not chosen or now < self._start_at or any(member.stage is not Stage.IDLE for member in chosen):
            return
        if not self.skips_last_call and self._expects_more(usable, now):
            return
        chosen.sort(key=lambda member: member.join.node_rank or 0)
        self._roster.seat(chosen, self._generations.planner.step)
        self.skips_last_call = True
        for place, member in enumerate(chosen):
            self._start(member, chosen[:place], chosen, chosen[0].store)

    def _start_late(self) -> None:
        """Spares start too, so that they are ready when they are needed."""
        for member in self._roster.usable:
            if member.stage is Stage.IDLE:
                others = [each for each in self._roster.members if each.stage is Stage.RUNNING]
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
        )
        member.send(start)
