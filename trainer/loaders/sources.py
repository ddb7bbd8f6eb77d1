"""Opens an epoch of a loader at a position, without loading the rows before it where that can be helped."""

import collections
import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import xxhash

from ...storage.checkpoint import codec
from . import libraries
from .anatomy import Anatomy
from .cutting import Cutting
from .layout import Layout
from .orders import Order, RecordedOrder
from .position import Position
from .randomness import Randomness, keeping_globals
from .reader import Indexed, Loaded, Reader, Resume, Streamed, iterate, resumes_exactly

_READ_AGAIN = "resuming reads its epoch again up to where it was, and needs the same rows each time"


class Source(ABC):
    """With `is_isolated`, the order does not depend on what the steps draw from the global generators."""

    # What the script should know before it trains.
    warning: str | None = None

    def __init__(self, anatomy: Anatomy, layout: Layout, is_isolated: bool) -> None:
        self.anatomy, self._layout, self._is_isolated = anatomy, layout, is_isolated
        self._loader, self.length = anatomy.loader, anatomy.length
        self._is_resized = layout.ranks != anatomy.world_size
        self.order = Randomness({"loader": self._loader}, with_counters=True)
        self.reading = Randomness.of_reading(anatomy.dataset, getattr(self._loader, "collate_fn", None))
        self._readers: dict[int, Reader] = {}

    @abstractmethod
    def batches(self, position: Position, rank: int, done: int) -> Iterator[Loaded]:
        """What the script's own loader would give this rank after `done` batches."""

    def pieces(self, position: Position, cutting: Cutting, limit: int | None) -> Iterator["Step"]:
        """This rank's pieces of each step that is left in an epoch of at most `limit` rounds."""
        raise NotImplementedError

    def reads_again(self) -> bool:
        return False

    def read_held(self) -> dict[str, bytes]:
        """What the loader's objects carry from one epoch to the next."""
        return {
            "order": self.order.read(with_globals=False),
            "reading": self.reading.read(with_globals=False),
        }

    def write_held(self, own: dict[str, bytes]) -> None:
        for name, randomness in (("order", self.order), ("reading", self.reading)):
            if name in own:
                randomness.write(own[name])

    def draw_seeds(self, position: Position) -> None:
        """Takes the number from which the workers are seeded, where iter() would."""
        if "seeds" not in position.own:
            generator = self._loader.generator or torch.default_generator
            position.own["seeds"] = generator.get_state().numpy().tobytes()
            torch.empty((), dtype=torch.int64).random_(generator=generator)

    @property
    def keeps_workers(self) -> bool:
        return not self.anatomy.is_opaque and self._loader.persistent_workers and self._loader.num_workers > 0

    def close(self) -> None:
        self._readers.clear()

    def _reader(self, position: Position, rank: int, workers: int, make: Callable[[], Any]) -> Reader:
        self.draw_seeds(position)
        if rank not in self._readers:
            self._readers[rank] = Reader(self._loader, make(), workers, position.own["seeds"])
        return self._readers[rank]


class Step(list[tuple[Any, float]]):
    """A rank's batches, each with the number of the layout's batches that it amounts to."""

    # Of a stream: whether this rank has read to its end, and a batch to pad with.
    is_last = False
    padding: Callable[[], Any] | None = None


class IndexSource(Source):
    def __init__(
        self, anatomy: Anatomy, layout: Layout, is_isolated: bool, warn: Callable[[str], None]
    ) -> None:
        super().__init__(anatomy, layout, is_isolated)
        self._order = RecordedOrder(anatomy, layout) if self._is_resized else Order(anatomy)
        self.order, self.length = Randomness(self._order.holders, with_counters=True), self._order.length
        self._warn = warn

    def batches(self, position: Position, rank: int, done: int) -> Iterator[Loaded]:
        return self._read(position, done, (batch for (batch,) in self._rounds(position, [rank], done)))

    def pieces(self, position: Position, cutting: Cutting, limit: int | None) -> Iterator[Step]:
        count, ranks, steps_done = self._layout.accumulate, cutting.ranks or [0], position.steps
        planned: collections.deque[list[float]] = collections.deque()

        def tasks() -> Iterator[list[Any]]:
            rounds = self._rounds(position, ranks, steps_done * count)
            rounds = itertools.islice(rounds, limit and max(limit - steps_done * count, 0))
            while taken := list(itertools.islice(rounds, count)):
                cut = cutting.cut(lambda rank, n: taken[n][ranks.index(rank)] if n < len(taken) else ())
                padding = cut[-1][0] if cut else taken[0][0][:1] if self._layout.batch_size else taken[0][0]
                cut += [(padding, 0.0)] * (cutting.passes - len(cut))
                planned.append([portion for _, portion in cut])
                yield from (rows for rows, _ in cut)

        loaded = self._read(position, steps_done * cutting.passes, tasks())
        while taken := list(itertools.islice(loaded, cutting.passes)):
            for each in taken:
                position.advance(0, each)
            yield Step(zip([each.batch for each in taken], planned.popleft(), strict=True))

    def _read(self, position: Position, done: int, tasks: Iterable[Any]) -> Iterator[Loaded]:
        workers = self._loader.num_workers
        reader = self._reader(position, 0, workers, lambda: Indexed(self._loader))
        return reader.read(Resume(done % max(workers, 1), dict(position.own)), tasks)

    def _rounds(self, position: Position, ranks: list[int], done: int) -> Iterator[tuple[Any, ...]]:
        """A generator, so that the sampler draws when torch's loader would have it draw."""
        own, start = position.own, position.own.get("start")
        with keeping_globals() if start else contextlib.nullcontext():
            if start:
                self.order.write(start)
            own["start"] = self.order.read()
            rounds = self._order.rounds(position.epoch, ranks)
            if self._is_isolated and self.length is not None:
                rounds = iter(list(rounds))
            first = list(itertools.islice(rounds, 1))
            rounds = itertools.chain(first, rounds)
            collections.deque(itertools.islice(rounds, done), maxlen=0)
        # Other objects than numbers may have an address in their repr.
        if first and not self._is_resized and all(type(each) is int for each in _flat(first[0][0])):
            digest = xxhash.xxh3_64_digest(repr(_flat(first[0][0])).encode())
            if own.setdefault(f"first of {ranks[0]}/{self._layout.ranks}", digest) != digest:
                self._warn(
                    "the loader's sampler gave another order than before, so this epoch repeats some rows "
                    "and leaves out others; draw the order from a seeded generator"
                )
        yield from rounds


class StreamSource(Source):
    def __init__(self, anatomy: Anatomy, layout: Layout, is_isolated: bool) -> None:
        super().__init__(anatomy, layout, is_isolated)
        self._whole = anatomy.whole_stream
        self._workers = layout.workers if self._is_resized else self._loader.num_workers
        if self._is_resized and self.length is not None:
            self.length = _batches_in(len(self._whole), layout)
        self._has_state = resumes_exactly(self._stream_of(0))
        # The script's own stream, which this process reads and so changes.
        is_held = self._has_state and not self._workers and not libraries.is_hub_stream(anatomy.dataset)
        self._held = anatomy.dataset if is_held and resumes_exactly(anatomy.dataset) else None
        if not self._has_state:
            self.warning = f"the stream has no state_dict that holds all of its position, so {_READ_AGAIN}"

    def reads_again(self) -> bool:
        return not self._has_state

    def read_held(self) -> dict[str, bytes]:
        held = {} if self._held is None else {"stream": codec.pack(self._held.state_dict())}
        return super().read_held() | held

    def write_held(self, own: dict[str, bytes]) -> None:
        super().write_held(own)
        if self._held is not None and "stream" in own:
            self._held.load_state_dict(codec.unpack(own["stream"]))

    def batches(self, position: Position, rank: int, done: int) -> Iterator[Loaded]:
        loader = self._loader
        return self._read(position, rank, done, loader.collate_fn, loader.batch_size, self._is_isolated)

    def pieces(self, position: Position, cutting: Cutting, limit: int | None) -> Iterator[Step]:
        layout, collate = self._layout, self._loader.collate_fn
        is_whole = layout.order == "whole stream"
        width = layout.ranks if is_whole else 1
        readers = {
            rank: Peekable(self._rows(position, rank, position.steps * layout.accumulate * width))
            for rank in ([0] if is_whole else cutting.ranks or [0])
        }
        padding: list[Any] = []
        for done in itertools.count(position.steps * layout.accumulate, layout.accumulate):
            rounds = layout.accumulate if limit is None else max(0, min(layout.accumulate, limit - done))
            batches = {}
            for rank, reader in readers.items():
                for number, loaded in enumerate(itertools.islice(reader, rounds * width)):
                    position.advance(rank, loaded)
                    batches[number % width if is_whole else rank, number // width] = loaded.batch
            cut = cutting.cut(lambda *key: batches.get(key, ()))  # noqa: B023
            padding = cut[-1][0] if cut else next(iter(batches.values()), padding)[:1]
            step = Step((collate(rows), portion) for rows, portion in cut)
            step.is_last = not any(reader.has_more() for reader in readers.values())
            step.padding = lambda rows=padding: collate(rows or self.first_rows())
            yield step

    def first_rows(self) -> list[Any]:
        """For a rank that has to pad, and has read nothing since it resumed."""
        stream = self.anatomy.dataset if self._whole is None else self._whole
        return list(itertools.islice(stream, 1))

    def _rows(self, position: Position, rank: int, done: int) -> Iterator[Loaded]:
        return self._read(position, rank, done, list, self._layout.batch_size, is_isolated=True)

    def _read(
        self, position: Position, rank: int, done: int, collate: Any, size: int | None, is_isolated: bool
    ) -> Iterator[Loaded]:
        def make() -> Streamed:
            return Streamed(self._stream_of(rank), collate, size, self._loader.drop_last, is_isolated)

        if not self.keeps_workers:
            self._readers.pop(rank, None)
        resume = position.resume_stream(rank, self._workers)
        loaded = self._reader(position, rank, self._workers, make).read(resume)
        # With no marks, the position is from a framework's own checkpoint.
        return (
            loaded if position.streams else _skipping(loaded, done, lambda each: position.advance(rank, each))
        )

    def _stream_of(self, rank: int) -> Any:
        layout = self._layout
        if not self._is_resized:
            return self.anatomy.dataset
        if layout.order == "stream by node":
            return libraries.as_on_node(self._whole, layout.ranks, rank)
        if layout.order == "strided stream":
            shard = libraries.strided(self._whole, layout.batch_size, layout.drop_last, layout.ranks, rank)
            shard.epoch = getattr(self.anatomy.given, "iteration", 0)
            return shard
        return self._whole


class OpaqueSource(Source):
    """A loader with an __iter__ of its own, or any other iterable."""

    def __init__(self, anatomy: Anatomy, layout: Layout, is_isolated: bool) -> None:
        super().__init__(anatomy, layout, is_isolated)
        self._has_state = resumes_exactly(self._loader)
        holders = {"loader": self._loader, "sampler": getattr(self._loader, "sampler", None)}
        self.order = Randomness(holders, with_counters=True)
        if not self._has_state:
            self.warning = f"{type(self._loader).__name__} has an __iter__ of its own and no state_dict, so "
            self.warning += _READ_AGAIN

    def reads_again(self) -> bool:
        return not self._has_state

    def draw_seeds(self, position: Position) -> None:
        pass

    def batches(self, position: Position, rank: int, done: int) -> Iterator[Loaded]:
        own, loader = position.own, self._loader
        with keeping_globals() if "start" in own else contextlib.nullcontext():
            if "start" in own:
                self.order.write(own["start"])
            own["start"] = self.order.read()
            if "loader" in own:
                loader.load_state_dict(codec.unpack(own["loader"]))
            batches = iterate(loader)
            collections.deque(itertools.islice(batches, 0 if "loader" in own else done), maxlen=0)
        return (
            Loaded(batch, 0, {"loader": codec.pack(loader.state_dict())} if self._has_state else {})
            for batch in batches
        )


class Peekable:
    def __init__(self, items: Iterator[Any]) -> None:
        self._items, self._next = items, []

    def __iter__(self) -> "Peekable":
        return self

    def __next__(self) -> Any:
        return self._next.pop() if self._next else next(self._items)

    def has_more(self) -> bool:
        self._next = self._next or list(itertools.islice(self._items, 1))
        return bool(self._next)


def _skipping(loaded: Iterator[Loaded], count: int, note: Callable[[Loaded], None]) -> Iterator[Loaded]:
    for each in itertools.islice(loaded, count):
        note(each)
    yield from loaded


def _flat(batch: Any) -> list[Any]:
    return batch if isinstance(batch, list) else [batch]


def _batches_in(rows: int, layout: Layout) -> int:
    size = layout.ranks * layout.batch_size
    return rows // size if layout.drop_last else -(-rows // size)
