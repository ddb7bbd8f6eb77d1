"""The global batches of a data set, addressed by one cursor that means the same at any world size."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from ..ops.errors import UsageError
from ..ops.messages import Span
from .order import shuffled
from .results import require_count
from .seeding import Purpose, derive, seed_all


class Batches:
    """`size` is the global batch. It is cut into micro-batches of `micro_size`, which the ranks share.

    `dataset` needs `__len__` and `__getitem__`. `workers` loader processes run for each rank.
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
    ) -> None:
        indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if isinstance(dataset, DataLoader | IterableDataset) or not indexed:
            raise UsageError(
                f"Batches needs a data set with __len__ and __getitem__; got {type(dataset).__name__}."
            )
        self.dataset = dataset
        self.size = require_count("size", size)
        self.micro_size = self.size if micro_size is None else require_count("micro_size", micro_size)
        self.workers = require_count("workers", workers, least=0)
        self.collate = collate
        self.drop_last = drop_last
        self.shuffle = shuffle
        self.length = len(dataset)
        if self.micro_size > self.size:
            raise UsageError(f"micro_size ({micro_size}) is larger than the global batch, size ({size}).")
        if not len(self):
            raise UsageError(f"a data set of {self.length} samples gives no batch of size {size}.")

    def __len__(self) -> int:
        """The steps in an epoch."""
        return self.length // self.size if self.drop_last else -(-self.length // self.size)


def next_batch(data: Batches, cursor: int, skips: tuple[Span, ...]) -> Span:
    """The cursor counts samples from the start of the first epoch. No batch crosses an epoch's edge."""
    while True:
        epoch_end = (cursor // data.length + 1) * data.length
        if skip := next((skip for skip in skips if skip.start <= cursor < skip.end), None):
            cursor = skip.end
        elif data.drop_last and cursor + data.size > epoch_end:
            cursor = epoch_end
        else:
            return Span(cursor, min(cursor + data.size, epoch_end))


def cut(batch: Span, micro_size: int) -> list[Span]:
    starts = range(batch.start, batch.end, micro_size)
    return [Span(start, min(start + micro_size, batch.end)) for start in starts]


def indices_of(data: Batches, seed: int, span: Span) -> list[int]:
    epoch, start = divmod(span.start, data.length)
    end = start + span.end - span.start
    return (
        shuffled(seed, epoch, data.length, start, end).tolist() if data.shuffle else list(range(start, end))
    )


def read(data: Batches, seed: int, span: Span) -> Any:
    """Gives the same micro-batch in any process, at any time."""
    indices = indices_of(data, seed, span)
    if type(data.dataset) is TensorDataset and data.collate is None:
        rows = torch.tensor(indices)
        return [tensor[rows] for tensor in data.dataset.tensors]
    samples = []
    for cursor, index in enumerate(indices, span.start):
        seed_all(derive(seed, Purpose.SAMPLE, cursor))
        samples.append(data.dataset[index])
    seed_all(derive(seed, Purpose.COLLATE, span.start))
    return (data.collate or default_collate)(samples)
