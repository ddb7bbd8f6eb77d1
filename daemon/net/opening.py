"""Waits out what keeps a node from its run only for a time: an outage, or a job that is being replaced."""

import math
import time
from collections.abc import Callable
from typing import TypeVar

from ...ops.errors import RunInUse
from ...ops.quantities import format_duration
from ...storage.backends.store import StorageError

T = TypeVar("T")

_PAUSE_S = 1.0
# A refusal is most often a mistake, but on a fresh node the credentials may not be ready yet.
_PATIENCE_WITH_REFUSALS_S = 60


def retry_opening(
    call: Callable[[], T],
    timeout_s: float | None,
    warn: Callable[[str], None],
    pause: Callable[[float], None] = time.sleep,
) -> T:
    started, told = time.monotonic(), None
    while True:
        try:
            return call()
        except (RunInUse, StorageError) as error:
            is_refusal = isinstance(error, StorageError) and error.refused
            limit_s = min(timeout_s or 0, _PATIENCE_WITH_REFUSALS_S if is_refusal else math.inf)
            if time.monotonic() - started >= limit_s:
                raise
            if type(error) is not told:
                told, cause = type(error), " ".join(str(error).splitlines()[:-1])
                warn(f"waiting for up to {format_duration(limit_s)} (--open-timeout), because {cause}")
        pause(_PAUSE_S)
