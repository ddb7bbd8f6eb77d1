"""Reads a checkpoint back into tensors, whatever world size wrote it and however it was sharded."""

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import torch

from ...ops.background import for_each
from ...ops.ipc.messages import Extent
from ...ops.schema.stored import CheckpointRef, Piece, TensorEntry
from ..backends.store import STREAMS, Store
from . import codec
from .hashes import bits_of
from .layout import Box
from .manifest import Damaged, FileEntry, Manifest, describe, read_file, read_manifest
from .shards import box_of, is_sharded, shard_like
from .slot import read_extent

# Maps a saved tensor's name and shape to the live tensor whose sharding it should get.
Templates = Callable[[str, tuple[int, ...]], torch.Tensor | None]
# Room for a full file and its header on each stream. Larger files get fewer streams.
_MAX_BYTES_IN_FLIGHT = 520 * 1024**2


class Reader:
    def __init__(
        self, store: Store, ref: CheckpointRef, in_memory: dict[str, tuple[str, Extent]] | None = None
    ) -> None:
        self._store, self._ref = store, ref
        self._in_memory = in_memory or {}
        self._manifest: Manifest | None = None
        self.files_from_memory: list[str] = []

    @property
    def manifest(self) -> Manifest:
        self._manifest = self._manifest or read_manifest(self._store, self._ref)
        return self._manifest

    def read(self, only: str | None = None, templates: Templates | None = None) -> Any:
        """Reads the whole state, or only the entry `only`. Tensors are sharded like their templates."""
        return self._read(bytes(self.manifest.tree), only, templates)

    def read_of_rank(self, rank: int) -> Any:
        return self._read(bytes(self.manifest.rank_trees[rank]), None, None)

    def _read(self, tree: bytes, only: str | None, templates: Templates | None) -> Any:
        manifest = self.manifest
        targets: dict[str, tuple[torch.Tensor, Box]] = {}
        results: dict[str, torch.Tensor] = {}
        sharded: dict[str, torch.Tensor] = {}
        wanted: dict[str, list[tuple[str, Piece]]] = {}

        def allocate(name: str) -> torch.Tensor:
            if name not in targets:
                entry = _checked_entry(manifest, name)
                box = Box((0,) * len(entry.shape), entry.shape)
                template = templates(name, entry.shape) if templates else None
                if template is not None and is_sharded(template) and template.shape == entry.shape:
                    box, sharded[name] = box_of(template), template
                targets[name] = (torch.empty(box.shape, dtype=codec.DTYPES[entry.dtype], device="cpu"), box)
                for piece in entry.pieces:
                    if box.overlap(Box(piece.offset, piece.shape)):
                        wanted.setdefault(piece.file, []).append((name, piece))
            return targets[name][0]

        def fill(file: str) -> None:
            stored = _bits_in(self._bytes_of(file, manifest.files[file]))
            for name, piece in wanted[file]:
                (target, box), source = targets[name], Box(piece.offset, piece.shape)
                dtype, bits = stored.get(name, ("", np.empty(0)))
                if (dtype, bits.shape) != (manifest.tensors[name].dtype, piece.shape):
                    raise ValueError(f"{file} does not hold its piece of {name}")
                shared = box.overlap(source)
                assert shared
                bits_of(target).numpy()[shared.within(box)] = bits[shared.within(source)]
            self._store.on_progress()

        try:
            # The first pass only finds out which tensors are needed.
            codec.decode(tree, allocate, only)
            for_each(fill, wanted, _streams_for([manifest.files[file].size for file in wanted]))
            for name, (tensor, _) in targets.items():
                results[name] = shard_like(sharded[name], tensor) if name in sharded else tensor
            return codec.decode(tree, results.__getitem__, only)
        except ValueError as error:
            raise Damaged(f"{self._store.url_of(self._ref.folder)} cannot be read: {error}") from None

    def _bytes_of(self, file: str, entry: FileEntry) -> bytes:
        if file in self._in_memory:
            path, extent = self._in_memory[file]
            with contextlib.suppress(OSError), open(path, "rb") as slot:
                data = read_extent(slot.fileno(), extent)
                if describe(data) == entry:
                    self.files_from_memory.append(file)
                    return data
        return read_file(self._store, self._ref, file, entry)


def _streams_for(sizes: list[int]) -> int:
    totals = itertools.accumulate(sorted(sizes, reverse=True)[:STREAMS])
    return max(1, sum(total <= _MAX_BYTES_IN_FLIGHT for total in totals))


class _Stored(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def _bits_in(file: bytes) -> dict[str, tuple[str, np.ndarray]]:
    """Each tensor's type and a view of its bits. safetensors' own loader would copy them twice."""
    first, found = 8 + int.from_bytes(file[:8], "little"), {}
    for name, stored in msgspec.json.decode(file[8:first], type=dict[str, _Stored]).items():
        if stored.dtype not in codec.DTYPES:
            raise ValueError(f"{name} has the unknown type {stored.dtype}")
        data = memoryview(file)[first:][slice(*stored.data_offsets)]
        bits = np.frombuffer(data, f"<i{codec.DTYPES[stored.dtype].itemsize}")
        found[name] = (stored.dtype, bits.reshape(stored.shape))
    return found


def _checked_entry(manifest: Manifest, name: str) -> TensorEntry:
    entry = manifest.tensors[name]
    dtype, elements = codec.DTYPES[entry.dtype], math.prod(entry.shape)
    whole = Box((0,) * len(entry.shape), entry.shape)
    stored_bytes = sum(manifest.files[file].size for file in {piece.file for piece in entry.pieces})
    boxes = [Box(piece.offset, piece.shape) for piece in entry.pieces]
    is_covered = sum(math.prod(box.shape) for box in boxes) == elements and all(
        whole.overlap(b) == b for b in boxes
    )
    if min(entry.shape, default=0) < 0 or not is_covered or elements * dtype.itemsize > stored_bytes:
        raise ValueError(f"the pieces of {name} do not make up its shape")
    return entry
