"""Takes snapshots between steps, or overlapped with the next step, and hands them over for upload."""

from typing import Any

from ...ops.ipc.messages import Plan, Position
from ...ops.ipc.rank_progress import Phase
from ..distributed.group import Group
from ..distributed.votes import StepVotes
from ..runtime.link import Link
from .cadence import Cadence
from .overlap import Overlap
from .snapshot import Snapshotter


class Saver:
    """Takes the snapshots of one plan. `shard_group` is given if the ranks hold different shards."""

    def __init__(
        self,
        snapshotter: Snapshotter,
        overlap: Overlap | None,
        cadence: Cadence,
        plan: Plan,
        shard_group: Group | None,
        link: Link,
    ) -> None:
        self._snapshotter, self._overlap, self._cadence = snapshotter, overlap, cadence
        self._plan, self._shard_group, self._link = plan, shard_group, link
        # A snapshot to copy during the next step. If no step follows, the next plan requests it again.
        self._deferred: Position | None = None

    def save(self, position: Position, incident: Any = None) -> None:
        self._link.progress.show(Phase.SAVING)
        with self._cadence.stalling():
            self._link.hand_over(self._snapshotter.take(self._plan, position, self._shard_group, incident))

    def save_if_owed(self, position: Position) -> None:
        if self._cadence.admits(position.step, self._plan.uploading, requested=False):
            self.save(position)

    def before_step(self) -> None:
        if self._overlap:
            self._overlap.before_step()
        position, self._deferred = self._deferred, None
        if position:
            self._link.progress.show(Phase.SAVING)
            with self._cadence.stalling():
                self._snapshotter.begin(self._plan, position)
            self._link.progress.show(Phase.LOADING)

    def before_update(self, step: int) -> bool:
        """Finishes any overlapped copy. True if the slot is too busy for a snapshot after this step."""
        if self._overlap:
            self._overlap.before_update()
        if self._snapshotter.is_copying:
            self._link.progress.show(Phase.SAVING)
            with self._cadence.stalling():
                self._link.hand_over(self._snapshotter.finish())
        return self._cadence.is_busy(step)

    def after_step(self, position: Position, votes: StepVotes) -> None:
        if not self._cadence.admits(position.step, votes.hold_snapshot, votes.save):
            return
        # A replayed step is saved at once, because the next step may be the one that failed before.
        is_new = position.step > self._plan.furthest_step
        has_time = not self._cadence.is_due(position.step + 1)
        if self._overlap and self._overlap.is_safe_and_useful and is_new and has_time:
            # The copy starts later, because the loop's body may swap the weights, as `Ema.applied` does.
            self._deferred = position
            self._link.claim_slot(position.step)
        else:
            self.save(position)

    def take_stall_s(self) -> float:
        return self._cadence.take_stall_s()
