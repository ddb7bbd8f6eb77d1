"""Takes a script's loader apart, and tells in which order it gives its rows to the ranks."""

from typing import Any

from msgspec.structs import replace
from torch.utils.data import BatchSampler, IterableDataset, RandomSampler, SequentialSampler

from . import libraries
from .layout import Layout


class Anatomy:
    def __init__(self, loader: Any, world_size: int) -> None:
        self.given, self.world_size = loader, world_size
        self.shell = loader if libraries.is_prepared(loader) else None
        self.loader: Any = loader.base_dataloader if self.shell is not None else loader
        self.is_dispatched = libraries.is_dispatcher(loader)
        # An opaque loader can only be iterated, as one with an __iter__ of its own.
        self.is_opaque = not libraries.is_plain_loader(self.loader) or bool(
            getattr(loader, "skip_batches", 0)
        )
        self.dataset: Any = None if self.is_opaque else self.loader.dataset
        self.is_stream = isinstance(self.dataset, IterableDataset)
        # What gives this rank's indices, the same before Accelerate shared it out, and the sampler in that.
        self.indices: Any = None
        self.batch_sampler: Any = None
        self.sampler: Any = None
        if not (self.is_opaque or self.is_stream):
            self.indices = self.loader.batch_sampler if self.is_batched else self.loader.sampler
            is_shared = libraries.is_batch_shard(self.indices)
            self.batch_sampler = self.indices.batch_sampler if is_shared else self.indices
            self.sampler = getattr(self.batch_sampler, "sampler", None)

    @property
    def is_batched(self) -> bool:
        return self.loader.batch_sampler is not None

    @property
    def length(self) -> int | None:
        """The number of this rank's batches in an epoch."""
        try:
            return len(self.given)
        except (TypeError, NotImplementedError):
            return None

    @property
    def whole_stream(self) -> Any:
        """The stream with all ranks' rows. None if there is no telling how the script has split it."""
        if libraries.is_strided(self.dataset):
            return self.dataset.dataset
        if libraries.nodes_of(self.dataset) == self.world_size > 1:
            return libraries.as_on_node(self.dataset, 1, 0)
        return self.dataset if self.is_stream and (self.is_dispatched or self.world_size == 1) else None

    def layout(self, accumulate: int) -> Layout:
        unknown = Layout(ranks=self.world_size, accumulate=accumulate, batch_size=0, order="unknown")
        if self.is_opaque or not self.is_batched or (self.is_dispatched and self.given.split_batches):
            return unknown
        return self._stream_layout(unknown) if self.is_stream else self._index_layout(unknown)

    def can_follow(self, layout: Layout) -> bool:
        """Whether this loader has what it takes to give the batches that the layout's ranks had."""
        if layout.order == "unknown" or self.is_opaque or not self.is_batched:
            return False
        if "stream" in layout.order:
            whole = self.whole_stream
            return whole is not None and (layout.order != "stream by node" or libraries.is_hub_stream(whole))
        if self.is_stream or len(self.dataset) != layout.rows:
            return False
        if layout.order in ("alternating", "custom"):
            return self.shell is not None or self.world_size == 1
        return True

    def _stream_layout(self, layout: Layout) -> Layout:
        loader, dataset = self.loader, self.dataset
        layout = replace(
            layout, batch_size=loader.batch_size, drop_last=loader.drop_last, workers=loader.num_workers
        )
        if self.is_dispatched or self.world_size == 1:
            return replace(layout, order="whole stream")
        if libraries.is_strided(dataset) and not dataset.split_batches:
            return replace(layout, order="strided stream")
        return replace(layout, order="stream by node") if self.whole_stream is not None else layout

    def _index_layout(self, layout: Layout) -> Layout:
        batches, sampler, shard = self.batch_sampler, self.sampler, self.indices
        if self.is_dispatched:
            return layout
        is_plain = isinstance(batches, BatchSampler) and libraries.iterates_as(batches, "BatchSampler")
        if is_plain:
            is_split = shard is not batches and shard.split_batches
            size = batches.batch_size // self.world_size if is_split else batches.batch_size
            layout = replace(layout, batch_size=size, drop_last=batches.drop_last)
        known = replace(layout, rows=len(self.dataset) if hasattr(self.dataset, "__len__") else 0)
        if not known.rows:
            return layout
        if shard is not batches:
            is_even = (
                shard.even_batches and not shard.split_batches and shard.num_processes == self.world_size
            )
            return replace(known, order="alternating") if is_even else layout
        if is_plain and libraries.is_distributed_sampler(sampler) and sampler.num_replicas == self.world_size:
            return replace(
                known,
                order="distributed",
                seed=sampler.seed,
                shuffle=bool(sampler.shuffle),
                sampler_drops_last=bool(sampler.drop_last),
            )
        if self.world_size > 1:
            return layout
        if self.shell is not None:
            return replace(known, order="alternating")
        if is_plain and type(sampler) is SequentialSampler:
            return replace(known, order="sequential")
        is_shuffled = type(sampler) is RandomSampler and not sampler.replacement
        if is_plain and is_shuffled and sampler.num_samples == known.rows:
            return replace(known, order="shuffled")
        return replace(known, order="custom")
