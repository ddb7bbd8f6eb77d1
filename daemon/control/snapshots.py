"""Handles one snapshot at a time: compares the shares' checksums, has them uploaded, and commits."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Generic

from msgspec.structs import replace

from ...ops.ipc.messages import Fault, Share
from ...storage.backends.store import StorageError
from ...storage.checkpoint.layout import merge
from ...storage.checkpoint.manifest import FileEntry
from ...storage.run.run import Run
from .effects import Commit, Effect, Node, RankId, Remove, Upload
from .storage_health import StorageHealth
from .uploader import CancelUpload, StartUpload, Stored, UploadFailed, UploadReport


@dataclass
class _PendingCheckpoint(Generic[Node]):
    folder: str
    share: Share
    started: float
    progressed_at: float
    # The nodes that are still uploading, each with its number of failures since `proven_at`.
    uploading: dict[Node, int]
    files: dict[str, FileEntry] = field(default_factory=dict)
    # When the first node finished uploading files, which proves that storage works.
    proven_at: float | None = None


class Snapshots(Generic[Node]):
    def __init__(
        self, run: Run, storage: StorageHealth, perform: Callable[[Effect[Node]], None], now: float
    ) -> None:
        self.last_step = -1
        self.last_time = now
        self._run, self._storage, self._perform = run, storage, perform
        self._shares: dict[RankId[Node], Share] = {}
        self._pending: _PendingCheckpoint[Node] | None = None

    @property
    def uploading_step(self) -> int | None:
        return self._pending.share.position.step if self._pending else None

    @property
    def progressed_at(self) -> float | None:
        """When the upload under way began, or last got a file in."""
        return self._pending.progressed_at if self._pending else None

    def add(
        self, rank: RankId[Node], share: Share, ranks: Collection[RankId[Node]], now: float
    ) -> Fault | None:
        """Starts the upload once all `ranks` have a share. Returns a fault instead if the shares differ."""
        self._shares[rank] = share
        if len(self._shares) < len(ranks):
            return None
        shares = [self._shares.pop(each) for each in ranks]
        if diverged := _diverged(shares):
            return diverged
        whole = replace(shares[0], contents=merge([each.contents for each in shares]))
        folder = self._run.new_folder(share.position.step, share.incident)
        self._pending = _PendingCheckpoint(folder, whole, now, now, {each.node: 0 for each in ranks})
        for node in list(self._pending.uploading):
            numbers = tuple(each.number for each in ranks if each.node is node)
            self._perform(Upload(node, StartUpload(folder, numbers, self._storage.gives_up_if_refused)))
        return None

    def receive(self, node: Node, report: UploadReport, now: float) -> None:
        pending = self._pending
        if not pending or pending.folder != report.folder or node not in pending.uploading:
            return
        if isinstance(report, UploadFailed):
            pending.uploading[node] += pending.proven_at is not None
            try:
                return self._storage.attempt_failed(
                    "upload", StorageError(report.message, refused=report.refused)
                )
            except StorageError:
                self._perform(Remove(pending.folder))
                raise
        pending.progressed_at = now
        if not isinstance(report, Stored):
            return
        del pending.uploading[node]
        pending.files |= report.files
        if report.files and pending.proven_at is None:
            pending.proven_at = now
        if not pending.uploading:
            self._storage.succeeded("upload")
            self._perform(Commit(pending.folder, pending.share, pending.files, pending.started))

    def end_commit(self, succeeded: bool) -> None:
        pending, self._pending = self._pending, None
        if pending and succeeded and not pending.share.incident:
            self.last_step, self.last_time = pending.share.position.step, pending.started

    def lose(self, node: Node) -> bool:
        """Drops a lost node's shares. True if that cancels the upload, so a new snapshot is needed."""
        if any(rank.node is node for rank in self._shares):
            self._shares.clear()
        pending = self._pending
        if not pending or node not in pending.uploading:
            return False
        for other in pending.uploading:
            self._perform(Upload(other, CancelUpload()))
        self._run.discard(pending.folder)
        self._pending = None
        return True

    def cannot_write(self, timeout_s: float, now: float) -> list[Node]:
        """The nodes whose uploads keep failing long after another node's has succeeded."""
        pending = self._pending
        if not pending or pending.proven_at is None or now - pending.proven_at < timeout_s:
            return []
        # One failure is not enough: its request may date from an outage that affected all nodes.
        return [node for node, failures in pending.uploading.items() if failures > 1]

    def start_generation(self, step: int) -> None:
        """Discards an incomplete set of shares. The new plan has the ranks take the snapshot again."""
        self._shares.clear()
        self.last_step = min(self.last_step, step)


def _diverged(shares: list[Share]) -> Fault | None:
    first = shares[0].checksums
    # By shard, the first rank that has it.
    holders: dict[str, int] = {}
    for rank, share in enumerate(shares):
        odd = [(0, name) for name in first | share.checksums if first.get(name) != share.checksums.get(name)]
        odd += [
            (holders[name], name)
            for name, value in share.shard_checksums.items()
            if shares[holders.setdefault(name, rank)].shard_checksums[name] != value
        ]
        if names := [name for other, name in odd if other == odd[0][0]]:
            message = (
                f"ranks {odd[0][0]} and {rank} differ in {', '.join(names[:3])}, so this state is not saved. "
                "Is it changed in a way that depends on the rank, or in the body of a Trainer's loop? "
                "Under a Guard, are all gradients averaged over the ranks?"
            )
            return Fault(kind="diverged", step=share.position.step, rank=rank, message=message)
    return None
