"""Checks, before training starts, that a store supports every operation that a run needs."""

from ...ops import system
from ...ops.errors import UsageError
from .store import Store

IGNORED_CONDITION_ADVICE = "Use a store that has conditional writes, such as Amazon S3 or a current MinIO."


def probe(store: Store, folder: str = "nodes") -> None:
    key = f"{folder}/.probe-{system.unique_id()}"
    store.create(key, b"first")
    overwritten = store.create(key, b"second")
    body = store.read(key)
    listed = key in store.keys(folder)
    store.delete(key)
    if overwritten or body == b"second":
        raise UsageError(
            f"{store.url} ignores create-if-absent (If-None-Match), so the run's journal would not be safe.\n"
            f"{IGNORED_CONDITION_ADVICE}"
        )
    if body != b"first" or not listed:
        raise UsageError(
            f"{store.url} did not show a file right after it was written.\n"
            "Use a store with strongly consistent reads and listings."
        )
