"""The agent: it starts a node's ranks, watches them, and brings them back.

Importing this package imports no torch, so the fork server can start its own import early.
"""

from .settings import Command, Settings

__all__ = ["Command", "Settings"]
