"""Retries opening a run during a storage outage, or while the job that holds it is being replaced."""

import math
from collections.abc import Callable
from typing import TypeVar

from ...ops import system
from ...ops.backoff import Backoff
from ...ops.errors import RunInUse
from ...ops.quantities import format_duration
from ...storage.backends.retry import cause_of, grace_s
from ...storage.backends.store import StorageError

T = TypeVar("T")

_BACKOFF = Backoff(1, 1)
# A refusal by storage is usually a mistake, but on a new node the credentials may not be ready yet.
_REFUSAL_TIMEOUT_S = 60


def retry_opening(
    call: Callable[[], T],
    timeout_s: float | None,
    warn: Callable[[str], None],
    pause: Callable[[float], None] | None = None,
) -> T:
    started, warned_of, delays = system.now(), None, _BACKOFF.delays()
    while True:
        try:
            return call()
        except (RunInUse, StorageError) as error:
            if timeout_s is None and not warned_of:
                started = system.now()  # A request that got no answer may have taken longer than the grace.
            limit_s = _limit_s(error, timeout_s)
            if system.now() - started >= limit_s:
                raise
            if type(error) is not warned_of:
                warned_of, cause = type(error), cause_of(error)
                warn(f"waiting for up to {format_duration(limit_s)} (--open-timeout), because {cause}")
        (pause or system.sleep)(next(delays))


def _limit_s(error: RunInUse | StorageError, timeout_s: float | None) -> float:
    if isinstance(error, RunInUse):
        return timeout_s or 0
    if timeout_s is None:
        return grace_s(error)
    return min(timeout_s, _REFUSAL_TIMEOUT_S if error.refused else math.inf)
