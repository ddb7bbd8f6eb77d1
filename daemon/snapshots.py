"""Admits one snapshot at a time: gathers the ranks' shares, checks that they agree, and has them uploaded."""

import os
from collections.abc import Callable
from concurrent.futures import Future

from ..ops.messages import CheckpointRef, Extent, Share, Trouble
from ..storage.scribe import Scribe
from .rank import Rank


class Snapshots:
    def __init__(self, scribe: Scribe, wake: Callable[[], None], now: float) -> None:
        self.upload: Future[str] | None = None
        self.uploading_step: int | None = None
        self.last_step = -1
        self.last_time = now
        self._scribe, self._wake = scribe, wake
        self._shares: dict[Rank, Share] = {}
        self._in_memory: dict[str, tuple[str, Extent]] = {}
        self._in_memory_folder: str | None = None

    def add(self, rank: Rank, share: Share, members: list[Rank], now: float) -> Trouble | None:
        self._shares[rank] = share
        self._in_memory_folder = None
        if len(self._shares) < len(members):
            return None
        shares = [(self._shares.pop(member), member.slot_fd) for member in members]
        if diverged := _diverged([share for share, _ in shares]):
            return diverged
        self._in_memory = {
            name: (f"/proc/{os.getpid()}/fd/{fd}", extent)
            for share, fd in shares
            for name, extent in share.files.items()
        }
        self.uploading_step = share.position.step
        if not share.incident:
            self.last_step, self.last_time = share.position.step, now
        self.upload = self._scribe.save(shares)
        self.upload.add_done_callback(lambda _: self._wake())
        return None

    def just_finished(self) -> bool:
        """Raises what the upload raised."""
        if not (self.upload and self.upload.done()):
            return False
        upload, self.upload, self.uploading_step = self.upload, None, None
        self._in_memory_folder = upload.result()
        return True

    def start_generation(self, step: int) -> None:
        """A share that is still missing is lost. The plan has the ranks take the snapshot again."""
        self._shares.clear()
        self.last_step = min(self.last_step, step)

    def in_memory(self, ref: CheckpointRef | None) -> dict[str, tuple[str, Extent]]:
        return self._in_memory if ref and ref.folder == self._in_memory_folder else {}


def _diverged(shares: list[Share]) -> Trouble | None:
    first = shares[0].checksums
    for rank, share in enumerate(shares):
        if names := [
            name for name in first | share.checksums if first.get(name) != share.checksums.get(name)
        ]:
            message = (
                f"ranks 0 and {rank} differ in {', '.join(names[:3])}, so this state is not saved. "
                "Is it changed in the loop's body, or in a way that depends on the rank?"
            )
            return Trouble(kind="diverged", step=share.position.step, rank=rank, message=message)
    return None
