"""Speeds up large imports, such as torch's, by about a third."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def importing_for_good() -> Iterator[None]:
    """Pauses the garbage collector, and then freezes all objects so that it never scans them.

    That also makes the exit faster, and keeps a forked child's pages shared.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
