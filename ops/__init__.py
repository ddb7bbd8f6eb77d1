"""What every part shares: errors, events, logs, metrics, and the messages between agent and rank."""

from .errors import OutlastError

__all__ = ["OutlastError"]
