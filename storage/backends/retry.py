"""Keeps trying a storage call through an outage."""

from collections.abc import Callable
from typing import TypeVar

from ...ops import system
from ...ops.backoff import Backoff
from ...ops.quantities import format_duration
from .store import StorageError

T = TypeVar("T")

DEFAULT_SAVE_TIMEOUT_S = 300.0
_BACKOFF = Backoff(0.1, 2)
# Long enough for a server's restart, and short enough for someone who has mistyped its address.
_AMBIGUOUS_GRACE_S = 6
_OUTAGE_GRACE_S = 30


def retry(call: Callable[[], T], on_failure: Callable[[StorageError], None]) -> T:
    """Tries until the call succeeds or `on_failure` raises."""
    delays = _BACKOFF.delays()
    while True:
        try:
            return call()
        except StorageError as error:
            on_failure(error)
        system.sleep(next(delays))


def grace_s(error: StorageError) -> float:
    """How long to wait for this error to pass, where the user has set no limit."""
    return _AMBIGUOUS_GRACE_S if error.is_ambiguous else 0 if error.refused else _OUTAGE_GRACE_S


def retry_briefly(call: Callable[[], T], warn: Callable[[str], None]) -> T:
    """Tries through a short outage, and raises a refusal at once."""
    failed_at: float | None = None

    def on_failure(error: StorageError) -> None:
        nonlocal failed_at
        waited_s = 0 if failed_at is None else system.now() - failed_at
        if waited_s >= grace_s(error):
            raise error
        if failed_at is None:
            failed_at = system.now()
            warn(f"waiting for up to {format_duration(grace_s(error))}, because {cause_of(error)}")

    return retry(call, on_failure)


def cause_of(error: Exception) -> str:
    """The error's message without its last line, which is the advice."""
    lines = str(error).splitlines()
    return " ".join(lines[:-1] or lines)
