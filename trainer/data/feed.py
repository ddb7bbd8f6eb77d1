"""Works out a rank's coming micro-batches, and fetches them ahead in loader workers."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec
import torch
from torch.utils.data import DataLoader, Dataset

from ...ops.errors import UsageError
from ...ops.ipc.messages import Plan
from ...ops.schema.stored import Span, micro_size_at
from ...storage.checkpoint.slot import SHARED_MEMORY, SHARED_MEMORY_ADVICE
from ..common.containers import map_tensors, to_device
from ..common.torch_private import outside_any_worker
from ..distributed.tree import leaves_of
from .batches import Batches, cut, next_batch, read
from .streams import Mark, Stream


class Assignment(NamedTuple):
    step: int
    batch: Span
    micro_batches: list[Span]
    # The indices of this rank's micro-batches. Empty if the step has too few to give this rank one.
    own: range

    def turns(self, padded_for: int | None = None) -> list[tuple[int | None, Span]]:
        """This rank's (index, span) pairs, one for each forward and backward pass.

        `padded_for` is a world size. It gives all ranks equally many pairs, by adding repeats that have the
        index None and no weight.
        """
        turns: list[tuple[int | None, Span]] = [(leaf, self.micro_batches[leaf]) for leaf in self.own]
        most = -(-len(self.micro_batches) // padded_for) if padded_for else 0
        return turns + [(None, turns[-1][1] if turns else self.micro_batches[0])] * (most - len(turns))


def assignments(
    data: Batches, seed: int, plan: Plan, end_cursor: int | None, evenly: bool = False
) -> Iterator[Assignment]:
    """`evenly` cuts each batch into one part for each rank."""
    step, cursor = plan.position.step, plan.position.cursor
    while True:
        step += 1
        if not (batch := next_batch(data, seed, cursor, plan.skips, end_cursor)):
            return
        if evenly:
            parts = (
                leaves_of(rank, plan.world_size, batch.end - batch.start) for rank in range(plan.world_size)
            )
            spans = [Span(batch.start + part.start, batch.start + part.stop) for part in parts if part]
        else:
            spans = cut(batch, micro_size_at(step, data.micro_size, plan.splits))
        yield Assignment(step, batch, spans, leaves_of(plan.rank, plan.world_size, len(spans)))
        cursor = batch.end


class Feed:
    def __init__(self, data: Batches, seed: int, device: torch.device) -> None:
        self.stream = Stream(data, seed) if data.stream else None
        self._data, self._seed, self._device = data, seed, device
        self._requests = _Requests()
        self._marks: list[Mark] = []
        self._loader: DataLoader[Any] | None = None
        self._loaded: Iterator[tuple[int | None, Any, bytes]] | None = None
        self._last_start = -1
        self._kept: tuple[Span, Any] | None = None

    def follow(self, plan: Plan, end_cursor: int | None, evenly: bool = False) -> None:
        def coming() -> Iterator[Span | None]:
            for work in assignments(self._data, self._seed, plan, end_cursor, evenly):
                # On an idle rank, None keeps the loader from searching forever for a micro-batch.
                yield from [span for _, span in work.turns()] or [None]

        self.expect(coming)

    def expect(self, coming: Callable[[], Iterator[Span | None]]) -> None:
        self._requests.coming, self._loaded, self._marks, self._last_start = coming, None, [], -1
        if self.stream:
            self._loader = None  # Forks new workers, which inherit the stream's current position.

    def get(self, span: Span, is_expected: bool = True) -> Any:
        """Returns a micro-batch. Workers prefetch the expected ones, in order. Any other is read directly."""
        if self.stream:
            # Going back in a stream can mean reading it from its start, so a repeat is served from memory.
            if not self._kept or self._kept[0] != span or is_expected:
                self._kept = (span, self._load(span, is_expected))
            return to_device(self._kept[1], self._device, fresh=True)
        # A user's collate may hand out the data set's own tensors, which the loss must not change.
        return to_device(self._load(span, is_expected), self._device, fresh=self._data.collate is not None)

    def _load(self, span: Span, is_expected: bool) -> Any:
        if not (self._data.workers and is_expected and span.start > self._last_start):
            return self.read_now(span)
        try:
            if self._loaded is None:
                self._loaded = iter(self._start_loader())
            _, batch, marks = next(loaded for loaded in self._loaded if loaded[0] == span.start)
        except RuntimeError as error:
            if "shared memory" in str(error) or "unable to write to file </torch_" in str(error):
                raise UsageError(
                    f"{SHARED_MEMORY} is too small for the loader workers' batches.\n{SHARED_MEMORY_ADVICE}"
                ) from error
            raise
        self._marks, self._last_start = (
            [*self._marks, *msgspec.msgpack.decode(marks, type=list[Mark])],
            span.start,
        )
        return batch

    def read_now(self, span: Span) -> Any:
        batch, marks = _read(self._data, self._seed, self.stream, span)
        self._marks += marks
        return batch

    def take_marks(self) -> list[Mark]:
        """How far this rank has read its stream since the last call."""
        marks, self._marks = self._marks, []
        return list({mark.shard: mark for mark in sorted(marks, key=lambda mark: mark.samples)}.values())

    def commit(self, marks: list[Mark]) -> None:
        if self.stream:
            self.stream.commit(marks)

    def close(self) -> None:
        self._loader = self._loaded = None

    def _start_loader(self) -> DataLoader[Any]:
        if self._loader is None:
            if self.stream:
                self.stream.close_shards()
            self._loader = DataLoader(
                _MicroBatches(self._data, self._seed, self.stream),
                sampler=self._requests,
                batch_size=None,
                collate_fn=_as_is,
                num_workers=self._data.workers,
                persistent_workers=True,
                pin_memory=self._device.type == "cuda",
                worker_init_fn=_ignore_group_signals,
                multiprocessing_context="fork",
                generator=torch.Generator(),
            )
        return self._loader


class _Requests:
    coming: Callable[[], Iterator[Span | None]]

    def __iter__(self) -> Iterator[Span | None]:
        return self.coming()


class _MicroBatches(Dataset[Any]):
    def __init__(self, data: Batches, seed: int, stream: Stream | None) -> None:
        self._data, self._seed, self._stream = data, seed, stream

    def __getitem__(self, index: Any) -> Any:
        if index is None:
            return None, None, b""
        with outside_any_worker() if self._stream else contextlib.nullcontext():
            batch, marks = _read(self._data, self._seed, self._stream, index)
        # Share memory here, because a failure in the queue's thread would be lost and look like a hang.
        return index.start, map_tensors(batch, torch.Tensor.share_memory_), msgspec.msgpack.encode(marks)


def _read(data: Batches, seed: int, stream: Stream | None, span: Span) -> tuple[Any, list[Mark]]:
    return stream.read(span) if stream else (read(data, seed, span), [])


def _as_is(item: Any) -> Any:
    return item


def _ignore_group_signals(_worker: int) -> None:
    """Has a worker ignore signals to the whole process group, so that it runs until the rank has saved."""
    parent = os.getppid()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def exit_on_parent_sigterm() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
            pass
        os._exit(0)

    threading.Thread(target=exit_on_parent_sigterm, daemon=True).start()
