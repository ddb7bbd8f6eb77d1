"""Tracks the position of a rank's training state, and brings the state to the position that a plan names."""

import contextlib
from collections.abc import Iterator

from msgspec.structs import replace

from ...ops.ipc.messages import Plan, Position, Ready, Shard
from ...ops.schema.stored import Scores, Span
from ...storage.checkpoint.shards import copies_of
from ..checkpoint.restoring import restore, share_first_state
from ..checkpoint.transfer import receive_state, send_state
from ..data.feed import Assignment
from ..distributed.group import Group
from ..memory.snapshots import MemorySnapshots, load_snapshot
from ..runtime.link import Link
from ..runtime.startup import rank_and_world_size
from ..salvage.restart_point import RestartPoint
from ..salvage.salvager import Salvager, load_salvage
from ..state.state import State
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
        self._was_reloaded = False
        # Kept only where a restart or a rewind could use one.
        self.restart_point: RestartPoint | None = None
        self.salvager: Salvager | None = None
        self.snapshots: MemorySnapshots | None = None
        self._must_release = False

    @contextlib.contextmanager
    def in_loop(self, restart_together: bool) -> Iterator[None]:
        workload, link, state = self._workload, self._link, self._workload.state
        has_memory = restart_together and link.memory is not None
        is_salvaged = has_memory and _has_replicas(state)
        self.restart_point = self.salvager = None
        self.snapshots = (
            MemorySnapshots(state, link, workload.device) if has_memory and state.is_sharded else None
        )
        if is_salvaged or workload.rewinds:
            self.restart_point = RestartPoint(state, workload.device, is_salvaged, self._warn_of_size)
        if not (is_salvaged and self.restart_point):
            yield
            return
        self.salvager = Salvager(state, self.restart_point, link)
        with self.salvager.listening(workload.history.note_step):
            yield

    def shard_group(self, group: Group) -> Group | None:
        """The group, if the ranks hold different shards and so must save, load and check together."""
        return None if self._workload.strategy.shards == 1 else group

    def catch_up(self, plan: Plan, group: Group) -> None:
        """Loads or receives the plan's state. The old state stays usable until a transfer is complete."""
        state = self._workload.state
        self._was_reloaded |= bool(plan.checkpoint or plan.memory)
        self._must_release = True
        is_receiver = any(plan.rank in transfer.receivers for transfer in plan.transfers)
        if plan.memory:
            self._forget()
            load = load_salvage if plan.memory.label.source == "salvage" else load_snapshot
            load(state, plan, self._link, group)
        elif not is_receiver and (plan.checkpoint or self.position != plan.position):
            self._load(plan, self.shard_group(group))
        has_state = self._followed is not None
        for transfer in plan.transfers:
            if plan.rank == transfer.source:
                self.position, self._followed = plan.position, plan
                send_state(group, *state.encode())
            elif saved := receive_state(group, transfer.source, plan.rank in transfer.receivers, has_state):
                self._forget()
                state.load(saved)
        self.position, self._followed = plan.position, plan

    def take_reloaded(self) -> bool:
        """Whether a state from storage or memory has replaced the rank's own since the last call."""
        was_reloaded, self._was_reloaded = self._was_reloaded, False
        return was_reloaded

    def begin_training(self, plan: Plan, group: Group) -> None:
        if self.restart_point:
            self.restart_point.drop()
            if self.salvager:
                self.salvager.follow(plan, group)
            self.restart_point.start(plan.position, group)

    def invalidate(self) -> None:
        """Clears `position` before the state changes, so that an error's partial state is never used."""
        self.position = None
        if self.restart_point:
            self.restart_point.drop()

    def keep(self, position: Position) -> None:
        """Makes the present state the restart point."""
        if self.restart_point:
            self.restart_point.keep(position)
        if self.salvager:
            self.salvager.hold_if_wanted()

    def rewind(self, group: Group | None) -> None:
        """Undoes a step that failed before its update. With `group`, on all its ranks or on none."""
        is_intact = bool(self.position and self.restart_point and self.restart_point.put_back())
        if not all(group.gather(is_intact, bool) if group else [is_intact]):
            self.invalidate()

    def mark_updated(self, plan: Plan, work: Assignment) -> Position:
        self.position, self.applied = position_after(plan, work), work.batch
        return self.position

    def end_step(self) -> None:
        """Call it on all ranks, after `mark_updated`."""
        if self.restart_point and self.position and self._workload.defers_update:
            self.keep(self.position)
            self.restart_point.exchange_extra()
        if self._must_release and self.salvager and not self.snapshots and (memory := self._link.memory):
            self._must_release, memory.keep = False, None
            memory.release()

    def begin_step(self) -> None:
        point = self.restart_point
        if not self._workload.defers_update:
            self.position = None
        elif point and self.position and not point.is_intact(thorough=False):
            self.keep(self.position)  # The loop's body has changed the weights.

    def mark_validated(self, plan: Plan, before: Position, scores: Scores) -> None:
        self.position = replace(before, made_in=(plan.term, plan.generation), validated=True, scores=scores)
        if self._workload.rewinds or (self.salvager and self.salvager.plan == plan):
            self.keep(self.position)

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

    def _forget(self) -> None:
        self.invalidate()
        self.applied = None
        if self.snapshots:
            self.snapshots.forget()

    def _warn_of_size(self, reason: str) -> None:
        self._link.warn(f"a fault will go back to the last checkpoint, not the last step, because {reason}")

    def _load(self, plan: Plan, shard_group: Group | None) -> None:
        self._forget()
        if plan.checkpoint:
            return restore(self._workload.state, plan, self._link, shard_group)
        if not plan.position.step:  # Else it goes on in a new phase, from the state that it has.
            self._workload.initialize()
        if shard_group:
            share_first_state(self._workload.state, shard_group)


def _has_replicas(state: State) -> bool:
    """Whether some other rank holds all that a killed rank did, but for its small state of its own."""
    world_size = rank_and_world_size()[1]
    return not state.is_divided and all(
        copies_of(each, world_size) > 1 for each in state.sharded_parameters()
    )


def position_after(plan: Plan, work: Assignment) -> Position:
    return Position(plan.position.timeline, work.step, work.batch.end, (plan.term, plan.generation))
