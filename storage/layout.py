"""Cuts a snapshot's tensors into pieces, shares them among ranks, and lays each share out as safetensors.

The layout depends only on names, types, shapes and the world size, so ranks agree without talking.
"""

import heapq
import json
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ..ops.messages import Extent, Piece, TensorEntry

# Small enough for one PUT and for a few to be in memory at once.
FILE_BYTES = 32 * 1024**2
_MIN_PIECE_BYTES = 256 * 1024
_ALIGNMENT = 64


class Spec(NamedTuple):
    # As safetensors spells it, such as F32.
    dtype: str
    item_size: int
    shape: tuple[int, ...]


class Cut(NamedTuple):
    name: str
    offset: tuple[int, ...]
    shape: tuple[int, ...]
    size: int


@dataclass
class ShareLayout:
    """One rank's files, one after another in its slot."""

    files: dict[str, Extent] = field(default_factory=dict)
    # Each with the byte at which it starts.
    headers: list[tuple[int, bytes]] = field(default_factory=list)
    cuts: list[tuple[int, Cut]] = field(default_factory=list)
    size: int = 0


def box(offset: tuple[int, ...], shape: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(start, start + length) for start, length in zip(offset, shape, strict=True))


def lay_out(specs: dict[str, Spec], rank: int, world_size: int) -> tuple[ShareLayout, dict[str, TensorEntry]]:
    """This rank's share, and where every tensor's pieces are."""
    own = ShareLayout()
    pieces: dict[str, list[Piece]] = {name: [] for name in specs}
    for owner, cuts in enumerate(_share_out(specs, world_size)):
        for number, group in enumerate(_group_into_files(cuts)):
            file = f"{owner:05}-{number:05}.safetensors"
            for cut in group:
                pieces[cut.name].append(Piece(file, cut.offset, cut.shape))
            if owner == rank:
                _append_file(own, file, group, specs)
    return own, {name: TensorEntry(s.dtype, s.shape, tuple(pieces[name])) for name, s in specs.items()}


def _share_out(specs: dict[str, Spec], world_size: int) -> list[list[Cut]]:
    total = sum(math.prod(spec.shape) * spec.item_size for spec in specs.values())
    limit = min(FILE_BYTES, max(_MIN_PIECE_BYTES, total // (4 * world_size)))
    cuts = [
        cut
        for name, spec in specs.items()
        for cut in _halve(name, (0,) * len(spec.shape), spec.shape, spec.item_size, limit)
    ]
    shares: list[list[Cut]] = [[] for _ in range(world_size)]
    loads = [(0, rank) for rank in range(world_size)]
    for cut in sorted(cuts, key=lambda cut: (-cut.size, cut.name, cut.offset)):
        load, rank = loads[0]
        shares[rank].append(cut)
        heapq.heapreplace(loads, (load + cut.size, rank))
    return shares


def _halve(
    name: str, offset: tuple[int, ...], shape: tuple[int, ...], item_size: int, limit: int
) -> Iterator[Cut]:
    size = math.prod(shape) * item_size
    if size <= limit:
        if size:
            yield Cut(name, offset, shape, size)
        return
    axis = next(axis for axis, length in enumerate(shape) if length > 1)
    half = shape[axis] // 2
    for start, length in ((0, half), (half, shape[axis] - half)):
        part_offset = (*offset[:axis], offset[axis] + start, *offset[axis + 1 :])
        yield from _halve(name, part_offset, (*shape[:axis], length, *shape[axis + 1 :]), item_size, limit)


def _group_into_files(cuts: list[Cut]) -> list[list[Cut]]:
    files: list[dict[str, Cut]] = []
    sizes: list[int] = []
    for cut in cuts:
        # A file holds one piece of a tensor at most, so the piece can go by the tensor's name.
        fits = (
            n for n, size in enumerate(sizes) if size + cut.size <= FILE_BYTES and cut.name not in files[n]
        )
        number = next(fits, len(files))
        if number == len(files):
            files.append({})
            sizes.append(0)
        files[number][cut.name] = cut
        sizes[number] += cut.size
    return [list(file.values()) for file in files]


def _append_file(share: ShareLayout, file: str, cuts: list[Cut], specs: dict[str, Spec]) -> None:
    # safetensors allows no gaps, so the widest types go first to keep each tensor aligned.
    cuts = sorted(cuts, key=lambda cut: -specs[cut.name].item_size)
    index, starts, end = {}, [], 0
    for cut in cuts:
        starts.append(end)
        span = [end, end := end + cut.size]
        index[cut.name] = {"dtype": specs[cut.name].dtype, "shape": cut.shape, "data_offsets": span}
    text = json.dumps(index, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    header = struct.pack("<Q", len(text)) + text

    start = share.size + -share.size % _ALIGNMENT
    share.headers.append((start, header))
    share.cuts += [(start + len(header) + at, cut) for at, cut in zip(starts, cuts, strict=True)]
    share.files[file] = Extent(start, len(header) + end)
    share.size = start + len(header) + end
