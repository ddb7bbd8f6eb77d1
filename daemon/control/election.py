"""Finds a run's coordinator, or becomes it. Whoever writes the journal's next entry has won."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Generic, TypeVar

from msgspec.structs import replace

from ...storage.backends.store import StorageError, Store
from ...storage.run.heartbeat import HeartbeatMonitor
from ...storage.run.journal import Deposed, Journal
from ...storage.run.record import Peer, RunRecord
from ...storage.run.run import Run, check_script, new_record, run_in_use_error
from .run_state import Rules

Connection = TypeVar("Connection")


class HandshakeFailure(Enum):
    """Why a handshake with the coordinator failed."""

    # The node replied that it is not the coordinator.
    NOT_COORDINATOR = auto()
    # The connection was refused: nothing listens there, or a firewall rejects it.
    REFUSED = auto()
    # The node closed the connection with no reply: it is still in an election, or it has just exited.
    UNDECIDED = auto()
    SILENT = auto()
    # Whoever answers has not proved to be one of the run's agents, so the coordinator may be alive.
    UNTRUSTED = auto()


class RunEnded(Exception):
    """The run ended while this node was searching for its coordinator."""

    def __init__(self, record: RunRecord) -> None:
        self.record = record


class Election(Generic[Connection]):
    """One node's side of all its elections. `job` is a digest of the traits that all nodes must share."""

    def __init__(
        self,
        store: Store,
        me: Peer,
        rules: Rules,
        job: str,
        expiry_s: float,
        handshake: Callable[[RunRecord], Connection | HandshakeFailure],
        clock: Callable[[], float] | None = None,
    ) -> None:
        self._store, self._me, self._rules, self._job = store, me, rules, job
        self._expiry_s, self._handshake = expiry_s, handshake
        self._monitor = HeartbeatMonitor(store, expiry_s / 2, clock)
        # The coordinator, if its heartbeat is alive but this node cannot reach it.
        self.unreachable_coordinator: Peer | None = None
        # False while storage fails, or another coordinator is known to be alive.
        self.may_win = True
        self._has_seen_it_running = False
        self._reached: RunRecord | None = None

    def precheck(self) -> None:
        """Raises early if this node could never join the run, and notes whether its job is running."""
        if record := Journal(self._store).read():
            check_script(self._store, record, self._rules.script, self._rules.accept_changes)
            self._has_seen_it_running = record.status == "running" and record.job == self._job

    def note_reached(self, coordinator: Peer, term: int) -> None:
        """Call it after connecting to a coordinator without `poll`."""
        self._reached = self._reached and replace(self._reached, coordinator=coordinator, term=term)

    def poll(self) -> Run | Connection | None:
        """Returns the run if this node has won, a connection to the coordinator, or None to try again."""
        try:
            return self._poll()
        except StorageError:
            self._monitor.skip_gap()
            self.may_win = False
            # A node that has only lost its connection can reconnect without storage.
            if self._reached and not isinstance(result := self._connect(self._reached), HandshakeFailure):
                self.may_win = True
                return result
            raise

    def _poll(self) -> Run | Connection | None:
        journal = Journal(self._store)
        stored = journal.read()
        record = stored or new_record(self._rules.script)
        if stored and record.status == "running":
            self._has_seen_it_running = record.job == self._job
            result = self._connect(record)
            if not isinstance(result, HandshakeFailure):
                self._reached, self.unreachable_coordinator, self.may_win = record, None, True
                self._monitor.reset()
                return result
            if not self._may_take_over(record, result):
                self.may_win = not self.unreachable_coordinator
                return None
        elif self._has_seen_it_running and record.status in ("finished", "stopped", "failed"):
            raise RunEnded(record)
        check_script(self._store, record, self._rules.script, self._rules.accept_changes)
        self.may_win = True
        try:
            run = Run.succeed(self._store, journal, record, self._me, self._job)
        except Deposed:
            return None
        self._has_seen_it_running, self.unreachable_coordinator = True, None
        return run

    def _connect(self, record: RunRecord) -> Connection | HandshakeFailure:
        if record.coordinator is None or record.coordinator.id == self._me.id:
            return HandshakeFailure.NOT_COORDINATOR
        return self._handshake(record) if record.coordinator.port else HandshakeFailure.REFUSED

    def _may_take_over(self, record: RunRecord, result: HandshakeFailure) -> bool:
        # A node of another job, or one that is not the named successor, lets the others go first.
        defers = record.job not in ("", self._job) or record.successor not in ("", self._me.id)
        # A refusal proves nothing unless this node has connected before: it may come from a firewall.
        was_reached = self._reached is not None and self._reached.term == record.term
        is_gone = result is HandshakeFailure.NOT_COORDINATOR or (
            result is HandshakeFailure.REFUSED and was_reached
        )
        if is_gone and not defers:
            return True
        self._read_heartbeat(record)
        if result is HandshakeFailure.REFUSED and self._monitor.has_exited and not defers:
            return True
        return self._monitor.silent_s >= self._expiry_s * (1 + 2 * defers)

    def _read_heartbeat(self, record: RunRecord) -> None:
        monitor = self._monitor
        if monitor.read(record.term):
            # A single beat may come from a node that has only just resumed, so wait for a second.
            self.unreachable_coordinator = record.coordinator if monitor.beats > 1 else None
            if monitor.heartbeat and self.unreachable_coordinator and not self.unreachable_coordinator.port:
                raise run_in_use_error(self._store, monitor.heartbeat)
