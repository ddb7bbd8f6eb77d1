"""Reads a checkpoint from its files."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterable

from ...ops.background import for_each
from ...ops.ipc.messages import Extent
from ...ops.schema.stored import CheckpointRef, Piece, TensorEntry
from ..backends.store import STREAMS, Store
from . import codec
from .file_parser import FileParser
from .layout import Box
from .manifest import FileEntry, Manifest, Measured, read_file, read_manifest
from .pages import populate
from .slot import chunks_of
from .state_reader import StateReader, Wanted

# A stream holds up to a file's worth if the sharding has changed. Larger files get fewer streams.
_MAX_BYTES_IN_FLIGHT = 520 * 1024**2


class Reader(StateReader):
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

    @property
    def rank_count(self) -> int:
        return len(self.manifest.rank_trees)

    def _name(self) -> str:
        return self._store.url_of(self._ref.folder)

    def _tree(self, rank: int | None) -> bytes:
        return bytes(self.manifest.tree if rank is None else self.manifest.rank_trees[rank])

    def _describe(self, name: str, rank: int | None) -> tuple[str, tuple[int, ...]]:
        entry = _checked_entry(self.manifest, name)
        return entry.dtype, entry.shape

    def _pieces(self, name: str, box: Box, rank: int | None) -> Iterable[Piece]:
        return self.manifest.tensors[name].pieces

    def _fill(self, wanted: dict[str, list[Wanted]]) -> None:
        manifest = self.manifest

        def fill(file: str) -> None:
            # Here, because a bucket's client copies all the files on one thread.
            for each in wanted[file]:
                if (place := each.place()) is not None:
                    populate(place)
            new_parser = functools.partial(FileParser, file, wanted[file], manifest.tensors)
            entry = manifest.files[file]
            parser = self._from_memory(file, entry, new_parser())
            (parser or read_file(self._store, self._ref, file, entry, new_parser)).finish()
            self._store.on_progress()

        for_each(fill, wanted, _streams_for([manifest.files[file].size for file in wanted]))

    def _from_memory(self, file: str, entry: FileEntry, parser: FileParser) -> FileParser | None:
        if file in self._in_memory:
            (path, extent), measured = self._in_memory[file], Measured(parser)
            with contextlib.suppress(OSError), open(path, "rb") as slot:
                for chunk in chunks_of(slot.fileno(), extent):
                    measured.write(chunk)
                if measured.describe() == entry:
                    self.files_from_memory.append(file)
                    return parser
        return None


def _streams_for(sizes: list[int]) -> int:
    totals = itertools.accumulate(sorted(sizes, reverse=True)[:STREAMS])
    return max(1, sum(total <= _MAX_BYTES_IN_FLIGHT for total in totals))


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
