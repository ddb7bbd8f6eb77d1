"""Loads batches with the settings of the script's loader, each with what a worker needs to go on after it."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from ...storage.checkpoint import codec
from ..common.torch_private import show_dataset_to_worker
from ..data.streams import has_stage
from ..distributed.group import as_tensor
from . import libraries
from .randomness import Randomness


class Mark(msgspec.Struct, frozen=True, array_like=True):
    """How far one worker has read a stream in this epoch."""

    batches: int
    # None if the stream has no state_dict that resumes exactly.
    state: bytes | None


class Loaded(NamedTuple):
    batch: Any
    worker: int
    # Generators, by the name under which the rank keeps them.
    kept: dict[str, bytes]
    mark: Mark | None = None


@dataclass(frozen=True)
class Resume:
    # The worker whose batch comes first. Those before it pass their turn, so that each keeps its batches.
    next_worker: int = 0
    kept: dict[str, bytes] = field(default_factory=dict)
    marks: dict[int, Mark] = field(default_factory=dict)


def resumes_exactly(stream: Any) -> bool:
    has_state = hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")
    # Hugging Face leaves a shuffle buffer's rows out of the state.
    return has_state and not has_stage(stream, ("BufferShuffled",))


def iterate(items: Iterable[Any]) -> Iterator[Any]:
    """Calls iter() once and at once. An object that is its own iterator would start over at each call."""

    def rest(iterator: Iterator[Any]) -> Iterator[Any]:
        with contextlib.suppress(StopIteration):
            while True:
                yield next(iterator)

    return rest(iter(items))


class Reader:
    """`seeds` is the state of the generator from which torch draws the workers' seeds."""

    def __init__(self, loader: Any, source: "Indexed | Streamed", workers: int, seeds: bytes) -> None:
        self._source, self._tasks = source, _Tasks()
        generator = torch.Generator()
        generator.set_state(as_tensor(seeds))
        of_workers: dict[str, Any] = {
            "timeout": loader.timeout,
            "multiprocessing_context": loader.multiprocessing_context,
            "prefetch_factor": loader.prefetch_factor,
            "persistent_workers": loader.persistent_workers,
            "worker_init_fn": functools.partial(_start_worker, loader.worker_init_fn),
        }
        self._loader = DataLoader(
            source,
            batch_size=None,
            sampler=None if isinstance(source, Streamed) else self._tasks,
            collate_fn=_as_it_is,
            num_workers=workers,
            pin_memory=loader.pin_memory and source.collate is not list,
            generator=generator,
            **(of_workers if workers else {}),
        )

    def read(self, resume: Resume, tasks: Iterable[Any] = ()) -> Iterator[Loaded]:
        """Starts the workers at once, as iter() does. `tasks` are the indices of each batch."""
        self._source.resume = resume
        self._tasks.tasks = itertools.chain([None] * resume.next_worker, tasks)
        return filter(None, iter(self._loader))


class Indexed(Dataset[Loaded | None]):
    def __init__(self, loader: Any) -> None:
        self.dataset, self.collate, self.resume = loader.dataset, loader.collate_fn, Resume()
        self._is_batched = loader.batch_sampler is not None
        self._randomness = Randomness.of_reading(self.dataset, self.collate)

    def __getitem__(self, indices: Any) -> Loaded | None:
        info, resume, self.resume = get_worker_info(), self.resume, Resume()
        name = f"worker {info and info.id}"
        if info and name in resume.kept:
            self._randomness.write(resume.kept[name])
        if indices is None:
            return None
        if not self._is_batched:
            samples = self.dataset[indices]
        elif fetch := getattr(self.dataset, "__getitems__", None):
            samples = fetch(indices)
        else:
            samples = [self.dataset[index] for index in indices]
        batch = self.collate(samples)
        return Loaded(batch, info.id, {name: self._randomness.read()}) if info else Loaded(batch, 0, {})


class Streamed(IterableDataset[Loaded | None]):
    """If `is_isolated`, it has generators of its own in the rank's process too, as it has in a worker."""

    def __init__(
        self, dataset: Any, collate: Any, batch_size: int | None, drop_last: bool, is_isolated: bool
    ) -> None:
        self.dataset, self.collate, self.resume = dataset, collate, Resume()
        self._batch_size, self._drop_last, self._is_isolated = batch_size, drop_last, is_isolated
        self._has_state = resumes_exactly(dataset)
        self._randomness = Randomness.of_reading(dataset, collate)

    def __iter__(self) -> Iterator[Loaded | None]:
        info, resume, self.resume = get_worker_info(), self.resume, Resume()
        batches = self._read(info.id if info else 0, resume, has_own=bool(info) or self._is_isolated)
        return _isolated(batches) if self._is_isolated and not info else batches

    def _read(self, worker: int, resume: Resume, has_own: bool) -> Iterator[Loaded | None]:
        if worker < resume.next_worker:
            yield None
        name, randomness, dataset = f"worker {worker}", self._randomness, self.dataset
        mark = resume.marks.get(worker)
        with randomness.kept() if mark and not has_own else contextlib.nullcontext():
            if mark and (start := resume.kept.get(f"start {worker}")):
                randomness.write(start)
            kept = {f"start {worker}": randomness.read()}
            if mark and mark.state is not None:
                # A Hugging Face stream would begin each later pass at a state that it has once loaded.
                if libraries.is_hub_stream(dataset):
                    dataset = libraries.copy_of_hub_stream(dataset)
                dataset.load_state_dict(codec.unpack(mark.state))
            batches = self._batches_of(iterate(dataset))
            for _ in itertools.islice(batches, mark.batches if mark and mark.state is None else 0):
                pass
        if has_own and name in resume.kept:
            randomness.write(resume.kept[name])
        for count, batch in enumerate(batches, mark.batches + 1 if mark else 1):
            state = codec.pack(dataset.state_dict()) if self._has_state else None
            kept |= {name: randomness.read()} if has_own else {}
            yield Loaded(batch, worker, kept, Mark(count, state))
            kept = {}

    def _batches_of(self, samples: Iterator[Any]) -> Iterator[Any]:
        if not self._batch_size:
            yield from map(self.collate, samples)
            return
        while batch := list(itertools.islice(samples, self._batch_size)):
            if len(batch) < self._batch_size and self._drop_last:
                return
            yield self.collate(batch)
            if len(batch) < self._batch_size:
                return


def _isolated(batches: Iterator[Loaded | None]) -> Iterator[Loaded | None]:
    randomness = Randomness({})
    own = randomness.read()
    while True:
        with randomness.kept():
            randomness.write(own)
            loaded = next(batches, None)
            own = randomness.read()
        if not loaded:
            return
        yield loaded


class _Tasks:
    """A sampler that gets new tasks for each epoch, because a loader with lasting workers keeps its own."""

    tasks: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tasks)


def _start_worker(given: Any, worker: int) -> None:
    source: Any = getattr(get_worker_info(), "dataset", None)
    show_dataset_to_worker(source.dataset)
    if given:
        given(worker)


def _as_it_is(loaded: Any) -> Any:
    return loaded
