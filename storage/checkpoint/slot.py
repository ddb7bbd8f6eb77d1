"""A slot is the shared memory that holds one rank's part of a snapshot."""

import errno
import functools
import os
import shutil
import tempfile
from collections.abc import Callable

from ...ops.errors import UsageError
from ...ops.ipc.messages import Extent
from ...ops.quantities import format_size

SHARED_MEMORY = "/dev/shm"
SHARED_MEMORY_ADVICE = (
    f"Give {SHARED_MEMORY} more room: --shm-size in Docker, or an emptyDir with medium Memory in Kubernetes."
)


def new_slot() -> int:
    """Returns the descriptor of an unnamed file, which the kernel frees even if its holders are killed."""
    try:
        with tempfile.TemporaryFile(dir=SHARED_MEMORY) as file:
            return os.dup(file.fileno())
    except OSError as error:
        raise UsageError(
            f"cannot keep snapshots in {SHARED_MEMORY}: {error.strerror}.\nMount a tmpfs there."
        ) from None


def reserve(fd: int, size: int) -> None:
    # Allocate the pages first, because writing to a mapping on a full tmpfs raises SIGBUS.
    try:
        os.posix_fallocate(fd, 0, size)
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        usage = shutil.disk_usage(SHARED_MEMORY)
        raise UsageError(
            f"{SHARED_MEMORY} is too small: a snapshot needs {format_size(size)} for each rank, and "
            f"{format_size(usage.free)} of {format_size(usage.total)} is free.\n{SHARED_MEMORY_ADVICE}"
        ) from None


def read_extent(fd: int, extent: Extent) -> bytes:
    return os.pread(fd, extent.size, extent.offset)


def sources_in(fd: int, files: dict[str, Extent]) -> dict[str, Callable[[], bytes]]:
    return {name: functools.partial(read_extent, fd, extent) for name, extent in files.items()}
