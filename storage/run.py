"""A run that is open for writing, by the one process that holds the current term."""

import contextlib
import threading
import uuid

from ..ops.errors import UsageError
from .heartbeat import Progress, is_alive, read_heartbeat
from .journal import Deposed, Journal
from .probe import probe
from .record import SNAPSHOT_FOLDER, RunRecord, reopened
from .store import Store


class Run:
    """Decide by assigning to `record`; the decision holds once `flush` has returned.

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
        # As the last term left them.
        self.earlier, self.earlier_progress = earlier, earlier_progress
        self.record = record
        self.has_committed = False
        self._journal = journal
        self._confirmed = record
        self._retired: set[str] = set()
        self._swept = False
        self._flushing = threading.Lock()
        self._pruning = threading.Lock()

    @classmethod
    def open(cls, store: Store, script: str, accept_changes: bool = False) -> "Run":
        """Starts a new term, which fences off whoever held the last. Refuses while they are alive."""
        journal = Journal(store)
        probe(store)
        while True:
            record = journal.read() or RunRecord(run_id=uuid.uuid4().hex[:12], script=script)
            if record.checkpoints and record.script != script and not accept_changes:
                raise changed_run_error(store, [f"script: was {record.script}, now {script}"])
            last = read_heartbeat(store, record.term)
            if last and record.status == "running" and is_alive(store, record.term, last):
                raise UsageError(
                    f"the run at {store.url} is going on, in process {last.pid} on {last.host}.\n"
                    "Stop that first, or use another --run-url for a new run."
                )
            with contextlib.suppress(Deposed):
                journal.append(current := reopened(record))
                return cls(store, journal, current, record, last.progress if last else Progress())

    @property
    def confirmed(self) -> RunRecord:
        return self._confirmed

    def new_folder(self, step: int, incident: bool) -> str:
        parent = "incidents" if incident else "checkpoints"
        return f"{parent}/{step:010}-{self.record.term}t{uuid.uuid4().hex[:8]}"

    def flush(self) -> None:
        with self._flushing:
            record = self.record
            if record != self._confirmed:
                self._journal.append(record)
                self._retired |= self._confirmed.folders() - record.folders()
                self.has_committed |= bool(record.folders() - self._confirmed.folders())
                self._confirmed = record

    def prune(self) -> None:
        """Deletes what our own entries retired, and what earlier terms uploaded but never committed."""
        with self._pruning:
            if not self._swept:
                keys = [*self.store.keys("checkpoints"), *self.store.keys("incidents")]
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


def changed_run_error(store: Store, differences: list[str]) -> UsageError:
    shown = differences[:20] + ([f"and {len(differences) - 20} more"] if len(differences) > 20 else [])
    lines = "".join(f"  {line}\n" for line in shown)
    return UsageError(
        f"the run at {store.url} was started with other settings:\n{lines}"
        "Use another --run-url for a new run, or pass --accept-changes to go on with this one."
    )
