"""A slot is the shared memory that holds one rank's part of a snapshot."""

import functools
import mmap
import os
from collections.abc import Callable, Iterator

from ...ops import memfd
from ...ops.ipc.messages import Extent
from ...ops.quantities import format_size
from ..backends.store import CHUNK_BYTES, Buffer

# Only the data loader's workers use it.
SHARED_MEMORY = "/dev/shm"
SHARED_MEMORY_ADVICE = (
    f"Give {SHARED_MEMORY} more room: --shm-size in Docker, or an emptyDir with medium Memory in Kubernetes."
)


def new_slot() -> int:
    """It is not in /dev/shm, whose size is fixed, because a rank's share grows as the job loses nodes.

    The file has no name, so the kernel frees it however its holders die.
    """
    return memfd.create("outlast-slot")


def reserve(fd: int, size: int) -> None:
    # A mapping that cannot get its pages ends in SIGBUS, so claim them first.
    try:
        os.posix_fallocate(fd, 0, size)
    except OSError as error:
        raise MemoryError(f"cannot allocate {format_size(size)} for a snapshot: {error.strerror}") from None


def map_extent(fd: int, extent: Extent) -> memoryview:
    """Not a copy, whose page faults would cost more than its upload."""
    skipped = extent.offset % mmap.ALLOCATIONGRANULARITY
    flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
    memory = mmap.mmap(fd, skipped + extent.size, flags, mmap.PROT_READ, offset=extent.offset - skipped)
    return memoryview(memory)[skipped:]


def chunks_of(fd: int, extent: Extent) -> Iterator[bytes]:
    for start in range(0, extent.size, CHUNK_BYTES):
        yield os.pread(fd, min(CHUNK_BYTES, extent.size - start), extent.offset + start)


def sources_in(fd: int, files: dict[str, Extent]) -> dict[str, Callable[[], Buffer]]:
    return {name: functools.partial(map_extent, fd, extent) for name, extent in files.items()}
