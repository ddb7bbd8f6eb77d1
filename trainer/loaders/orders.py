"""The indices that each rank of a layout has in an epoch."""

import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler

from . import libraries
from .anatomy import Anatomy
from .layout import Layout


class Order:
    """That of the script's own sampler, on as many ranks as the layout has."""

    def __init__(self, anatomy: Anatomy) -> None:
        self._batches = anatomy.indices
        self.length = anatomy.length
        # The objects whose generators and counters decide the order.
        self.holders = {
            "loader": anatomy.loader,
            "batches": anatomy.batch_sampler,
            "sampler": anatomy.sampler,
        }

    def rounds(self, epoch: int, ranks: list[int]) -> Iterator[tuple[Any, ...]]:
        """Yields the next batch of each of these ranks."""
        return zip(self._batches)


class RecordedOrder(Order):
    """Makes again the samplers that the layout's ranks had."""

    def __init__(self, anatomy: Anatomy, layout: Layout) -> None:
        self._layout, rows = layout, range(layout.rows)
        sampler: Any = anatomy.sampler
        if layout.order in ("alternating", "custom"):
            batches = anatomy.batch_sampler
            if layout.batch_size and batches.batch_size != layout.batch_size:
                batches = copy.copy(batches)
                batches.batch_size = layout.batch_size
        else:
            is_shuffled = layout.order == "shuffled"
            sampler = RandomSampler(rows, generator=anatomy.loader.generator) if is_shuffled else rows
            batches = BatchSampler(sampler, layout.batch_size, layout.drop_last)
        self._batches: Any = batches
        self.holders = {"loader": anatomy.loader, "batches": batches, "sampler": sampler}
        self.length = len(self._of_rank(0, 0, batches)) if hasattr(batches, "__len__") else None

    def rounds(self, epoch: int, ranks: list[int]) -> Iterator[tuple[Any, ...]]:
        # A sampler that is read twice may give two orders.
        copies = [_Copy(self._batches, each) for each in itertools.tee(self._batches, len(ranks))]
        return zip(*(self._of_rank(epoch, *each) for each in zip(ranks, copies, strict=True)), strict=True)

    def _of_rank(self, epoch: int, rank: int, batches: Any) -> Any:
        layout = self._layout
        if layout.order == "distributed":
            rows: Any = range(layout.rows)
            sampler = DistributedSampler(
                rows, layout.ranks, rank, layout.shuffle, layout.seed, layout.sampler_drops_last
            )
            sampler.set_epoch(epoch)
            return BatchSampler(sampler, layout.batch_size, layout.drop_last)
        return libraries.batch_shard(batches, layout.ranks, rank) if layout.ranks > 1 else batches


class _Copy:
    def __init__(self, sampler: Any, batches: Iterable[Any]) -> None:
        self.batch_size = getattr(sampler, "batch_size", None)
        self.drop_last = getattr(sampler, "drop_last", False)
        self._batches = batches

    def __iter__(self) -> Iterator[list[Any]]:
        return map(list, self._batches)  # Accelerate appends to the last batch in place.
