"""Operator requests: save, stop and rollback. Each is addressed to one term, and later terms ignore it."""

import contextlib
from collections.abc import Iterator
from typing import Literal

import msgspec

from ..backends.store import StorageError, Store

_FOLDER = "requests"
_MAX_BYTES = 1024


class Request(msgspec.Struct, frozen=True):
    id: str
    action: Literal["save", "stop", "rollback"]
    step: int = 0


def post(store: Store, term: int, request: Request) -> None:
    store.write(_key(term, request), msgspec.json.encode(request))


def withdraw(store: Store, term: int, request: Request) -> None:
    store.delete(_key(term, request))


class Inbox:
    """Reads one term's requests. The sender deletes each, so a failed read here never loses one."""

    def __init__(self, store: Store, term: int) -> None:
        self._store, self._own = store, f"{_FOLDER}/{term:010}-"
        self._read: set[str] = set()

    def collect(self) -> Iterator[Request]:
        """Yields each new request once, and deletes those that were addressed to earlier terms."""
        keys = {key for key in self._store.keys(_FOLDER) if key.endswith(".json")}
        self._read &= keys
        for key in sorted(keys - self._read):
            if key.startswith(self._own):
                data = self._store.read(key, _MAX_BYTES)
                self._read.add(key)
                with contextlib.suppress(ValueError):
                    yield msgspec.json.decode(data or b"", type=Request)
            elif key < self._own:
                self._read.add(key)
                with contextlib.suppress(StorageError):
                    self._store.delete(key)


def _key(term: int, request: Request) -> str:
    return f"{_FOLDER}/{term:010}-{request.id}.json"
