"""Uploads this node's shares of a snapshot from shared memory, whatever becomes of the ranks meanwhile."""

import os
import threading
from collections.abc import Callable

from ...ops import system
from ...ops.background import in_background
from ...ops.ipc.messages import Extent, Share
from ...ops.schema.stored import CheckpointRef
from ...storage.backends.probe import probe
from ...storage.backends.retry import retry
from ...storage.backends.store import StorageError, Store
from ...storage.checkpoint import manifest as checkpoint
from ...storage.checkpoint.slot import sources_in
from ..net.protocol import FromNode, StorageWorks, Stored, Upload, UploadFailed
from ..workers.rank import Rank


class Uploader:
    def __init__(self, store: Store, report: Callable[[FromNode], None]) -> None:
        self._store, self._report = store, report
        self._shares: dict[int, tuple[int, Share]] = {}
        self._over = system.new_event()
        self._over.set()
        self._folder = ""
        self._in_memory: dict[str, tuple[str, Extent]] = {}

    @property
    def is_busy(self) -> bool:
        return not self._over.is_set()

    def hold(self, rank: Rank, share: Share) -> None:
        self._shares[rank.number], self._folder = (rank.slot_fd, share), ""

    def start(self, order: Upload) -> None:
        self.cancel()
        shares = [self._shares[number] for number in order.numbers]
        self._folder, self._over = order.folder, system.new_event()
        self._in_memory = {
            name: (f"/proc/{os.getpid()}/fd/{fd}", extent)
            for fd, share in shares
            for name, extent in share.files.items()
        }
        sources = {name: read for fd, share in shares for name, read in sources_in(fd, share.files).items()}
        upload, over = checkpoint.Upload(self._store, order.folder, sources), self._over
        in_background(lambda: self._upload(upload, order, over))

    def try_storage(self) -> None:
        def try_and_tell() -> None:
            probe(self._store)
            self._report(StorageWorks())

        in_background(try_and_tell)

    def cancel(self) -> None:
        self._over.set()

    def in_memory(self, ref: CheckpointRef | None) -> dict[str, tuple[str, Extent]]:
        return self._in_memory if ref and ref.folder == self._folder else {}

    def _upload(self, upload: checkpoint.Upload, order: Upload, over: threading.Event) -> None:
        def on_failure(error: StorageError) -> None:
            self._report(UploadFailed(order.folder, str(error), error.refused))
            if over.is_set() or (error.refused and order.gives_up_if_refused):
                raise error

        try:
            self._report(Stored(order.folder, retry(upload.attempt, on_failure)))
        finally:
            over.set()
