"""Keeps trying a storage call through an outage."""

from collections.abc import Callable
from typing import TypeVar

from ...ops import system
from ...ops.backoff import Backoff
from .store import StorageError

T = TypeVar("T")

DEFAULT_SAVE_TIMEOUT_S = 300.0
_BACKOFF = Backoff(0.1, 2)


def retry(call: Callable[[], T], on_failure: Callable[[StorageError], None]) -> T:
    """Tries until the call succeeds or `on_failure` raises."""
    delays = _BACKOFF.delays()
    while True:
        try:
            return call()
        except StorageError as error:
            on_failure(error)
        system.sleep(next(delays))
