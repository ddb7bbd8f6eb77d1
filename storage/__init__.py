"""A run in a folder or a bucket: its journal, checkpoints and events.

The journal and all that a coordinator needs import no torch.
"""

from .backends.store import StorageError, Store
from .backends.urls import open_store
from .run.journal import Journal
from .run.run import Run

__all__ = ["Journal", "Run", "StorageError", "Store", "open_store"]
