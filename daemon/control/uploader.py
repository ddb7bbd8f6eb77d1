"""Uploads one node's shares of a snapshot from shared memory, even if the ranks die meanwhile."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future

from msgspec import Struct

from ...ops import system
from ...ops.background import in_background
from ...ops.ipc.messages import Extent, Share
from ...ops.schema.stored import CheckpointRef
from ...storage.backends.retry import retry
from ...storage.backends.store import StorageError, Store
from ...storage.checkpoint.manifest import FileEntry, Upload
from ...storage.checkpoint.slot import sources_in


class StartUpload(Struct, frozen=True, tag=True):
    """Upload the latest shares of these local ranks to `folder`."""

    folder: str
    numbers: tuple[int, ...]
    gives_up_if_refused: bool


class CancelUpload(Struct, frozen=True, tag=True):
    pass


class Stored(Struct, frozen=True, tag=True):
    folder: str
    files: dict[str, FileEntry]


class UploadFailed(Struct, frozen=True, tag=True):
    """One attempt has failed."""

    folder: str
    message: str
    refused: bool


class Uploader:
    def __init__(self, store: Store, report: Callable[[Stored | UploadFailed], None]) -> None:
        """`report` is called from another thread."""
        self._store, self._report = store, report
        self._shares: dict[int, tuple[int, Share]] = {}
        self._over = system.new_event()
        self._over.set()
        self._folder = ""
        self._in_memory: dict[str, tuple[str, Extent]] = {}

    @property
    def is_busy(self) -> bool:
        return not self._over.is_set()

    def hold(self, number: int, slot_fd: int, share: Share) -> None:
        """Remembers the share that local rank `number` has put in its slot."""
        self._shares[number], self._folder = (slot_fd, share), ""

    def start(self, order: StartUpload) -> Future[None]:
        self.cancel()
        shares = [self._shares[number] for number in order.numbers]
        self._folder, self._over = order.folder, system.new_event()
        self._in_memory = {
            name: (f"/proc/{os.getpid()}/fd/{fd}", extent)
            for fd, share in shares
            for name, extent in share.files.items()
        }
        sources = {name: read for fd, share in shares for name, read in sources_in(fd, share.files).items()}
        upload, over = Upload(self._store, order.folder, sources), self._over
        return in_background(lambda: self._upload(upload, order, over))

    def cancel(self) -> None:
        self._over.set()

    def in_memory(self, ref: CheckpointRef | None) -> dict[str, tuple[str, Extent]]:
        """The checkpoint's files that are still in this node's slots."""
        return self._in_memory if ref and ref.folder == self._folder else {}

    def _upload(self, upload: Upload, order: StartUpload, over: threading.Event) -> None:
        def on_failure(error: StorageError) -> None:
            self._report(UploadFailed(order.folder, str(error), error.refused))
            if over.is_set() or (error.refused and order.gives_up_if_refused):
                raise error

        try:
            self._report(Stored(order.folder, retry(upload.attempt, on_failure)))
        finally:
            over.set()
