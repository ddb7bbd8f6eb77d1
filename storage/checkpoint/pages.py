"""Gives a new array its memory in one call, which costs less than a page fault for every 4 KiB."""

import ctypes
import mmap

import numpy as np

_MADV_POPULATE_WRITE = 23
_LEAST_BYTES = 256 * 1024
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def populate(array: np.ndarray) -> None:
    """It changes no value. If the kernel refuses, the pages come at their first use."""
    if array.nbytes >= _LEAST_BYTES:
        before = array.ctypes.data % mmap.PAGESIZE
        for advice in (mmap.MADV_HUGEPAGE, _MADV_POPULATE_WRITE):
            _madvise(array.ctypes.data - before, before + array.nbytes, advice)
