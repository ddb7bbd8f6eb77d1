"""A whole training state in a node's memory. The agent holds the file, so it outlives the ranks.

The file begins with the extent of its index, which is written last, so a torn copy has none.
"""

import contextlib
import fcntl
import os
import struct
import time
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import torch
import xxhash

from ...ops.cgroup import available_bytes
from ...ops.ipc.messages import Salvaged
from ...ops.quantities import format_size
from . import codec
from .hashes import bytes_of
from .layout import Spec
from .manifest import Damaged

# The index's offset, size and hash.
_HEADER = struct.Struct("<QQQ")
_CHUNK_BYTES = 32 * 1024**2
# Left free for the ranks that start next.
_SPARE_BYTES = 256 * 1024**2


class _Index(msgspec.Struct):
    label: Salvaged
    tree: bytes
    # In the order in which they lie in the file.
    specs: dict[str, Spec]
    tensors_hash: int


class SalvageFile:
    """`on_progress` is called often, also while another rank has the file locked."""

    def __init__(self, fd: int, on_progress: Callable[[], None]) -> None:
        self._fd, self._on_progress = fd, on_progress

    def label(self) -> Salvaged | None:
        index = self._index()
        return index and index.label

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The kernel unlocks the file if this process dies."""
        while True:
            try:
                fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                self._on_progress()
                time.sleep(0.002)
        try:
            yield
        finally:
            fcntl.lockf(self._fd, fcntl.LOCK_UN)

    def clear(self) -> None:
        os.ftruncate(self._fd, 0)

    def write(
        self, label: Salvaged, tree: bytes, tensors: dict[str, torch.Tensor], is_unchanged: Callable[[], bool]
    ) -> None:
        """The copy counts only if the tensors are unchanged at its end. Raises MemoryError."""
        self.clear()
        size, room = sum(each.nbytes for each in tensors.values()), available_bytes() - _SPARE_BYTES
        if size > room:
            raise MemoryError(f"it takes {format_size(size)}, and {format_size(max(0, room))} is free")
        offset, digest = _HEADER.size, xxhash.xxh3_64()
        for chunk in _chunks(tensors):
            data = chunk.cpu().numpy().data
            digest.update(data)
            offset = self._put(data, offset)
        if not is_unchanged():
            return self.clear()
        specs = {name: codec.spec_of(tensor) for name, tensor in tensors.items()}
        index = msgspec.msgpack.encode(_Index(label, tree, specs, digest.intdigest()))
        self._put(index, offset)
        self._put(_HEADER.pack(offset, len(index), xxhash.xxh3_64_intdigest(index)), 0)

    def read(self) -> tuple[bytes, dict[str, torch.Tensor]]:
        """Raises Damaged."""
        if not (index := self._index()):
            raise Damaged("its index has changed")
        tensors = {
            name: torch.empty(spec.shape, dtype=codec.DTYPES[spec.dtype], device="cpu")
            for name, spec in index.specs.items()
        }
        offset, digest = _HEADER.size, xxhash.xxh3_64()
        for chunk in _chunks(tensors):
            offset += os.preadv(self._fd, [data := chunk.numpy().data], offset)
            digest.update(data)
            self._on_progress()
        if digest.intdigest() != index.tensors_hash:
            raise Damaged("its tensors do not match their checksum")
        return index.tree, tensors

    def _index(self) -> _Index | None:
        offset, size, expected = _HEADER.unpack(
            os.pread(self._fd, _HEADER.size, 0).ljust(_HEADER.size, b"\0")
        )
        if not size or offset + size > os.fstat(self._fd).st_size:
            return None
        data = os.pread(self._fd, size, offset)
        return (
            msgspec.msgpack.decode(data, type=_Index) if xxhash.xxh3_64_intdigest(data) == expected else None
        )

    def _put(self, data: Any, offset: int) -> int:
        if os.pwrite(self._fd, data, offset) != len(data):
            raise MemoryError("the kernel has no more memory for it")
        self._on_progress()
        return offset + len(data)


def _chunks(tensors: dict[str, torch.Tensor]) -> Iterator[torch.Tensor]:
    for tensor in tensors.values():
        yield from bytes_of(tensor).split(_CHUNK_BYTES) if tensor.numel() else ()
