"""Keeps trying a storage call through an outage."""

import time
from collections.abc import Callable
from typing import TypeVar

from .store import StorageError

T = TypeVar("T")

DEFAULT_SAVE_TIMEOUT_S = 300.0
_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 2.0


def retry(call: Callable[[], T], on_failure: Callable[[StorageError], None]) -> T:
    """Tries until the call succeeds or `on_failure` raises."""
    pause = _FIRST_PAUSE_S
    while True:
        try:
            return call()
        except StorageError as error:
            on_failure(error)
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_S)
