"""The few calls that a run needs of its storage. Keys are paths inside the run."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol, TypeVar

from ...ops.background import for_each
from ...ops.errors import UsageError

MAX_READ_BYTES = 64 * 1024**2
# How many requests one transfer makes at once.
STREAMS = 16
# Small enough to stay in the processor's cache while it is hashed and copied.
CHUNK_BYTES = 1024**2


class Sink(Protocol):
    def write(self, data: bytes, /) -> object:
        """Takes a file's next bytes, on any thread. It must not raise, or the store would be blamed."""


S = TypeVar("S", bound=Sink)
Buffer = bytes | memoryview


class StorageError(UsageError):
    may_be_local = True

    def __init__(self, message: str, *, refused: bool, is_ambiguous: bool = False) -> None:
        super().__init__(message)
        # True if the store rejected the request, and False for an outage.
        self.refused = refused
        # True if a mistake in the settings and an outage would look alike, as when nothing listens.
        self.is_ambiguous = is_ambiguous


class Store(ABC):
    url: str
    # The least time between two writes to one key that every store of this kind allows.
    write_gap_s: float = 0
    # True once the address and the credentials have worked. If they fail later, that is an outage.
    is_proven = False
    # True once a write has shown that overwritten and deleted files are kept.
    keeps_versions = False
    # Called, from any thread, when a part of a file has arrived.
    on_progress: Callable[[], None] = staticmethod(lambda: None)

    def url_of(self, key: str) -> str:
        return f"{self.url}/{key}"

    @abstractmethod
    def read(self, key: str, max_bytes: int = MAX_READ_BYTES) -> bytes | None:
        """None if the key is absent. Returns `max_bytes + 1` bytes at most, so callers can detect excess."""

    def read_into(self, key: str, max_bytes: int, new_sink: Callable[[], S]) -> S | None:
        """Like `read`, for a store that need not hold the whole file. Each try gets a new sink."""
        if (data := self.read(key, max_bytes)) is None:
            return None
        (sink := new_sink()).write(data)
        return sink

    @abstractmethod
    def write(self, key: str, data: Buffer) -> None:
        """Writes atomically: readers see all of the data or none of it."""

    @abstractmethod
    def create(self, key: str, data: bytes) -> bool:
        """Writes only if the key is absent. Of several racing writers, one gets True."""

    @abstractmethod
    def keys(self, folder: str) -> list[str]:
        """Every key below the folder, sorted."""

    @abstractmethod
    def sizes(self, folder: str) -> dict[str, int]:
        """The size in bytes of every key below the folder."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Does nothing if the key is absent."""

    def delete_folder(self, folder: str) -> None:
        for_each(self.delete, self.keys(folder), STREAMS)
