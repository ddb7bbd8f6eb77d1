"""Admits one snapshot at a time: checks that the shares agree, has them uploaded, and commits."""

from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, field

from msgspec.structs import replace

from ...ops.background import in_background
from ...ops.ipc.messages import Share, Trouble
from ...storage.backends.store import StorageError
from ...storage.checkpoint.layout import merge
from ...storage.checkpoint.manifest import FileEntry
from ...storage.run.run import Run
from ..control.committer import Scribe
from ..net.protocol import CancelUpload, Stored, Upload, UploadFailed
from .members import Member, RemoteRank


@dataclass
class _Flight:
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
    def __init__(self, run: Run, scribe: Scribe, wake: Callable[[], None], now: float) -> None:
        self.last_step = -1
        self.last_time = now
        self._run, self._scribe, self._wake = run, scribe, wake
        self._shares: dict[RemoteRank, Share] = {}
        self._flight: _Flight | None = None
        self._has_ended = False

    @property
    def uploading_step(self) -> int | None:
        return self._flight.first.position.step if self._flight else None

    @property
    def uploading_since(self) -> float | None:
        return self._flight.started if self._flight else None

    def add(
        self, rank: RemoteRank, share: Share, ranks: Collection[RemoteRank], now: float
    ) -> Trouble | None:
        self._shares[rank] = share
        if len(self._shares) < len(ranks):
            return None
        shares = [self._shares.pop(each) for each in ranks]
        if diverged := _diverged(shares):
            return diverged
        whole = replace(shares[0], contents=merge([each.contents for each in shares]))
        folder = self._run.new_folder(share.position.step, share.incident)
        self._flight = _Flight(folder, whole, now, {each.member for each in ranks})
        for member in self._flight.owed_by:
            numbers = tuple(each.number for each in ranks if each.member is member)
            member.send(Upload(folder, numbers, self._scribe.gives_up_if_refused))
        return None

    def hear(self, member: Member, news: Stored | UploadFailed, now: float) -> None:
        flight = self._flight
        if not flight or flight.folder != news.folder:
            return
        if isinstance(news, UploadFailed):
            flight.failures[member] = flight.failures.get(member, 0) + (flight.proven_at is not None)
            with self._scribe.removing_on_refusal(flight.folder):
                self._scribe.attempt_failed("upload", StorageError(news.message, refused=news.refused))
            return
        flight.owed_by.discard(member)
        flight.files |= news.files
        if news.files and flight.proven_at is None:
            flight.proven_at = now
        if not flight.owed_by:
            self._scribe.succeeded("upload")
            commit = self._scribe.commit
            flight.commit = in_background(
                lambda: commit(flight.folder, flight.first, flight.files, flight.started)
            )
            flight.commit.add_done_callback(lambda _: self._wake())

    def lose(self, member: Member) -> None:
        """Without its files, the snapshot is lost. The next plan has the ranks take another."""
        if any(rank.member is member for rank in self._shares):
            self._shares.clear()
        flight = self._flight
        if flight and member in flight.owed_by:
            for other in flight.owed_by:
                other.send(CancelUpload())
            self._run.discard(flight.folder)
            self._flight, self._has_ended = None, True

    def cannot_write(self, patience_s: float, now: float) -> list[Member]:
        """Nodes that have gone on failing for long after another has shown that storage works."""
        flight = self._flight
        if not flight or flight.proven_at is None or now - flight.proven_at < patience_s:
            return []
        # The first failure may be of a request that was made during an outage for all.
        return [member for member in flight.owed_by if flight.failures.get(member, 0) > 1]

    def just_ended(self, now: float) -> bool:
        """Raises what the commit raised."""
        flight = self._flight
        if flight and flight.commit and flight.commit.done():
            self._flight, self._has_ended = None, True
            flight.commit.result()
            if not flight.first.incident:
                self.last_step, self.last_time = flight.first.position.step, flight.started
        has_ended, self._has_ended = self._has_ended, False
        return has_ended

    def start_generation(self, step: int) -> None:
        """A share that is still missing is lost. The plan has the ranks take the snapshot again."""
        self._shares.clear()
        self.last_step = min(self.last_step, step)


def _diverged(shares: list[Share]) -> Trouble | None:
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
            return Trouble(kind="diverged", step=share.position.step, rank=rank, message=message)
    return None
