"""A run in a folder or a bucket: its journal, checkpoints and events.

Only `codec`, `reader` and `export` import torch.
"""

from .journal import Journal
from .run import Run
from .store import StorageError, Store
from .urls import open_store

__all__ = ["Journal", "Run", "StorageError", "Store", "open_store"]
