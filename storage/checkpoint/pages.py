"""Gives a new tensor its memory in one call, which costs less than a page fault for every 4 KiB."""

import ctypes
import mmap

import torch

_MADV_POPULATE_WRITE = 23
_LEAST_BYTES = 256 * 1024
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def populate(tensor: torch.Tensor) -> None:
    """It changes no value. If the kernel refuses, the pages come at their first use."""
    if tensor.nbytes >= _LEAST_BYTES:
        before = tensor.data_ptr() % mmap.PAGESIZE
        for advice in (mmap.MADV_HUGEPAGE, _MADV_POPULATE_WRITE):
            _madvise(tensor.data_ptr() - before, before + tensor.nbytes, advice)
