"""Hands out a loader's batches step by step, and keeps the position that belongs to the last step."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from ...ops.ipc.messages import Plan, RankEvent
from ...ops.ipc.rank_progress import Phase
from ...storage.run.weights import ABOUT
from ..common.containers import to_device
from ..distributed.group import Group
from ..runtime.link import Link
from ..state.marks import Builtin
from . import libraries
from .anatomy import Anatomy
from .cutting import Cutting
from .layout import Layout, settled
from .position import Committed, Position
from .randomness import keeping_globals
from .reader import Loaded
from .sources import IndexSource, OpaqueSource, Peekable, Source, Step, StreamSource

_NAME = f"{ABOUT}-loader"
# What a rank keeps from one epoch to the next, if its workers last as long.
_OF_WORKERS = ("seeds", "worker ")


class Piece(NamedTuple):
    """The data of one forward and backward pass."""

    batch: Any
    # How many of the layout's batches it amounts to. 0 for a repeat that only keeps the ranks in step.
    portion: float = 1.0


class Reading(NamedTuple):
    """How a loop takes its batches."""

    # None if each rank can do only one pass in a step.
    accumulate: int | None
    set_epoch: Callable[[Any, int], None]
    # It takes a step's batches all at once, with the global generators seeded for it.
    is_eager: bool = False
    # It needs to know of an epoch's last batch when it gets it, even if the loader has no length.
    looks_ahead: bool = False


class LoaderFeed:
    def __init__(
        self, loader: Any, reading: Reading, rank: int, world_size: int, recorded: Layout | None, link: Link
    ) -> None:
        self._reading, self._rank, self._world_size, self._link = reading, rank, world_size, link
        self._committed = Committed(self._on_load)
        self._position, self._recorded = Position(), recorded
        # The most batches that each of the layout's ranks takes in an epoch.
        self.limit: int | None = None
        self._batches: Any = None
        self._last_batch: Any = None
        self._group: Group | None = None
        self._split_size: int | None = None
        # The committed position has been replaced, and the open epoch has been read past it.
        self._was_loaded = self._has_moved = False
        # Whether the last piece was the last of its epoch.
        self.is_at_end = False
        # The number of the layout's batches in the last step that was taken all at once.
        self.batches_in_step = 0.0
        self.use(loader)
        self.identity = self._settled.identity()

    def use(self, loader: Any) -> None:
        """Takes another loader from the next epoch that is opened."""
        self.close()
        reading, anatomy = self._reading, Anatomy(loader, self._world_size)
        self._given = given = anatomy.layout(reading.accumulate or 1)
        self._settled = self._recorded = layout = settled(given, self._recorded)
        self._follows = layout.ranks == self._world_size or anatomy.can_follow(layout)
        if not self._follows:
            count = round(layout.batches * max(layout.batch_size, 1) / (given.global_size / given.accumulate))
            layout = replace(given, accumulate=max(count, 1) if reading.accumulate else 1)
        self.layout = layout
        self._source: Source
        if anatomy.is_opaque:
            self._source = OpaqueSource(anatomy, layout, reading.is_eager)
        elif anatomy.is_stream:
            self._source = StreamSource(anatomy, layout, reading.is_eager)
        else:
            self._source = IndexSource(anatomy, layout, reading.is_eager, self._warn)
        self.cutting = self._cut()

    @property
    def parts(self) -> dict[str, Any]:
        return {_NAME: Builtin(self._committed)}

    @property
    def own_extras(self) -> dict[str, Any]:
        return {f"{_NAME}-generators": self._committed.own}

    @property
    def warning(self) -> str | None:
        warnings = [self._source.warning]
        if not self._follows:
            warnings.append(
                f"the run began on {self._settled.ranks} ranks, and its loader's order cannot be kept on "
                f"{self._world_size}, so this epoch may repeat some rows and leave out others"
            )
        elif self.layout.order == "unknown":
            warnings.append(
                "the loader shares its rows among the ranks in a way of its own, so after a resize an "
                "epoch may repeat some rows and leave out others; a DistributedSampler, or "
                "split_dataset_by_node for a stream, avoids that"
            )
        return "; ".join(filter(None, warnings)) or None

    @property
    def micro_size(self) -> int | None:
        """None if a batch cannot be split."""
        return (self._reading.accumulate and self.layout.batch_size) or None

    @property
    def epoch(self) -> int:
        """-1 before the first."""
        return self._current.epoch

    @property
    def steps_done(self) -> int:
        """In this epoch."""
        return self._current.steps

    @property
    def length(self) -> int | None:
        """The number of batches that the loader gave each of the layout's ranks in an epoch."""
        return self._source.length

    @property
    def rounds(self) -> int | None:
        """The same, within the limit."""
        return min((each for each in (self.length, self.limit) if each is not None), default=None)

    def passes_in(self, rounds: int) -> int:
        """How many passes this rank makes for the first `rounds` batches of each of the layout's ranks."""
        return rounds if self.cutting.is_whole else -(-rounds // self.layout.accumulate) * self.cutting.passes

    def follow(self, plan: Plan, group: Group) -> None:
        """Call it on all ranks before the first step of each plan."""
        self._group, self._split_size = group, min((each.micro_size for each in plan.splits), default=None)
        was, self.cutting = self.cutting, self._cut()
        self._was_loaded |= self._has_moved or was != self.cutting
        self._share_order(group)

    def begin_epoch(self, epoch: int, steps_done: int = 0) -> None:
        """Does what iter() of the loader would."""
        self._catch_up()
        own = self._position.own if self._source.keeps_workers else {}
        own = {name: data for name, data in own.items() if name.startswith(_OF_WORKERS)}
        self._position, self._has_moved = Position(epoch, steps_done, own=own), True
        self._close_epoch(keep_workers=self._source.keeps_workers)
        if self.cutting.is_whole and not steps_done:
            return self._open(is_resumed=False)
        # An epoch that goes on from a framework's checkpoint has had its draw.
        with keeping_globals() if steps_done else contextlib.nullcontext():
            self._source.draw_seeds(self._position)

    def pieces(self) -> Iterator[Piece]:
        """Yields those of the next step, or none at the end of the epoch. All ranks must call it."""
        self._catch_up()
        if self._position.is_over:
            return
        self._has_moved = True
        with self._resuming():
            pieces = self._take() if self.cutting.is_whole and not self._reading.is_eager else self._agree()
            first = list(itertools.islice(pieces, 1))
        self._position.steps += len(first)
        yield from first
        yield from pieces

    def commit(self) -> None:
        """Makes the position part of the state. Call it on all ranks, before the step's update."""
        if self._was_loaded:
            return
        position, source, group = self._position, self._source, self._group
        if isinstance(source, StreamSource) and group and group.world_size > 1 and self._has_moved:
            known = self._committed.position.streams
            is_same_epoch = position.epoch == self._committed.position.epoch
            own = {
                r: data for r, data in position.streams.items() if not is_same_epoch or known.get(r) != data
            }
            for streams in group.gather(own, dict[int, bytes]):
                position.streams |= streams
        position.own |= source.read_held()
        if self._batches is not None:
            ahead = [before for _, before in self._pending]
            position.own["ahead"] = msgspec.msgpack.encode((len(ahead), ahead[0]) if any(ahead) else (0, b""))
        self._committed.position, self._has_moved = position.copy(), False

    def close(self) -> None:
        self._close_epoch(keep_workers=False)

    @property
    def _current(self) -> Position:
        return self._committed.position if self._was_loaded else self._position

    def _on_load(self) -> None:
        self._was_loaded = True  # Another thread may be calling, so the workers are ended later.

    def _catch_up(self) -> None:
        if not self._was_loaded:
            return
        self.close()
        self._was_loaded, self._position = False, self._committed.position.copy()
        self._source.write_held(self._position.own)

    def _share_order(self, group: Group) -> None:
        """Gives rank 0's generators to the ranks that have none, and to all where they must read as one."""
        position, is_known = self._committed.position, self.layout.order != "unknown"
        first = group.gather(position.own if self._rank == 0 else {}, dict[str, bytes])[0]
        if not position.own or (self._is_resized and isinstance(self._source, StreamSource)):
            position.own = {name: data for name, data in first.items() if name != "loader"}
        elif is_known and isinstance(self._source, IndexSource):
            position.own |= {name: first[name] for name in ("start", "order") if name in first}

    @property
    def _is_resized(self) -> bool:
        return self.layout.ranks != self._world_size

    def _cut(self) -> Cutting:
        size = self._reading.accumulate and min(
            filter(None, (self._given.batch_size, self._split_size)), default=1
        )
        return Cutting.of(self.layout, self._rank, self._world_size, size)

    def _close_epoch(self, keep_workers: bool) -> None:
        self._batches, self.is_at_end = None, False
        # Only what is read ahead with a step's last batch is still unused when the step ends.
        self._is_last_in_step = True
        # Batches that have been read ahead, each with the generators from before, if reading changed them.
        self._pending: collections.deque[tuple[Loaded, bytes]] = collections.deque()
        if not keep_workers and hasattr(self, "_source"):
            self._source.close()

    @contextlib.contextmanager
    def _resuming(self) -> Iterator[None]:
        """Opens the epoch if need be. Reading it again may take any time, and other times on other ranks."""
        if self._batches is not None:
            yield
            return
        progress, is_slow = self._link.progress, self._source.reads_again() and self._position.steps
        phase = progress.phase
        progress.show(Phase.PAUSED if is_slow else Phase.WARMING_UP)
        self._open(is_resumed=True)
        yield
        if is_slow and self._group:
            self._group.gather(None, None)
        progress.show(phase)

    def _open(self, is_resumed: bool) -> None:
        position, anatomy = self._position, self._source.anatomy
        self._reading.set_epoch(anatomy.given, position.epoch)
        self._rounds_done = position.steps * self.layout.accumulate
        if not self.cutting.is_whole:
            self._batches = self._open_pieces()
            return
        self._looks_ahead = self._reading.looks_ahead and self.length is None
        if anatomy.shell is not None:
            is_resumed = is_resumed and "seeds" in position.own
            batches = libraries.through_shell(anatomy.shell, self._read, position.epoch, is_resumed)
        else:
            batches = self._read()
        self._batches = Peekable(batches)
        if self._looks_ahead:
            self._batches.has_more()

    def _open_pieces(self) -> Iterator[Step]:
        position, source, group = self._position, self._source, self._group
        assert group
        source.draw_seeds(position)
        if self._is_resized and "start" not in position.own and not position.streams:
            # All ranks must draw one order. Rank 0 goes on from where its draws leave its generators.
            start, seeds = group.gather((source.order.read(), position.own["seeds"]), tuple[bytes, bytes])[0]
            if isinstance(source, StreamSource):
                position.own["seeds"] = seeds
                source.order.write(start)
            elif self._rank:
                position.own["start"] = start
        return source.pieces(position, self.cutting, self.limit)

    def _read(self) -> Iterator[Any]:
        source, position = self._source, self._position
        is_dispatched = source.anatomy.is_dispatched
        done = self._rounds_done * self._width
        loaded = source.batches(position, 0 if is_dispatched else self._rank, done)
        count, ahead = msgspec.msgpack.decode(position.own["ahead"]) if "ahead" in position.own else (0, b"")
        # These were read before the last step drew its random numbers.
        with source.reading.kept() if count else contextlib.nullcontext():
            if count:
                source.reading.write(ahead)
            early = list(itertools.islice(loaded, count))
        return self._tracked(early, ahead, loaded)

    def _tracked(self, early: list[Loaded], ahead: bytes, loaded: Iterator[Loaded]) -> Iterator[Any]:
        anatomy, pending = self._source.anatomy, self._pending
        is_read_ahead = anatomy.shell is not None or self._looks_ahead
        is_watched = is_read_ahead and not getattr(anatomy.loader, "num_workers", 0)
        for each in early:
            pending.append((each, ahead))
            yield each.batch
        while True:
            read = self._source.reading.read if is_watched and self._is_last_in_step else bytes
            before = read()
            if not (each := next(loaded, None)):
                return
            pending.append((each, before if read() != before else b""))
            yield each.batch

    @property
    def _width(self) -> int:
        """How many of the loader's batches make one that a rank is given."""
        anatomy = self._source.anatomy
        return self._world_size if anatomy.is_dispatched and not anatomy.given.split_batches else 1

    def _take(self) -> Iterator[Piece]:
        """The loader's own batches, each read when the loop asks for it."""
        rank, limit = 0 if self._source.anatomy.is_dispatched else self._rank, self.limit
        count = (
            self.layout.accumulate
            if limit is None
            else min(self.layout.accumulate, limit - self._rounds_done)
        )
        self._is_last_in_step = count == 1
        for number, batch in enumerate(itertools.islice(self._batches, max(count, 0)), 1):
            for _ in range(min(self._width, len(self._pending))):
                self._position.advance(rank, self._pending.popleft()[0])
            self._rounds_done += 1
            anatomy = self._source.anatomy
            self._position.is_over = anatomy.is_dispatched and anatomy.given.end_of_dataloader
            self.is_at_end = self._rounds_done == self.rounds
            if self._looks_ahead and not self.is_at_end:
                self.is_at_end = not self._batches.has_more()
            self._is_last_in_step = number + 1 >= count
            yield Piece(batch)

    def _agree(self) -> Iterator[Piece]:
        """Takes a whole step, and pads it so that all ranks make equally many passes."""
        source, group, is_whole = self._source, self._group, self.cutting.is_whole
        assert group
        step = Step(self._take()) if is_whole else next(self._batches, Step())
        left = None if self.rounds is None else self.rounds - self.steps_done * self.layout.accumulate
        if isinstance(source, IndexSource) and self.layout.order != "unknown" and left is not None:
            passes, is_last = len(step), left <= self.layout.accumulate
            self.batches_in_step = min(left, self.layout.accumulate) * self.layout.ranks
        else:
            own = (len(step), sum(portion for _, portion in step), step.is_last)
            counts, portions, are_last = zip(*group.gather(own, tuple[int, float, bool]), strict=True)
            self.batches_in_step = sum(portions)
            is_last = all(are_last) or (left is not None and left <= self.layout.accumulate)
            passes = 0 if not self.batches_in_step else max(counts) if is_whole else self.cutting.passes
        if step:
            self._last_batch = step[-1][0]
        padding = [(self._padding(step), 0.0)] * (passes - len(step)) if passes > len(step) else []
        device = None if is_whole else getattr(source.anatomy.shell, "device", None)
        for number, (batch, portion) in enumerate([*step, *padding][:passes], 1):
            self.is_at_end = is_last and number == passes
            yield Piece(to_device(batch, device, fresh=False) if device else batch, portion)

    def _padding(self, step: Step) -> Any:
        if step.padding:
            return step.padding()
        if self._last_batch is None:
            self._last_batch = next(iter(self._source.anatomy.loader))
        return self._last_batch

    def _warn(self, message: str) -> None:
        if self._rank == 0:
            self._link.send(RankEvent("warning", self._link.progress.step, {"message": message}))
