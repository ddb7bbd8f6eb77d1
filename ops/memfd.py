"""Files that exist only in memory. conda's builds of Python have no `os.memfd_create`."""

import ctypes
import os

_MFD_CLOEXEC = 1
_memfd_create = ctypes.CDLL(None, use_errno=True).memfd_create


def create(name: str) -> int:
    """Returns a file descriptor. The name shows only in /proc."""
    if (fd := _memfd_create(name.encode(), _MFD_CLOEXEC)) < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return fd
