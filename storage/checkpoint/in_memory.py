"""The form of a state in an agent's memory. Each shard is a buffer of tensors' bytes, and an index of it."""

import math
import mmap
import os
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import msgspec
import numpy as np
import torch
import xxhash

from ...ops.schema.stored import Piece
from . import codec
from .layout import Box
from .shards import box_of
from .state_reader import StateReader, Wanted

_ALIGNMENT = 64
_MAX_SIZE = 2**50


class Entry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    # The part of the tensor that this shard has, and where that begins in the buffer.
    box: Box
    start: int


class _Index(NamedTuple):
    tree: bytes
    own_tree: bytes
    entries: dict[str, Entry]


class BufferLayout:
    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        self.entries: dict[str, Entry] = {}
        self.size = 0
        for name, tensor in tensors.items():
            spec, box = codec.spec_of(tensor), box_of(tensor)
            self.entries[name] = Entry(spec.dtype, spec.shape, box, self.size)
            self.size += math.prod(box.shape) * spec.item_size
            self.size += -self.size % _ALIGNMENT
        self._encoded = msgspec.Raw(msgspec.msgpack.encode(self.entries))

    def index(self, tree: bytes, own_tree: bytes) -> bytes:
        body = msgspec.msgpack.encode((tree, own_tree, self._encoded))
        return xxhash.xxh3_64_digest(body) + body

    def views(self, memory: mmap.mmap) -> list[torch.Tensor]:
        whole = torch.frombuffer(memory, dtype=torch.uint8)
        return [
            whole[start : start + math.prod(box.shape) * kind.itemsize].view(kind).view(box.shape)
            for dtype, _, box, start in self.entries.values()
            for kind in [codec.DTYPES[dtype]]
        ]


class MemoryReader(StateReader):
    """Looks into no more shards than it needs, beginning with `first`."""

    def __init__(
        self, shards: int, first: int, read_index: Callable[[int], bytes], open_buffer: Callable[[int], int]
    ) -> None:
        """Both calls take a shard's number. The second returns a file descriptor, which this closes."""
        self._order = list(dict.fromkeys([first, 0, *range(first, shards), *range(shards)]))
        self._read_index, self._open_buffer = read_index, open_buffer
        self._indexes: dict[int, _Index] = {}

    @property
    def rank_count(self) -> int:
        return len(self._order)

    def _name(self) -> str:
        return "it"

    def _tree(self, rank: int | None) -> bytes:
        if rank is not None:
            return self._index(rank).own_tree
        return self._index(self._order[0]).tree or self._index(0).tree

    def _describe(self, name: str, rank: int | None) -> tuple[str, tuple[int, ...]]:
        for _, entry in self._entries(name, rank):
            return entry.dtype, entry.shape
        raise ValueError(f"no shard has {name}")

    def _pieces(self, name: str, box: Box, rank: int | None) -> Iterable[Piece]:
        missing, pieces = math.prod(box.shape), dict[Box, Piece]()
        for shard, entry in self._entries(name, rank) if missing else ():
            if entry.box not in pieces and (shared := box.overlap(entry.box)):
                pieces[entry.box] = Piece(str(shard), *entry.box)
                if (missing := missing - math.prod(shared.shape)) <= 0:
                    break
        if missing:
            raise ValueError(f"the pieces of {name} do not make up its shape")
        return pieces.values()

    def _fill(self, wanted: dict[str, list[Wanted]]) -> None:
        for file, parts in wanted.items():
            entries, fd = self._index(int(file)).entries, self._open_buffer(int(file))
            try:
                memory = mmap.mmap(fd, 0, prot=mmap.PROT_READ)
            finally:
                os.close(fd)
            for each in parts:
                dtype, _, box, start = entries[each.name]
                bits = np.frombuffer(memory, f"<i{codec.DTYPES[dtype].itemsize}", math.prod(box.shape), start)
                each.fill(bits.reshape(box.shape))

    def _entries(self, name: str, rank: int | None) -> Iterator[tuple[int, Entry]]:
        for shard in self._order if rank is None else [rank]:
            if entry := self._index(shard).entries.get(name):
                yield shard, entry

    def _index(self, shard: int) -> _Index:
        if shard not in self._indexes:
            data = self._read_index(shard)
            if xxhash.xxh3_64_digest(data[8:]) != data[:8]:
                raise ValueError(f"the index of shard {shard} does not match its checksum")
            index = msgspec.msgpack.decode(data[8:], type=_Index)
            if not all(map(_is_possible, index.entries.values())):
                raise ValueError(f"the index of shard {shard} gives a wrong type or size")
            self._indexes[shard] = index
        return self._indexes[shard]


def _is_possible(entry: Entry) -> bool:
    dtype, shape, box, start = entry
    sizes = (*shape, *box.offset, *box.shape, start, math.prod(shape), math.prod(box.shape))
    agrees_on_dimensions = len(shape) == len(box.offset) == len(box.shape)
    return dtype in codec.DTYPES and agrees_on_dimensions and all(0 <= each < _MAX_SIZE for each in sizes)
