"""Uploads one node's shares of a snapshot from shared memory, even if the ranks die meanwhile."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable

from msgspec import Struct

from ...ops import system
from ...ops.background import run_detached
from ...ops.errors import OutlastError
from ...ops.ipc.messages import Extent, Share
from ...ops.schema.stored import CheckpointRef
from ...storage.backends import unexpected
from ...storage.backends.retry import retry
from ...storage.backends.store import Buffer, StorageError, Store
from ...storage.checkpoint.manifest import FileEntry, Upload
from ...storage.checkpoint.slot import sources_in

_PROGRESS_EVERY_S = 0.5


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


class UploadProgressed(Struct, frozen=True, tag=True):
    """Further files are in storage."""

    folder: str


class UploadFailed(Struct, frozen=True, tag=True):
    """One attempt has failed."""

    folder: str
    message: str
    refused: bool


UploadReport = Stored | UploadProgressed | UploadFailed


class _Cancelled(OutlastError):
    pass


class Uploader:
    def __init__(
        self, store: Store, report: Callable[[UploadReport], None], warn: Callable[[str], None]
    ) -> None:
        """`report` is called from another thread."""
        self._store, self._report, self._warn = store, report, warn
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

    def start(self, order: StartUpload) -> None:
        self.cancel()
        shares = [self._shares[number] for number in order.numbers]
        self._folder, self._over = order.folder, system.new_event()
        self._in_memory = {
            name: (f"/proc/{os.getpid()}/fd/{fd}", extent)
            for fd, share in shares
            for name, extent in share.files.items()
        }
        sources = {name: read for fd, share in shares for name, read in sources_in(fd, share.files).items()}
        run_detached(functools.partial(self._upload, order, sources, self._over), self._warn)

    def cancel(self) -> None:
        self._over.set()

    def in_memory(self, ref: CheckpointRef | None) -> dict[str, tuple[str, Extent]]:
        """The checkpoint's files that are still in this node's slots."""
        return self._in_memory if ref and ref.folder == self._folder else {}

    def _upload(
        self, order: StartUpload, sources: dict[str, Callable[[], Buffer]], over: threading.Event
    ) -> None:
        reported_files, reported_at = 0, system.now()

        def between_files() -> None:
            nonlocal reported_files, reported_at
            if over.is_set():
                raise _Cancelled
            if len(upload.written) > reported_files and system.now() - reported_at > _PROGRESS_EVERY_S:
                reported_files, reported_at = len(upload.written), system.now()
                self._report(UploadProgressed(order.folder))

        def on_failure(error: StorageError) -> None:
            if over.is_set():
                raise _Cancelled
            self._report(UploadFailed(order.folder, str(error), error.refused))
            if error.refused and order.gives_up_if_refused:
                raise _Cancelled

        upload = Upload(self._store, order.folder, sources, between_files)
        try:
            files = retry(lambda: unexpected.attempt(self._store, upload.attempt), on_failure)
            # Once cancelled, the slot may have been written to while the last files were read from it.
            if over.is_set():
                raise _Cancelled
            self._report(Stored(order.folder, files))
        except _Cancelled:
            over.set()
            # The coordinator's own deletion may have come before this node's last write.
            with contextlib.suppress(StorageError):
                upload.remove()
        finally:
            over.set()
