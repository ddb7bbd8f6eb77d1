"""Reads a checkpoint back into tensors, whatever world size wrote it."""

import contextlib
import math
from typing import Any

import safetensors.torch
import torch

from ..ops.background import for_each
from ..ops.messages import CheckpointRef, Extent, Piece
from . import codec
from .checkpoint import Damaged, FileEntry, Manifest, describe, read_file, read_manifest
from .layout import box
from .slot import read_extent
from .store import Store


class Reader:
    def __init__(
        self, store: Store, ref: CheckpointRef, in_memory: dict[str, tuple[str, Extent]] | None = None
    ) -> None:
        self._store, self._ref = store, ref
        self._in_memory = in_memory or {}
        self.files_from_memory: list[str] = []

    def read(self, only: str | None = None) -> Any:
        """The whole state, or the one entry of it that `only` names."""
        manifest = read_manifest(self._store, self._ref)
        tensors: dict[str, torch.Tensor] = {}
        wanted: dict[str, list[tuple[str, Piece]]] = {}

        def allocate(name: str) -> torch.Tensor:
            if name not in tensors:
                tensors[name] = _empty_tensor(manifest, name)
                for piece in manifest.tensors[name].pieces:
                    wanted.setdefault(piece.file, []).append((name, piece))
            return tensors[name]

        def fill(file: str) -> None:
            stored = safetensors.torch.load(self._bytes_of(file, manifest.files[file]))
            for name, piece in wanted[file]:
                target = tensors[name][box(piece.offset, piece.shape)]
                if name not in stored or not stored[name].shape == target.shape == piece.shape:
                    raise ValueError(f"{file} does not hold its piece of {name}")
                target.copy_(stored[name])

        try:
            # The first pass only finds out which tensors are needed.
            codec.decode(bytes(manifest.tree), allocate, only)
            for_each(fill, wanted)
            return codec.decode(bytes(manifest.tree), tensors.__getitem__, only)
        except (ValueError, safetensors.SafetensorError) as error:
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


def _empty_tensor(manifest: Manifest, name: str) -> torch.Tensor:
    entry = manifest.tensors[name]
    dtype, elements = codec.DTYPES[entry.dtype], math.prod(entry.shape)
    stored_bytes = sum(manifest.files[file].size for file in {piece.file for piece in entry.pieces})
    covered = sum(math.prod(piece.shape) for piece in entry.pieces)
    if min(entry.shape, default=0) < 0 or covered != elements or elements * dtype.itemsize > stored_bytes:
        raise ValueError(f"the pieces of {name} do not make up its shape")
    return torch.empty(entry.shape, dtype=dtype)
