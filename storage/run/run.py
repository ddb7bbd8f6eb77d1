"""A run that is open for writing, by the one process that holds the current term."""

import contextlib
import os
import socket

from msgspec.structs import replace

from ...ops import system
from ...ops.errors import RunInUse, UsageError
from ..backends.probe import probe
from ..backends.store import Store
from ..checkpoint.manifest import frozen_twin
from .heartbeat import EXPIRY_S, Heartbeat, HeartbeatMonitor, Progress, progress_of, read_heartbeat
from .journal import Deposed, Journal
from .record import SNAPSHOT_FOLDER, Peer, RunRecord, reopened

_READ_EVERY_S = 0.25


class Run:
    """To record a decision, assign to `record`. It is durable once `flush` has returned.

    The methods block, and any thread may call them.
    """

    def __init__(
        self,
        store: Store,
        journal: Journal,
        record: RunRecord,
        earlier: RunRecord,
        earlier_progress: Progress,
    ) -> None:
        self.store = store
        # The record and the progress at the end of the previous term.
        self.earlier, self.earlier_progress = earlier, earlier_progress
        self.record = record
        self.has_committed = False
        self._journal = journal
        self._confirmed = record
        self._retired: set[str] = set()
        self._swept = False
        self._flushing = system.new_lock()
        self._pruning = system.new_lock()

    @classmethod
    def open(cls, store: Store, script: str, accept_changes: bool = False, me: Peer | None = None) -> "Run":
        """Starts a new term without an election. Raises RunInUse if the last term's writer is alive."""
        probe(store)
        while True:
            journal = Journal(store)
            record = journal.read() or new_record(script)
            check_script(store, record, script, accept_changes)
            if record.status == "running" and (heartbeat := _live_heartbeat(store, record.term)):
                raise run_in_use_error(store, heartbeat)
            with contextlib.suppress(Deposed):
                return cls.succeed(store, journal, record, me or new_peer())

    @classmethod
    def succeed(cls, store: Store, journal: Journal, record: RunRecord, me: Peer, job: str = "") -> "Run":
        """Starts the term after `record`, just read from `journal`. This fences off the previous writer."""
        progress = progress_of(record, read_heartbeat(store, record.term))
        if not (record.term and record.status in ("running", "preempted")):
            # The run is new or had ended, so the time since then does not count as lost.
            progress = replace(
                progress,
                tally=replace(progress.tally, time=system.wall_time(), stepped_at=system.wall_time()),
            )
        journal.append(current := reopened(record, me, job, progress.tally))
        return cls(store, journal, current, record, progress)

    @property
    def confirmed(self) -> RunRecord:
        return self._confirmed

    def new_folder(self, step: int, incident: bool) -> str:
        parent = "incidents" if incident else "checkpoints"
        return f"{parent}/{step:010}-{self.record.term}t{system.unique_id()[:8]}"

    def flush(self) -> None:
        with self._flushing:
            record = self.record
            if record != self._confirmed:
                self._journal.append(record)
                self._retired |= self._confirmed.folders() - record.folders()
                self.has_committed |= bool(record.folders() - self._confirmed.folders())
                self._confirmed = record

    def check(self) -> None:
        """Raises Deposed if a later term has begun."""
        with self._flushing:
            self._journal.check()

    def discard(self, folder: str) -> None:
        """Marks an upload of this term that will never be committed, for the next `prune` to delete."""
        self._retired |= {folder, frozen_twin(folder)}

    def prune(self) -> None:
        """Deletes the folders that this term has retired, and the uncommitted uploads of earlier terms."""
        with self._pruning:
            if not self._swept:
                keys = [
                    *self.store.keys("checkpoints"),
                    *self.store.keys("incidents"),
                    *self.store.keys("frozen"),
                ]
                folders = {key.rpartition("/")[0] for key in keys}
                with self._flushing:
                    self._retired |= set(filter(self._is_from_earlier_term, folders))
                    self._retired -= self._confirmed.folders()
                self._swept = True
            for folder in sorted(self._retired):
                self.store.delete_folder(folder)
                self._retired.discard(folder)

    def _is_from_earlier_term(self, folder: str) -> bool:
        match = SNAPSHOT_FOLDER.fullmatch(folder)
        return bool(match and int(match["term"]) < self._confirmed.term)


def _live_heartbeat(store: Store, term: int) -> Heartbeat | None:
    """Blocks until the heartbeat changes. None if its writer is dead."""
    monitor = HeartbeatMonitor(store)
    monitor.read(term)
    if not monitor.heartbeat or monitor.has_exited:
        return None
    while not monitor.beats and monitor.silent_s < EXPIRY_S:
        system.sleep(_READ_EVERY_S)
        monitor.read(term)
    return monitor.heartbeat if monitor.beats else None


def new_record(script: str) -> RunRecord:
    return RunRecord(run_id=system.unique_id()[:12], script=script)


def new_peer(host: str = "", port: int = 0) -> Peer:
    return Peer(system.unique_id()[:12], f"{socket.gethostname()}-{os.getpid()}", host, port)


def check_script(store: Store, record: RunRecord, script: str, accept_changes: bool) -> None:
    if record.all_checkpoints() and record.script != script and not accept_changes:
        raise changed_run_error(store, [f"script: was {record.script}, now {script}"])


def run_in_use_error(store: Store, heartbeat: Heartbeat) -> RunInUse:
    return RunInUse(
        f"the run at {store.url} is going on, in process {heartbeat.pid} on {heartbeat.host}.\n"
        "Stop that first, or use another --run-url for a new run. To share one job, give every node "
        "the same --nnodes MIN:MAX."
    )


def changed_run_error(store: Store, differences: list[str]) -> UsageError:
    shown = differences[:20] + ([f"and {len(differences) - 20} more"] if len(differences) > 20 else [])
    lines = "".join(f"  {line}\n" for line in shown)
    return UsageError(
        f"the run at {store.url} was started with other settings:\n{lines}"
        "Use another --run-url for a new run, or pass --accept-changes to go on with this one."
    )
