"""Tracks the position of a rank's training state, and brings the state to the position that a plan names."""

from msgspec.structs import replace

from ...ops.ipc.messages import Plan, Position, Ready, Shard
from ...ops.schema.stored import Scores, Span
from ..checkpoint.restoring import restore, share_first_state
from ..checkpoint.transfer import receive_state, send_state
from ..data.feed import Assignment
from ..distributed.group import Group
from ..runtime.link import Link
from .workload import Workload


class LocalState:
    def __init__(self, workload: Workload, link: Link) -> None:
        # None while this rank has no state, or is part-way through changing it.
        self.position: Position | None = None
        # The data of the last update, unless the state has been loaded since.
        self.applied: Span | None = None
        self._workload, self._link = workload, link
        # The last plan that this rank caught up with.
        self._followed: Plan | None = None

    def shard_group(self, group: Group) -> Group | None:
        """The group, if the ranks hold different shards and so must save, load and check together."""
        return None if self._workload.strategy.shards == 1 else group

    def catch_up(self, plan: Plan, group: Group) -> None:
        """Loads or receives the plan's state. The old state stays usable until a transfer is complete."""
        state = self._workload.state
        is_receiver = any(plan.rank in transfer.receivers for transfer in plan.transfers)
        if not is_receiver and (plan.checkpoint or self.position != plan.position):
            self._load(plan, self.shard_group(group))
        for transfer in plan.transfers:
            if plan.rank == transfer.source:
                self.position, self._followed = plan.position, plan
                send_state(group, state)
            elif saved := receive_state(group, transfer.source, keep=plan.rank in transfer.receivers):
                self.position = self.applied = None
                state.load(saved)
        self.position, self._followed = plan.position, plan

    def invalidate(self) -> None:
        """Clears `position` before the state changes, so that an error's partial state is never used."""
        self.position = None

    def mark_updated(self, plan: Plan, work: Assignment) -> Position:
        made_in = (plan.term, plan.generation)
        self.position = Position(plan.position.timeline, work.step, work.batch.end, made_in)
        self.applied = work.batch
        return self.position

    def mark_validated(self, plan: Plan, before: Position, scores: Scores) -> None:
        self.position = replace(before, made_in=(plan.term, plan.generation), validated=True, scores=scores)

    def poisoned(self, group: Group) -> list[str]:
        """The names of the tensors that are newly non-finite, in any shard."""
        own = self._workload.state.poisoned()
        by_rank = group.gather(own, list[str]) if self.shard_group(group) else [own]
        return list(dict.fromkeys(name for names in by_rank for name in names))

    def ready(self, served_step: int) -> Ready:
        plan = self._followed
        return Ready(
            position=self.position,
            served_step=served_step,
            skips=plan.skips if plan else (),
            splits=plan.splits if plan else (),
            shard=self._workload.strategy.shard(plan.rank, plan.world_size) if plan else Shard(),
        )

    def _load(self, plan: Plan, shard_group: Group | None) -> None:
        self.position = self.applied = None
        if plan.checkpoint:
            return restore(self._workload.state, plan, self._link, shard_group)
        if not plan.position.step:  # Else it goes on in a new phase, from the state that it has.
            self._workload.initialize()
        if shard_group:
            share_first_state(self._workload.state, shard_group)
