"""Works out a rank's coming micro-batches, and fetches them ahead in loader workers."""

import copy
import dataclasses
import os
import signal
import threading
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from ..ops.errors import UsageError
from ..ops.messages import Plan, Span, micro_size_at
from ..storage.slot import SHARED_MEMORY, SHARED_MEMORY_ADVICE
from .batches import Batches, cut, next_batch, read
from .tree import leaves_of


class Assignment(NamedTuple):
    step: int
    batch: Span
    micro_batches: list[Span]
    # The numbers of this rank's micro-batches. Empty for a spare.
    own: range


def assignments(data: Batches, plan: Plan) -> Iterator[Assignment]:
    step, cursor = plan.position.step, plan.position.cursor
    while True:
        step += 1
        batch = next_batch(data, cursor, plan.skips)
        micro_batches = cut(batch, micro_size_at(step, data.micro_size, plan.splits))
        yield Assignment(
            step, batch, micro_batches, leaves_of(plan.rank, plan.world_size, len(micro_batches))
        )
        cursor = batch.end


class Feed:
    def __init__(self, data: Batches, seed: int, device: torch.device) -> None:
        self._data, self._seed, self._device = data, seed, device
        self._requests = _Requests(data)
        self._loader: DataLoader[Any] | None = None
        self._loaded: Iterator[tuple[tuple[int, int] | None, Any]] | None = None

    def follow(self, plan: Plan) -> None:
        self._requests.plan = plan
        self._loaded = None

    def get(self, span: Span) -> Any:
        """Micro-batches must be asked for in the order that the plan gives them."""
        if not self._data.workers:
            # A user's collate may hand out the data set's own tensors, which the loss must not change.
            fresh = self._data.collate is not None
            return _to_device(read(self._data, self._seed, span), self._device, fresh)
        try:
            if self._loaded is None:
                self._loaded = iter(self._start_loader())
            batch = next(batch for key, batch in self._loaded if key is not None)
        except RuntimeError as error:
            if "shared memory" in str(error) or "unable to write to file </torch_" in str(error):
                raise UsageError(
                    f"{SHARED_MEMORY} is too small for the loader workers' batches.\n{SHARED_MEMORY_ADVICE}"
                ) from error
            raise
        return _to_device(batch, self._device, fresh=False)

    def close(self) -> None:
        self._loader = self._loaded = None

    def _start_loader(self) -> DataLoader[Any]:
        if self._loader is None:
            self._loader = DataLoader(
                _MicroBatches(self._data, self._seed),
                sampler=self._requests,
                batch_size=None,
                collate_fn=_as_is,
                num_workers=self._data.workers,
                persistent_workers=True,
                pin_memory=self._device.type == "cuda",
                worker_init_fn=_outlive_signals,
                multiprocessing_context="fork",
                generator=torch.Generator(),
            )
        return self._loader


class _Requests:
    plan: Plan

    def __init__(self, data: Batches) -> None:
        self._data = data

    def __iter__(self) -> Iterator[Span | None]:
        for assignment in assignments(self._data, self.plan):
            # None keeps the loader from searching for ever for a spare's next micro-batch.
            yield from [assignment.micro_batches[leaf] for leaf in assignment.own] or [None]


class _MicroBatches(Dataset[Any]):
    def __init__(self, data: Batches, seed: int) -> None:
        self._data, self._seed = data, seed

    def __getitem__(self, index: Any) -> Any:
        if index is None:
            return None, None
        batch = read(self._data, self._seed, index)
        # A failure to share memory would otherwise be lost in the queue's thread, and look like a hang.
        return index.start, _map_tensors(batch, torch.Tensor.share_memory_)


def _as_is(item: Any) -> Any:
    return item


def _outlive_signals(_worker: int) -> None:
    """A signal to the whole process group must leave the workers running until the rank has saved."""
    parent = os.getppid()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def obey_parent_only() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
            pass
        os._exit(0)

    threading.Thread(target=obey_parent_only, daemon=True).start()


def _to_device(batch: Any, device: torch.device, fresh: bool) -> Any:
    moved = _map_tensors(batch, lambda tensor: tensor.to(device, non_blocking=True, copy=fresh))
    # A container of another kind, such as a graph batch, knows how to move itself.
    return moved.to(device) if moved is batch and hasattr(batch, "to") else moved


def _map_tensors(item: Any, change: Any) -> Any:
    if isinstance(item, torch.Tensor):
        return change(item)
    if isinstance(item, Mapping):
        changed = {key: _map_tensors(value, change) for key, value in item.items()}
        if not isinstance(item, MutableMapping):
            return changed
        item = copy.copy(item)
        item.update(changed)
        return item
    if isinstance(item, list | tuple):
        parts = [_map_tensors(part, change) for part in item]
        return type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)  # type: ignore
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        item = copy.copy(item)
        for field in dataclasses.fields(item):
            object.__setattr__(item, field.name, _map_tensors(getattr(item, field.name), change))
    return item
