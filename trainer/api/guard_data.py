"""The three kinds of data that a Guard can have: none, a Batches, or a loader of the script's own."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from ...ops.errors import UsageError
from ...ops.ipc.messages import Plan
from ...ops.ipc.rank_progress import Phase
from ...ops.schema.stored import Span
from ...storage.run.weights import ABOUT
from ..common.results import require_count
from ..common.seeding import Purpose, derive, keeping_generators, seed_all
from ..core.phases import coming_phase, recorded_layout
from ..data.batches import Batches, identity_of
from ..data.feed import Assignment, Feed, assignments
from ..data.streams import Mark
from ..data.target import Target
from ..distributed.group import Group
from ..distributed.mesh import Mesh
from ..loaders.feed import LoaderFeed, Piece, Reading
from ..runtime.link import Link
from ..runtime.startup import rank_and_world_size, run_seed


class GuardData:
    """That of a Guard with no data. Its cursor counts attempts."""

    warning: str | None = None
    # None if the loop cannot take smaller micro-batches.
    micro_size: int | None = None
    # The rows of a full step, over all ranks.
    global_size = 0

    def __init__(self) -> None:
        self.identity: dict[str, str] = {}
        # What it adds to the State.
        self.parts: dict[str, Any] = {}
        self.extras: dict[str, Any] = {}
        self.own_extras: dict[str, Any] = {}

    def target(self, steps: int | None, epochs: int | None) -> Target:
        return Target.of(None, steps, epochs)

    def assignments(self, plan: Plan, target: Target, group: Group) -> Iterator[Assignment]:
        # Skipping an attempt gives the step other random numbers.
        spans = (Span(cursor, cursor + 1) for cursor in itertools.count(plan.position.cursor))
        kept = (span for span in spans if not span.overlaps(plan.skips))
        return (
            Assignment(step, span, [], range(0)) for step, span in enumerate(kept, plan.position.step + 1)
        )

    def begin_step(self, work: Assignment, world_size: int) -> None:
        pass

    def factors(self) -> list[float]:
        """What to multiply the mean loss of each of this rank's micro-batches by."""
        raise UsageError("this Guard has no data.\nGive it data=loader, or data=Batches(...).")

    def fetch(self, number: int) -> Any:
        raise NotImplementedError

    def samples_in(self, work: Assignment) -> int | None:
        return None

    def take_marks(self) -> list[Mark]:
        """What this rank has read of a stream, for `commit` on all ranks."""
        return []

    def commit(self, marks: list[Mark]) -> None:
        pass

    def close(self) -> None:
        pass


class BatchesData(GuardData):
    def __init__(self, data: Batches, device: torch.device) -> None:
        super().__init__()
        self._data, self._device, self._seed = data, device, run_seed()
        self._feed = feed = Feed(data, self._seed, device)
        self.identity, self.warning = identity_of(data), feed.stream and feed.stream.warning
        self.extras = {f"{ABOUT}-stream": feed.stream} if feed.stream else {}
        # A loop that set no micro_size cannot handle micro-batches, so an OOM must not split its batch.
        self.micro_size = data.micro_size if data.has_micro_size else None
        self.global_size = data.size

    def target(self, steps: int | None, epochs: int | None) -> Target:
        return Target.of(self._data, steps, epochs)

    def assignments(self, plan: Plan, target: Target, group: Group) -> Iterator[Assignment]:
        evenly = not self._data.has_micro_size
        self._feed.follow(plan, target.end_cursor, evenly)
        return assignments(self._data, self._seed, plan, target.end_cursor, evenly)

    def begin_step(self, work: Assignment, world_size: int) -> None:
        self._work, self._world_size, self._turns = work, world_size, work.turns(world_size)
        # The number of the micro-batch that was read last, and its data.
        self._fetched: tuple[int, Any] = (-1, None)

    def factors(self) -> list[float]:
        size = self._work.batch.end - self._work.batch.start
        return [
            0.0 if leaf is None else (span.end - span.start) / size * self._world_size
            for leaf, span in self._turns
        ]

    def fetch(self, number: int) -> Any:
        if number != self._fetched[0]:
            # Reading reseeds the RNGs for each sample, which must not affect the step's random numbers.
            with keeping_generators(self._device):
                leaf, span = self._turns[number]
                self._fetched = (number, self._feed.get(span, is_expected=leaf is not None))
        return self._fetched[1]

    def samples_in(self, work: Assignment) -> int:
        return work.batch.end - work.batch.start

    def take_marks(self) -> list[Mark]:
        self._fetched = (-1, None)
        return self._feed.take_marks()

    def commit(self, marks: list[Mark]) -> None:
        self._feed.commit(marks)

    def close(self) -> None:
        self._feed.close()


class LoaderData(GuardData):
    """Its cursor counts each global batch as full, the last of an epoch too."""

    def __init__(self, loader: Any, accumulate: int | None, link: Link) -> None:
        super().__init__()
        reading = Reading(accumulate, _set_epoch, is_eager=True)
        recorded = recorded_layout(link, coming_phase(link))
        self._feed = feed = LoaderFeed(loader, reading, *rank_and_world_size(), recorded, link)
        self.identity, self.parts, self.own_extras = feed.identity, feed.parts, feed.own_extras
        self.warning, self.micro_size = feed.warning, feed.micro_size
        self.global_size = feed.layout.global_size
        self._link, self._seed = link, run_seed()
        self._pieces: list[Piece] = []

    def target(self, steps: int | None, epochs: int | None) -> Target:
        if self._feed.epoch < 0:
            self._feed.commit()  # A rollback to step 0 needs the sampler's first generator.
        length, count = self._feed.length, self._feed.layout.accumulate
        is_known = length is not None and self._feed.layout.rows
        return Target.of_loader(-(-length // count) if length and is_known else None, steps, epochs)

    def assignments(self, plan: Plan, target: Target, group: Group) -> Iterator[Assignment]:
        self._feed.follow(plan, group)
        return self._assignments(plan, target)

    def begin_step(self, work: Assignment, world_size: int) -> None:
        self._world_size = world_size
        self._feed.commit()

    def factors(self) -> list[float]:
        return [piece.portion / self._feed.batches_in_step * self._world_size for piece in self._pieces]

    def fetch(self, number: int) -> Any:
        return self._pieces[number].batch

    def samples_in(self, work: Assignment) -> int | None:
        return work.batch.end - work.batch.start if self._feed.layout.batch_size else None

    def close(self) -> None:
        self._pieces = []
        self._feed.close()

    def _assignments(self, plan: Plan, target: Target) -> Iterator[Assignment]:
        size, step = self._feed.layout.global_size, plan.position.step + 1
        for cursor in itertools.count(plan.position.cursor, size):
            work = Assignment(step, Span(cursor, cursor + size), [], range(0))
            if target.excludes(work) or not self._read(work, target):
                return
            if not work.batch.overlaps(plan.skips):
                yield work
                step += 1

    def _read(self, work: Assignment, target: Target) -> bool:
        """False if the last epoch has ended."""
        feed = self._feed
        self._link.progress.show(Phase.LOADING, work.step)
        # Alike on all ranks, as a script's own seed would be, because they may have to draw one order.
        seed_all(derive(self._seed, Purpose.ORDER, work.batch.start))
        self._pieces = list(feed.pieces()) if feed.epoch >= 0 else []
        if not self._pieces:
            if target.end_epoch is not None and feed.epoch + 1 >= target.end_epoch:
                return False
            seed_all(derive(self._seed, Purpose.ORDER, work.batch.start))
            self._link.progress.show(Phase.WARMING_UP)
            feed.begin_epoch(feed.epoch + 1)
            self._pieces = list(feed.pieces())
        if not self._pieces:
            raise UsageError(
                f"the loader gave no batch in epoch {feed.epoch + 1}.\n"
                "Each iter() of it must start from its beginning, and drop_last must leave a batch."
            )
        return target.end_epoch is None or feed.epoch < target.end_epoch


def data_of(given: Any, accumulate: int | None, device: torch.device, mesh: Mesh, link: Link) -> GuardData:
    if accumulate is not None and (given is None or isinstance(given, Batches)):
        raise UsageError("accumulate= needs data=loader.\nWith Batches, set its micro_size instead.")
    if given is None:
        return GuardData()
    if isinstance(given, Batches):
        return BatchesData(given, device)
    is_loader = hasattr(given, "__iter__") and not isinstance(given, Iterator | torch.utils.data.Dataset)
    if not is_loader or isinstance(given, str | bytes | dict | torch.Tensor):
        raise UsageError(
            f"Guard's data must be a DataLoader or a Batches; got {type(given).__name__}.\n"
            "Give it the loader itself, not its data set or an iterator over it."
        )
    if mesh.is_model_parallel:
        raise UsageError(
            "a Guard cannot keep a DataLoader's position under tensor or pipeline parallelism.\n"
            "Give it data=Batches(dataset, size), which hands the ranks of one replica the same samples."
        )
    return LoaderData(given, None if accumulate is None else require_count("accumulate", accumulate), link)


def _set_epoch(loader: Any, epoch: int) -> None:
    batches = getattr(loader, "batch_sampler", None)
    inside = (getattr(loader, "sampler", None), batches, getattr(batches, "sampler", None))
    for each in [loader] if hasattr(loader, "set_epoch") else [*inside, getattr(loader, "dataset", None)]:
        if set_epoch := getattr(each, "set_epoch", None):
            set_epoch(epoch)
