"""Takes a snapshot in memory whenever all ranks vote for one, and loads one after a restart.

A rank holds the next snapshot back until its last is in both places. So while one buffer is overwritten, the
others of all ranks have one step in common.
"""

import bisect
import itertools
import time

import torch

from ...ops.ipc.messages import Address, Held, Plan, Position
from ...ops.ipc.rank_progress import Phase
from ...storage.checkpoint.manifest import Damaged
from ..checkpoint.restoring import load_together, report_restored
from ..checkpoint.snapshot import Poisoned
from ..distributed.group import Group
from ..distributed.votes import StepVotes
from ..runtime.link import Link
from ..state.state import State
from .budget import Budget
from .labels import label_of, reader_of
from .writer import SnapshotWriter


class MemorySnapshots:
    def __init__(self, state: State, link: Link, device: torch.device) -> None:
        assert link.memory
        self._link, self._memory, self._is_on_cpu = link, link.memory, device.type == "cpu"
        self._writer = SnapshotWriter(state, link.memory, device)
        self._budget: Budget | None = None
        self._has_room = True
        # The last one with its time, until all ranks have it. Then it becomes the newest.
        self._pending: tuple[Position, float] | None = None
        self._newest: tuple[Position, float] | None = None
        self._own_cost_s: float | None = None
        self._clocks = time.monotonic(), time.process_time()

    @property
    def newest(self) -> tuple[int, float] | None:
        """The step and the age of the last one that is whole."""
        return self._newest and (self._newest[0].step, time.monotonic() - self._newest[1])

    def forget(self) -> None:
        """The state has been replaced."""
        self._pending = self._newest = None

    def is_busy(self) -> bool:
        return not self._has_room or self._memory.is_sealing()

    def is_early(self) -> bool:
        if self._budget and self._own_cost_s is not None and not self.is_busy():
            self._budget.note_cost(self._own_cost_s, self._memory.take_seconds(), self._processor_share())
            self._own_cost_s = None
        return not (self._budget and self._budget.allows(time.monotonic()))

    def after_step(self, plan: Plan, position: Position, votes: StepVotes) -> None:
        if not self._budget:  # By now the optimizer has made its state.
            self._budget = Budget(self._writer.size(plan.rank, plan.world_size), time.monotonic())
        if self._pending and not votes.memory_is_busy:
            self._newest, self._pending = self._pending, None
            self._memory.keep = self._newest[0]
        if votes.memory_is_busy or votes.memory_is_early:
            return
        self._link.progress.show(Phase.SAVING)
        # On a busy machine, the wall clock would count the time of other processes.
        clock = time.thread_time if self._is_on_cpu else time.monotonic
        started, held = (
            clock(),
            Held(label_of("snapshot", position, plan, self._link, plan.world_size), plan.rank),
        )
        self._budget.spend(time.monotonic())
        self._memory.take_seconds()
        self._has_room = self._writer.write(held, _next_node(plan), clock)
        self._pending = (position, time.monotonic())
        self._own_cost_s = clock() - started - self._writer.set_up_s

    def _processor_share(self) -> float:
        """How much of a core training has used since the last call."""
        (wall, used), self._clocks = self._clocks, (time.monotonic(), time.process_time())
        return (self._clocks[1] - used) / (self._clocks[0] - wall) if self._is_on_cpu else 0


def load_snapshot(state: State, plan: Plan, link: Link, group: Group) -> None:
    assert plan.memory
    reader = reader_of(plan.memory, plan, link)
    load_together(state, lambda: state.read(reader, plan.rank), group)
    # Checking here spares every snapshot a pass over the state.
    if poisoned := max(group.gather(state.poisoned(), list[str])):
        raise Damaged(f"it has {Poisoned(poisoned)}")
    if plan.rank == 0:
        report_restored(state, plan, link, reader.rank_count)


def _next_node(plan: Plan) -> Address | None:
    if len(nodes := plan.memory_addresses) < 2:
        return None
    return nodes[(bisect.bisect(list(itertools.accumulate(plan.node_sizes)), plan.rank) + 1) % len(nodes)]
