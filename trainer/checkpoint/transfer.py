"""Sends one rank's state to the ranks that lack it."""

from collections.abc import Iterator
from typing import Any

import msgspec
import torch

from ...storage.checkpoint import codec
from ...storage.checkpoint.hashes import bytes_of
from ...storage.checkpoint.layout import Spec
from ..distributed.exchange import BUCKET_BYTES
from ..distributed.group import Group, as_tensor

_ALONE_BYTES = 2 * 1024**2
_Outline = tuple[bytes, dict[str, Spec]]


def send_state(group: Group, tree: bytes, tensors: dict[str, torch.Tensor]) -> None:
    outline = msgspec.msgpack.encode((tree, {name: codec.spec_of(item) for name, item in tensors.items()}))
    group.broadcast(torch.tensor([len(outline)], device=group.device), group.rank)
    group.broadcast(as_tensor(outline).to(group.device), group.rank)
    for bucket in _buckets({name: item.nbytes for name, item in tensors.items()}):
        parts = [bytes_of(tensors[name])[part].to(group.device) for name, part in bucket]
        group.broadcast(torch.cat(parts) if len(parts) > 1 else parts[0], group.rank)


def receive_state(group: Group, source: int, keep: bool) -> Any:
    """Every rank takes part in the broadcast. One that has the state already passes keep=False."""

    def receive(count: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        tensor = torch.empty(count, dtype=dtype, device=group.device)
        group.broadcast(tensor, source)
        return tensor

    outline = receive(int(receive(1, torch.int64))).cpu().numpy().tobytes()
    tree, specs = msgspec.msgpack.decode(outline, type=_Outline)
    sizes = {name: torch.Size(spec.shape).numel() * spec.item_size for name, spec in specs.items()}
    tensors = {name: torch.empty(s.shape, dtype=codec.DTYPES[s.dtype]) for name, s in specs.items() if keep}
    for bucket in _buckets(sizes):
        if keep and len(bucket) == 1 and group.device.type == "cpu":
            ((name, part),) = bucket
            group.broadcast(bytes_of(tensors[name])[part], source)
            continue
        lengths = [part.stop - part.start for _, part in bucket]
        received = receive(sum(lengths))
        if keep:
            for (name, part), data in zip(bucket, received.split(lengths), strict=True):
                bytes_of(tensors[name])[part].copy_(data)
    return codec.decode(tree, tensors.__getitem__) if keep else None


def _buckets(sizes: dict[str, int]) -> Iterator[list[tuple[str, slice]]]:
    """Groups small tensors. A large one gets its own buckets, so that neither side has to copy it."""
    bucket: list[tuple[str, slice]] = []
    room = BUCKET_BYTES
    for name, size in sizes.items():
        if size >= _ALONE_BYTES:
            for start in range(0, size, BUCKET_BYTES):
                yield [(name, slice(start, min(start + BUCKET_BYTES, size)))]
        elif size:
            if size > room:
                yield bucket
                bucket, room = [], BUCKET_BYTES
            bucket.append((name, slice(0, size)))
            room -= size
    if bucket:
        yield bucket
