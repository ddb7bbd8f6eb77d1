"""Sends one rank's state to the ranks that lack it."""

from collections.abc import Iterator
from typing import Any

import msgspec
import torch

from ...storage.checkpoint import codec
from ...storage.checkpoint.hashes import bytes_of
from ...storage.checkpoint.layout import Spec
from ..common import devices
from ..distributed.group import Group

_BUCKET_BYTES = 32 * 1024**2
_ALONE_BYTES = 2 * 1024**2
# The tree, the tensors, and the names of those that are on an accelerator.
_Outline = tuple[bytes, dict[str, Spec], set[str]]


def send_state(group: Group, tree: bytes, tensors: dict[str, torch.Tensor]) -> None:
    specs = {name: codec.spec_of(item) for name, item in tensors.items()}
    on_device = [name for name, item in tensors.items() if devices.accelerator_of(item)]
    outline = msgspec.msgpack.encode((tree, specs, on_device))
    group.gather(len(outline), int)
    group.broadcast_bytes(outline, len(outline), group.rank)
    for bucket in _buckets({name: item.nbytes for name, item in tensors.items()}):
        parts = [bytes_of(tensors[name])[part].to(group.device) for name, part in bucket]
        group.broadcast(torch.cat(parts) if len(parts) > 1 else parts[0], group.rank)
    group.confirm()


def receive_state(group: Group, source: int, keep: bool, has_state: bool) -> Any:
    """Every rank takes part in the broadcast. One that has the sender's state already passes keep=False.

    A rank that `has_state` receives on the host, because its device may have no room for two states.
    """
    outline = group.broadcast_bytes(b"", group.gather(0, int)[source], source)
    tree, specs, on_device = msgspec.msgpack.decode(outline, type=_Outline)
    sizes = {name: torch.Size(spec.shape).numel() * spec.item_size for name, spec in specs.items()}
    places = dict.fromkeys(specs, torch.device("cpu")) | dict.fromkeys(
        () if has_state else on_device, group.device
    )
    tensors = {
        name: torch.empty(spec.shape, dtype=codec.DTYPES[spec.dtype], device=places[name])
        for name, spec in (specs.items() if keep else ())
    }
    for bucket in _buckets(sizes):
        if keep and len(bucket) == 1 and places[bucket[0][0]] == group.device:
            ((name, part),) = bucket
            group.broadcast(bytes_of(tensors[name])[part], source)
            continue
        lengths = [part.stop - part.start for _, part in bucket]
        group.broadcast(received := torch.empty(sum(lengths), dtype=torch.uint8, device=group.device), source)
        if keep:
            for (name, part), data in zip(bucket, received.split(lengths), strict=True):
                bytes_of(tensors[name])[part].copy_(data)
    group.confirm()
    return codec.decode(tree, tensors.__getitem__) if keep else None


def _buckets(sizes: dict[str, int]) -> Iterator[list[tuple[str, slice]]]:
    """Groups small tensors. A large one gets its own buckets, so that neither side has to copy it."""
    bucket: list[tuple[str, slice]] = []
    room = _BUCKET_BYTES
    for name, size in sizes.items():
        if size >= _ALONE_BYTES:
            for start in range(0, size, _BUCKET_BYTES):
                yield [(name, slice(start, min(start + _BUCKET_BYTES, size)))]
        elif size:
            if size > room:
                yield bucket
                bucket, room = [], _BUCKET_BYTES
            bucket.append((name, slice(0, size)))
            room -= size
    if bucket:
        yield bucket
