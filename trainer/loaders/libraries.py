"""All that is assumed of the insides of Accelerate, Datasets and torchdata. It imports none of them early."""

import contextlib
import copy
import dataclasses
import importlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from ..common.kinds import is_a


def iterates_as(item: Any, *names: str) -> bool:
    """Whether the item's __iter__ is that of a class with one of these names."""
    return getattr(type(item).__iter__, "__qualname__", "").partition(".")[0] in names


def is_plain_loader(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and iterates_as(loader, "DataLoader", "StatefulDataLoader")


def is_distributed_sampler(sampler: Any) -> bool:
    names = ("DistributedSampler", "StatefulDistributedSampler")
    return isinstance(sampler, DistributedSampler) and iterates_as(sampler, *names)


def is_prepared(loader: Any) -> bool:
    """Whether Accelerate has put a shell around the loader."""
    return is_a(loader, "accelerate", "DataLoaderShard") or is_dispatcher(loader)


def is_dispatcher(loader: Any) -> bool:
    return is_a(loader, "accelerate", "DataLoaderDispatcher")


def is_batch_shard(sampler: Any) -> bool:
    return is_a(sampler, "accelerate", "BatchSamplerShard")


def is_strided(dataset: Any) -> bool:
    return is_a(dataset, "accelerate", "IterableDatasetShard")


def is_hub_stream(dataset: Any) -> bool:
    return is_a(dataset, "datasets", "IterableDataset")


def batch_shard(batches: Any, ranks: int, rank: int) -> Iterable[Any]:
    return importlib.import_module("accelerate.data_loader").BatchSamplerShard(batches, ranks, rank)


def strided(dataset: Any, batch_size: int, drop_last: bool, ranks: int, rank: int) -> Any:
    shard = importlib.import_module("accelerate.data_loader").IterableDatasetShard
    return shard(dataset, batch_size, drop_last, ranks, rank)


def nodes_of(dataset: Any) -> int | None:
    """Among how many ranks split_dataset_by_node has shared the stream. None if it has not."""
    split = getattr(dataset, "_distributed", None) if is_hub_stream(dataset) else None
    return split and split.world_size


def copy_of_hub_stream(dataset: Any) -> Any:
    """It shares the stream's epoch. copy.copy() alone would share all of its attributes."""
    dataset = copy.copy(dataset)
    dataset.__dict__ = dict(vars(dataset))
    return dataset


def as_on_node(dataset: Any, ranks: int, rank: int) -> Any:
    """A Hugging Face stream as split_dataset_by_node would give it to that rank."""
    if not (split := dataset._distributed):
        return importlib.import_module("datasets.distributed").split_dataset_by_node(dataset, rank, ranks)
    dataset = copy_of_hub_stream(dataset)
    dataset._distributed = dataclasses.replace(split, rank=rank, world_size=ranks)
    return dataset


class _Base:
    """Stands in for the loader inside Accelerate's shell."""

    def __init__(self, loader: Any, read: Callable[[], Iterator[Any]]) -> None:
        self._loader, self._read = loader, read

    def __iter__(self) -> Iterator[Any]:
        return self._read()

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name == "state_dict":
            raise AttributeError(name)
        return getattr(self._loader, name)


def through_shell(
    shell: Any, read: Callable[[], Iterator[Any]], epoch: int, is_resumed: bool
) -> Iterator[Any]:
    """Has the shell move and share the batches of `read`, as it would those of its own loader."""
    base, synchronized = shell.base_dataloader, shell.rng_types if not is_dispatcher(shell) else None
    shell.iteration, batches = epoch, iter(shell)
    try:
        while True:
            shell.base_dataloader = _Base(base, read)
            # The ranks' generators were made alike when the epoch began.
            shell.rng_types = None if is_resumed else synchronized
            try:
                batch = next(batches)
            except StopIteration:
                return
            finally:
                shell.base_dataloader, shell.rng_types = base, synchronized
            yield batch
    except GeneratorExit:
        with contextlib.suppress(ValueError):
            shell.end()
        raise
