"""Cuts a snapshot's tensors into pieces, divides them among ranks, and lays each share out as safetensors.

The layout depends only on names, types, shapes and the world size, so ranks agree without communicating.
"""

import heapq
import itertools
import json
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from ...ops.ipc.messages import Contents, Extent
from ...ops.schema.stored import Piece, TensorEntry

# Small enough for one PUT and for a few to be in memory at once.
FILE_BYTES = 32 * 1024**2
_MIN_PIECE_BYTES = 256 * 1024
_ALIGNMENT = 64


class Spec(NamedTuple):
    # As safetensors spells it, such as F32.
    dtype: str
    item_size: int
    shape: tuple[int, ...]


class Box(NamedTuple):
    offset: tuple[int, ...]
    shape: tuple[int, ...]

    def overlap(self, other: "Box") -> "Box | None":
        sides = list(zip(self.offset, self.shape, other.offset, other.shape, strict=True))
        offset = tuple(max(ours, theirs) for ours, _, theirs, _ in sides)
        ends = [min(ours + length, theirs + extent) for ours, length, theirs, extent in sides]
        shape = tuple(end - start for start, end in zip(offset, ends, strict=True))
        return Box(offset, shape) if all(length > 0 for length in shape) else None

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """The slices that select this box from a tensor that holds the box `outer`."""
        sides = zip(self.offset, self.shape, outer.offset, strict=True)
        return tuple(slice(start - origin, start - origin + length) for start, length, origin in sides)


class Cut(NamedTuple):
    name: str
    offset: tuple[int, ...]
    shape: tuple[int, ...]
    size: int


@dataclass
class ShareLayout:
    """One rank's files, one after another in its slot."""

    files: dict[str, Extent] = field(default_factory=dict)
    # Headers and cuts are each paired with their byte offset in the slot.
    headers: list[tuple[int, bytes]] = field(default_factory=list)
    cuts: list[tuple[int, Cut]] = field(default_factory=list)
    size: int = 0


def lay_out(
    share: ShareLayout,
    specs: dict[str, Spec],
    own: dict[str, Box | None],
    rank: int,
    world_size: int,
    prefix: str = "",
) -> dict[str, TensorEntry]:
    """Adds this rank's files to `share`, and returns the pieces that it has to report.

    `own` names the tensors that differ by rank, each with the box that this rank stores, or None.
    """
    replicated = {name: spec for name, spec in specs.items() if name not in own}
    own_cuts = [
        cut
        for name, box in own.items()
        if box
        for cut in _halve(name, *box, specs[name].item_size, FILE_BYTES)
    ]
    pieces: dict[str, list[Piece]] = {name: [] for name in specs if rank == 0 or name in own}
    parts = [(owner, f"{owner:05}", cuts) for owner, cuts in enumerate(_share_out(replicated, world_size))]
    for owner, stem, cuts in [*parts, (rank, f"{rank:05}-own", own_cuts)]:
        for number, group in enumerate(_group_into_files(cuts) if rank in (0, owner) else ()):
            file = f"{prefix}{stem}-{number:05}.safetensors"
            for cut in group:
                pieces.get(cut.name, []).append(Piece(file, cut.offset, cut.shape))
            if owner == rank:
                _append_file(share, file, group, specs)
    return {name: TensorEntry(specs[name].dtype, specs[name].shape, tuple(of)) for name, of in pieces.items()}


def merge(parts: list[Contents]) -> Contents:
    """Merges the ranks' reports into the contents of the whole snapshot."""

    def joined(entries: list[dict[str, TensorEntry]]) -> dict[str, TensorEntry]:
        found: dict[str, list[TensorEntry]] = {}
        for name, entry in itertools.chain.from_iterable(each.items() for each in entries):
            found.setdefault(name, []).append(entry)
        return {
            name: replace(of[0], pieces=tuple(piece for entry in of for piece in entry.pieces))
            for name, of in found.items()
        }

    return replace(
        parts[0],
        tensors=joined([part.tensors for part in parts]),
        frozen_tensors=joined([part.frozen_tensors for part in parts]),
        rank_trees=tuple(tree for part in parts for tree in part.rank_trees),
    )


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
        # A file holds at most one piece of each tensor, so the piece can be stored under the tensor's name.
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
