"""Whose certificates an agent accepts: those published in the run, or the one that a shared secret gives."""

import contextlib
import functools
import re
import ssl
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable

from ...ops import system
from ...ops.background import in_background
from ...storage.backends.store import StorageError, Store
from .tls import Identity, identity_from_secret, new_context, new_identity

_FOLDER = "agents"
_NAME = re.compile(r"[0-9a-f]{12}")
_MAX_CERTIFICATE_BYTES = 4096
_LIST_EVERY_S = 0.1
_MAX_WAIT_S = 5
_LEARN_AGAIN_S = 5


class Trust(ABC):
    """Any thread may call it. A lookup may block, and raise StorageError."""

    def __init__(self, me: Identity) -> None:
        self.me = me
        self._context = functools.lru_cache(maxsize=2048)(functools.partial(new_context, me))

    def context_for(self, name: str, is_server: bool) -> ssl.SSLContext | None:
        """None if no such agent is trusted. With `is_server`, that agent is the one who calls."""
        if certificate := self._certificate_of(name, is_server):
            with contextlib.suppress(ValueError, ssl.SSLError):
                return self._context(certificate, is_server)
        return None

    def context_for_strangers(self) -> ssl.SSLContext:
        return self._context(None, True)

    @abstractmethod
    def _certificate_of(self, name: str, is_server: bool) -> bytes | None: ...


class SecretTrust(Trust):
    def __init__(self, secret: bytes) -> None:
        super().__init__(identity_from_secret(secret))

    def _certificate_of(self, name: str, is_server: bool) -> bytes | None:
        return self.me.certificate if name == self.me.name else None


class PublishedTrust(Trust):
    """Whoever can write to the run's storage is trusted. A certificate is read once, and then remembered."""

    def __init__(self, store: Store, node_id: str) -> None:
        super().__init__(new_identity(node_id))
        self._store, self._is_published = store, False
        self._known: dict[str, bytes] = {}
        self._listing = threading.Lock()
        self._listed: frozenset[str] = frozenset()
        self._listed_at = -_LIST_EVERY_S
        self._to_learn: set[tuple[str, bool]] = set()
        self._learning = threading.Lock()

    def publish(self) -> None:
        self._is_published = True  # A write that fails may have arrived.
        self._store.write(_key(self.me.name), self.me.certificate)

    def has_published(self, name: str) -> bool:
        return self._read(name) is not None

    def withdraw(self, timeout_s: float) -> None:
        """Deletes this agent's certificate. One that is left does no harm, as its key is gone."""
        if self._is_published:
            system.wait([in_background(lambda: self._store.delete(_key(self.me.name)))], timeout_s)

    def learn(self, callers: Iterable[str], callees: Iterable[str], after_s: float) -> None:
        """Reads these agents' certificates in the background, so that a later connection needs no storage."""
        self._to_learn = {(name, True) for name in callers} | {(name, False) for name in callees}
        if self._learning.acquire(blocking=False):
            system.start_thread(lambda: self._keep_learning(after_s))

    def _keep_learning(self, after_s: float) -> None:
        done = None
        while self._to_learn is not done:
            time.sleep(after_s)
            try:
                for name, is_server in (wanted := self._to_learn):
                    if name != self.me.name and self._certificate_of(name, is_server=False):
                        self.context_for(name, is_server)
                done = wanted
            except StorageError:
                time.sleep(_LEARN_AGAIN_S)
        self._learning.release()

    def _certificate_of(self, name: str, is_server: bool) -> bytes | None:
        is_new = name not in self._known and _NAME.fullmatch(name)
        # A caller's name may be made up, so it costs a read only if it is listed.
        if is_new and (not is_server or self._is_listed(name)) and (certificate := self._read(name)):
            self._known[name] = certificate
        return self._known.get(name)

    def _read(self, name: str) -> bytes | None:
        return self._store.read(_key(name), _MAX_CERTIFICATE_BYTES)

    def _is_listed(self, name: str) -> bool:
        """Callers share one listing, so a flood of made-up names costs few requests and holds nobody up."""
        asked_at = time.monotonic()
        # Or callers would pile up, each with a thread and a socket, while storage hangs.
        if not self._listing.acquire(timeout=_MAX_WAIT_S):
            raise StorageError(f"cannot list {self._store.url_of(_FOLDER)} in time", refused=False)
        try:
            if _key(name) not in self._listed and self._listed_at < asked_at:
                time.sleep(max(0, self._listed_at + _LIST_EVERY_S - time.monotonic()))
                started = time.monotonic()
                self._listed, self._listed_at = frozenset(self._store.keys(_FOLDER)), started
            return _key(name) in self._listed
        finally:
            self._listing.release()


def _key(name: str) -> str:
    return f"{_FOLDER}/{name}.pem"
