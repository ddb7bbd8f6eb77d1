"""A run in a folder or a bucket: its journal, checkpoints and events.

The modules that a coordinator needs, such as the journal, do not import torch.
"""

from .backends.store import StorageError, Store
from .backends.urls import open_store
from .run.journal import Journal
from .run.run import Run

__all__ = ["Journal", "Run", "StorageError", "Store", "open_store"]
