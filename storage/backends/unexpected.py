"""Lets a background writer treat any error as a failed attempt, which is reported and made again."""

from collections.abc import Callable
from typing import TypeVar

from ...ops.errors import OutlastError
from ...ops.redaction import redact
from .store import StorageError, Store

T = TypeVar("T")


def attempt(store: Store, call: Callable[[], T]) -> T:
    """Raises StorageError in place of an error that is not Outlast's own, such as a failed allocation."""
    try:
        return call()
    except OutlastError:
        raise
    except Exception as error:
        message = f"a write to {store.url} failed with {error!r}.\nCheck this node's memory and limits."
        raise StorageError(redact(message), refused=False) from None
