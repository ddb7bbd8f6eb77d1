"""Has glibc keep the memory that a step frees, for the next step."""

import ctypes
import os

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 256 * 1024**2
# The most that glibc would raise it to by itself, which it stops doing once anything is set.
_LEAST_MAPPED_BYTES = 32 * 1024**2


def keep_freed_memory() -> None:
    """Otherwise a step on the CPU may fault its activations and gradients in anew, page by page."""
    thresholds = {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"}
    is_tuned = thresholds & os.environ.keys() or "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "")
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and not is_tuned:
        mallopt(_M_MMAP_THRESHOLD, _LEAST_MAPPED_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
