"""The global batches of a data set, addressed by one cursor that means the same at any world size."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from ...ops.errors import UsageError
from ...ops.schema.stored import Span
from ..common.results import require_count
from ..common.seeding import Purpose, derive, seed_all
from ..runtime.startup import run_seed
from .order import shuffled
from .samplers import EPOCH_STRIDE, OwnOrder


class Batches:
    """`size` is the global batch. It is cut into micro-batches of `micro_size`, which the ranks share.

    `dataset` has `__len__` and `__getitem__`, or is a stream that can only be iterated. `order` is a sampler,
    or a function of the epoch, that gives keys or whole batches of keys. `workers` is the number of
    DataLoader workers for each rank.
    """

    def __init__(
        self,
        dataset: Any,
        size: int,
        micro_size: int | None = None,
        *,
        workers: int = 0,
        collate: Callable[[list[Any]], Any] | None = None,
        drop_last: bool = False,
        shuffle: bool = True,
        order: Iterable[Any] | Callable[[int], Iterable[Any]] | None = None,
    ) -> None:
        is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        self.stream = isinstance(dataset, IterableDataset) or not is_indexed
        can_restart = hasattr(dataset, "__iter__") and not hasattr(dataset, "__next__")
        if isinstance(dataset, DataLoader) or (self.stream and not can_restart):
            raise UsageError(
                "Batches needs a data set with __len__ and __getitem__, or a stream that can be iterated "
                f"again; got {type(dataset).__name__}."
            )
        self.dataset: Any = dataset
        self.size = require_count("size", size)
        self.has_micro_size = micro_size is not None
        self.micro_size = self.size if micro_size is None else require_count("micro_size", micro_size)
        self.workers = require_count("workers", workers, least=0)
        self.collate, self.drop_last, self.shuffle = collate, drop_last, shuffle
        self.order = None if order is None else OwnOrder(order, self.size, drop_last)
        self.length = 0 if self.stream else len(self.dataset)
        if self.micro_size > self.size:
            raise UsageError(f"micro_size ({micro_size}) is larger than the global batch, size ({size}).")
        if self.stream and (self.order or self.size % self.micro_size):
            raise UsageError("a stream takes no order, and its size must be a multiple of its micro_size.")
        if not (self.stream or self.order or len(self)):
            raise UsageError(f"a data set of {self.length} samples gives no batch of size {size}.")

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        """The number of steps in an epoch. With `order`, it is that of the first epoch."""
        if self.stream:
            raise TypeError("a stream has no length")
        if self.order:
            return len(self.order.of(run_seed(), 0).ends)
        return self.length // self.size if self.drop_last else -(-self.length // self.size)


def stride_of(data: Batches) -> int:
    """How far the cursor moves in an epoch."""
    return EPOCH_STRIDE if data.order else data.length


def epoch_at(data: Batches, cursor: int) -> int:
    return 0 if data.stream else cursor // stride_of(data)


def micro_size_for(data: Batches, world_size: int) -> int:
    """The largest micro_size that shares a batch out among the ranks. A stream's must divide the batch."""
    share = -(-data.size // world_size)
    return next(size for size in range(share, 0, -1) if not data.stream or data.size % size == 0)


def unshuffled(data: Batches) -> Batches:
    clone = copy.copy(data)
    clone.shuffle = False
    return clone


def identity_of(data: Batches) -> dict[str, str]:
    identity = {
        "batch size": data.size,
        "micro-batch size": data.micro_size,
        "data length": "a stream" if data.stream else data.length,
        "shuffle": "by its own order" if data.order else bool(data.shuffle),
        "drop_last": bool(data.drop_last),
    }
    return {name: str(value) for name, value in identity.items()}


def next_batch(
    data: Batches, seed: int, cursor: int, skips: tuple[Span, ...], end_cursor: int | None
) -> Span | None:
    """The first unskipped batch from `cursor` on, or None at `end_cursor`. No batch spans two epochs."""
    while end_cursor is None or cursor < end_cursor:
        if skip := next((skip for skip in skips if skip.start <= cursor < skip.end), None):
            cursor = skip.end
            continue
        if data.stream:
            cursor += -cursor % data.size
            return Span(cursor, cursor + data.size)
        epoch, offset = divmod(cursor, stride_of(data))
        if data.order:
            end = data.order.of(seed, epoch).end_of_batch_at(offset)
        else:
            end = (
                None
                if data.drop_last and offset + data.size > data.length
                else min(offset + data.size, data.length)
            )
        if end is not None:
            return Span(cursor, cursor + end - offset)
        cursor += stride_of(data) - offset
    return None


def cut(batch: Span, micro_size: int) -> list[Span]:
    starts = range(batch.start, batch.end, micro_size)
    return [Span(start, min(start + micro_size, batch.end)) for start in starts]


def keys_of(data: Batches, seed: int, span: Span) -> list[Any]:
    """The data set's keys for a span. For a stream, the samples' positions in it."""
    if data.stream:
        return list(range(span.start, span.end))
    epoch, start = divmod(span.start, stride_of(data))
    end = start + span.end - span.start
    if data.order:
        return data.order.of(seed, epoch).keys[start:end]
    return (
        shuffled(seed, epoch, data.length, start, end).tolist() if data.shuffle else list(range(start, end))
    )


def read(data: Batches, seed: int, span: Span) -> Any:
    """Gives the same micro-batch of an indexed data set in any process, at any time."""
    keys = keys_of(data, seed, span)
    if type(data.dataset) is TensorDataset and data.collate is None:
        rows = torch.tensor(keys)
        return [tensor[rows] for tensor in data.dataset.tensors]
    samples = []
    for cursor, key in enumerate(keys, span.start):
        seed_all(derive(seed, Purpose.SAMPLE, cursor))
        samples.append(data.dataset[key])
    return collated(data, seed, span, samples)


def collated(data: Batches, seed: int, span: Span, samples: list[Any]) -> Any:
    seed_all(derive(seed, Purpose.COLLATE, span.start))
    return (data.collate or default_collate)(samples)
