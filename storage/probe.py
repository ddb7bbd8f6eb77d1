"""Tries, before any training, each thing that a run will need of its store."""

import uuid

from ..ops.errors import UsageError
from .store import Store


def probe(store: Store) -> None:
    key = f"nodes/.probe-{uuid.uuid4().hex}"
    store.create(key, b"first")
    overwritten = store.create(key, b"second")
    body = store.read(key)
    listed = key in store.keys("nodes")
    store.delete(key)
    if overwritten or body == b"second":
        raise UsageError(
            f"{store.url} ignores create-if-absent (If-None-Match), so the run's journal would not be safe.\n"
            "Use a store that has conditional writes, such as Amazon S3 or a current MinIO."
        )
    if body != b"first" or not listed:
        raise UsageError(
            f"{store.url} did not show a file right after it was written.\n"
            "Use a store with strongly consistent reads and listings."
        )
