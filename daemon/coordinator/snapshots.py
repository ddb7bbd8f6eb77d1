"""Admits one snapshot at a time: checks that the shares agree, has them uploaded, and commits."""

from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, field

from msgspec.structs import replace

from ...ops.background import in_background
from ...ops.ipc.messages import Fault, Share
from ...storage.backends.store import StorageError
from ...storage.checkpoint.layout import merge
from ...storage.checkpoint.manifest import FileEntry
from ...storage.run.run import Run
from ..control.committer import Committer
from ..net.protocol import CancelUpload, Stored, Upload, UploadFailed
from .members import Member, RemoteRank


@dataclass
class _PendingCheckpoint:
    folder: str
    first: Share
    started: float
    owed_by: set[Member]
    files: dict[str, FileEntry] = field(default_factory=dict)
    commit: Future[None] | None = None
    # When a node first got its files in, and how often each of the others has failed since.
    proven_at: float | None = None
    failures: dict[Member, int] = field(default_factory=dict)


class Snapshots:
    def __init__(self, run: Run, committer: Committer, wake: Callable[[], None], now: float) -> None:
        self.last_step = -1
        self.last_time = now
        self._run, self._committer, self._wake = run, committer, wake
        self._shares: dict[RemoteRank, Share] = {}
        self._pending: _PendingCheckpoint | None = None
        self._has_ended = False

    @property
    def uploading_step(self) -> int | None:
        return self._pending.first.position.step if self._pending else None

    @property
    def uploading_since(self) -> float | None:
        return self._pending.started if self._pending else None

    def add(self, rank: RemoteRank, share: Share, ranks: Collection[RemoteRank], now: float) -> Fault | None:
        self._shares[rank] = share
        if len(self._shares) < len(ranks):
            return None
        shares = [self._shares.pop(each) for each in ranks]
        if diverged := _diverged(shares):
            return diverged
        whole = replace(shares[0], contents=merge([each.contents for each in shares]))
        folder = self._run.new_folder(share.position.step, share.incident)
        self._pending = _PendingCheckpoint(folder, whole, now, {each.member for each in ranks})
        for member in self._pending.owed_by:
            numbers = tuple(each.number for each in ranks if each.member is member)
            member.send(Upload(folder, numbers, self._committer.gives_up_if_refused))
        return None

    def hear(self, member: Member, news: Stored | UploadFailed, now: float) -> None:
        pending = self._pending
        if not pending or pending.folder != news.folder:
            return
        if isinstance(news, UploadFailed):
            pending.failures[member] = pending.failures.get(member, 0) + (pending.proven_at is not None)
            with self._committer.removing_on_refusal(pending.folder):
                self._committer.attempt_failed("upload", StorageError(news.message, refused=news.refused))
            return
        pending.owed_by.discard(member)
        pending.files |= news.files
        if news.files and pending.proven_at is None:
            pending.proven_at = now
        if not pending.owed_by:
            self._committer.succeeded("upload")
            commit = self._committer.commit
            pending.commit = in_background(
                lambda: commit(pending.folder, pending.first, pending.files, pending.started)
            )
            pending.commit.add_done_callback(lambda _: self._wake())

    def lose(self, member: Member) -> None:
        """Without its files, the snapshot is lost. The next plan has the ranks take another."""
        if any(rank.member is member for rank in self._shares):
            self._shares.clear()
        pending = self._pending
        if pending and member in pending.owed_by:
            for other in pending.owed_by:
                other.send(CancelUpload())
            self._run.discard(pending.folder)
            self._pending, self._has_ended = None, True

    def cannot_write(self, patience_s: float, now: float) -> list[Member]:
        """Nodes that have gone on failing for long after another has shown that storage works."""
        pending = self._pending
        if not pending or pending.proven_at is None or now - pending.proven_at < patience_s:
            return []
        # The first failure may be of a request that was made during an outage for all.
        return [member for member in pending.owed_by if pending.failures.get(member, 0) > 1]

    def just_ended(self, now: float) -> bool:
        """Raises what the commit raised."""
        pending = self._pending
        if pending and pending.commit and pending.commit.done():
            self._pending, self._has_ended = None, True
            pending.commit.result()
            if not pending.first.incident:
                self.last_step, self.last_time = pending.first.position.step, pending.started
        has_ended, self._has_ended = self._has_ended, False
        return has_ended

    def start_generation(self, step: int) -> None:
        """A share that is still missing is lost. The plan has the ranks take the snapshot again."""
        self._shares.clear()
        self.last_step = min(self.last_step, step)


def _diverged(shares: list[Share]) -> Fault | None:
    first = shares[0].checksums
    for rank, share in enumerate(shares):
        if names := [
            name for name in first | share.checksums if first.get(name) != share.checksums.get(name)
        ]:
            message = (
                f"ranks 0 and {rank} differ in {', '.join(names[:3])}, so this state is not saved. "
                "Is it changed in a way that depends on the rank, or in the body of a Trainer's loop? "
                "Under a Guard, are all gradients averaged over the ranks?"
            )
            return Fault(kind="diverged", step=share.position.step, rank=rank, message=message)
    return None
