"""Has glibc keep the memory that a step frees, for the next step."""

import ctypes
import os

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 256 * 1024**2
# The upper limit of glibc's dynamic mmap threshold. Setting any threshold turns that adjustment off.
_LEAST_MAPPED_BYTES = 32 * 1024**2


def keep_freed_memory() -> None:
    """Without this, each CPU step may page-fault on all of its activations and gradients again."""
    thresholds = {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"}
    is_tuned = thresholds & os.environ.keys() or "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "")
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and not is_tuned:
        mallopt(_M_MMAP_THRESHOLD, _LEAST_MAPPED_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
