"""One term as coordinator: hears the nodes, moves the job along, and at last ends it or hands it over."""

import collections
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future

from msgspec.structs import replace

from ...ops.errors import ExitCode, OutlastError
from ...ops.schema.events import Event
from ...storage.backends.store import StorageError
from ...storage.run.eventlog import EventLog
from ...storage.run.journal import Deposed
from ...storage.run.run import Run
from ..control.committer import Scribe
from ..control.maintenance import Upkeep
from ..control.run_state import Ledger
from ..health.reporter import Reporter
from ..net import protocol as p
from ..net.message_socket import Line
from ..settings import Settings
from .event_recorder import Herald
from .fault_handler import Recovery
from .generations import Generations
from .job_monitor import Overview
from .members import Member, Stage
from .membership import Gone, Roster
from .node_lifecycle import Comings
from .operator_commands import Steering
from .rounds import Rounds
from .step_down import Tenure
from .takeover import Succession

# A snapshot that is on its way when the job fails is still worth this long a wait.
_LAST_UPLOAD_S = 10


class Office:
    def __init__(
        self,
        settings: Settings,
        run: Run,
        own_connection: socket.socket,
        reporter: Reporter,
        wake: Callable[[], None],
        vacant_since: float | None,
    ) -> None:
        now, timeouts = time.monotonic(), settings.timeouts
        assert run.record.coordinator
        self.term = run.record.term
        # Set when the job is over for all nodes.
        self.ending: p.End | None = None
        # Set when the job goes on, but under another coordinator.
        self.is_over = self.cannot_write = False
        self._settings, self._run, self._me = settings, run, run.record.coordinator
        self._reporter, self._wake = reporter, wake
        self._is_elected = settings.pool.max_nodes > 1 and not settings.pool.endpoint
        self._events = EventLog(run.store, self.term)
        self._herald = Herald(self._events, reporter, wake)
        # This node has heard from the last coordinator more often than storage has.
        heard = reporter.outlook.progress.tally
        if heard.total_s > run.earlier_progress.tally.total_s:
            run.earlier_progress = replace(run.earlier_progress, tally=heard)
        self._ledger = ledger = Ledger(run, settings.rules, self._herald.emit)
        self._scribe = Scribe(ledger, self._events)
        self._upkeep = Upkeep(run, self._scribe, run.earlier_progress, timeouts.beat_s, timeouts.heartbeat_s)
        self._roster = roster = Roster(settings, ledger, own_connection)
        self._generations = generations = Generations(settings, roster, ledger, self._scribe, wake, now)
        self._rounds = Rounds(settings.pool, roster, generations, ledger)
        self._recovery = Recovery(roster, generations, self._rounds, ledger)
        succession = Succession(run.earlier, self._me, timeouts.heartbeat_s, wake, now)
        self._comings = Comings(
            settings, ledger, roster, generations, self._rounds, self._recovery, succession
        )
        self._overview = Overview(settings, ledger, roster, generations, self._rounds)
        self._steering = Steering(ledger, roster, generations, timeouts.shutdown_s)
        self._tenure = (
            Tenure(settings, run.store, roster, generations.snapshots, self._scribe)
            if self._is_elected
            else None
        )
        self._resigning: Future[None] | None = None
        self._failure: tuple[OutlastError, float] | None = None
        # A node that waits for this job to end knocks again and again.
        self._refused: collections.deque[tuple[str, str]] = collections.deque(maxlen=1024)
        self._next_look = now
        self._advanced_at: float | None = None

        reporter.metrics.job = self._overview.figures
        if run.earlier.nodes and run.earlier.coordinator:
            ledger.faulted_at = vacant_since
        while reporter.unstored:
            self.store(reporter.unstored.popleft())
        if self._me.port:
            self._herald.emit("elected", generations.planner.step, node=self._me.name, term=self.term)

    @property
    def lines(self) -> list[Line]:
        return self._roster.lines

    def let_in(self, knock: p.Knock, entry: socket.socket | str) -> None:
        if not isinstance(entry, str):
            self._roster.add(entry)
        elif (knock.name, entry) not in self._refused:
            self._refused.append((knock.name, entry))
            message = entry.replace("\n", "; ")
            self._herald.emit("node_refused", self._overview.step, node=knock.name, message=message)

    def store(self, event: Event) -> None:
        self._events.add(event)

    def advance(self, now: float) -> None:
        paused_s, self._advanced_at = now - (self._advanced_at or now), now
        try:
            if self._is_elected and paused_s > self._settings.timeouts.heartbeat_s:
                self.is_over = True  # The others have given up on this node, so what it sees is out of date.
            elif self._failure:
                self._await_last_upload(*self._failure, now)
            else:
                self._advance(now)
        except Deposed as error:
            self.is_over, self.ending = self._is_elected, None if self._is_elected else p.End.of(error)
        except OutlastError as error:
            self._failure = self._failure or (error, now + _LAST_UPLOAD_S)
            self._wake()
        self._herald.tell(self._roster)

    def may_close(self) -> bool:
        """Asked once this node's own ranks have left. From then on, plans are for the next coordinator."""
        own, generations = self._roster.own, self._generations
        if not (own and own.leaving) or generations.snapshots.uploading_step is not None:
            return False
        if not (self._is_elected and self._roster.usable):
            generations.loop.regroup_soon()
            return not generations.loop.ranks or generations.is_holding
        generations.is_handing_over = True
        generations.loop.regroup_soon()
        return not generations.loop.is_running or time.monotonic() >= own.patient_until

    def close(self, end: p.End, timeout_s: float) -> None:
        """This node exits. The run ends with it, unless other nodes can go on."""
        deadline, others = time.monotonic() + timeout_s, [m for m in self._roster.members if not m.is_own]
        if self._is_elected and not self.ending and any(not member.leaving for member in others):
            self._resign("its node is leaving")
        else:
            self._warn_of_unsaved_steps(end)
            has_run = self._rounds.has_started or bool(self._ledger.hello)
            self._ledger.close(end.exit_code, self._overview.step, end.reason, has_run)
        self._upkeep.progress, self._reporter.metrics.job = self._overview.progress, None
        # The others should find the journal written, but must hear from us before they give up on us.
        self._upkeep.close(min(timeout_s, self._settings.timeouts.heartbeat_s / 2))
        self._herald.tell(self._roster)
        if self.ending:
            self._roster.tell(others, end)
        self._roster.close()
        self._upkeep.close(max(0, deadline - time.monotonic()))

    def vacate(self) -> None:
        """This node stays in the job."""
        self._reporter.metrics.job = None
        self._upkeep.close(0)
        self._roster.close(0)

    def _advance(self, now: float) -> None:
        comings, steering = self._comings, self._steering
        for member, news in self._roster.news(now):
            self._receive(member, news, now)
        if not comings.has_taken_over and self._roster.own:
            comings.take_over(now)
        may_act = comings.has_taken_over and not self._resigning
        may_steer = may_act and not steering.is_winding_down
        if may_steer:
            comings.refuse_misfits(now)
            self._recovery.advance(now)
        self._generations.advance(now, may_plan=may_steer)
        if may_act and not steering.is_stopping:
            self._rounds.advance(now)
        if now >= self._next_look:
            self._next_look = now + self._settings.monitor_interval_s
            self._look(now, may_act)
        if may_act and steering.is_stopping:
            self.ending = steering.advance_stop(now)
        elif may_act and self._rounds.is_complete and not self._is_uploading_last(now):
            is_early = self._rounds.uses_trainer and not self._generations.has_finished
            self.ending = p.End(
                ExitCode.OK, "the script exited before its loop had ended" if is_early else ""
            )

    def _is_uploading_last(self, now: float) -> bool:
        """A script that exits in the middle of its loop may leave a snapshot on its way."""
        since = self._generations.snapshots.uploading_since
        return since is not None and now - since < self._settings.timeouts.save_s

    def _receive(self, member: Member, news: p.FromNode | Gone, now: float) -> None:
        match news:
            case p.Join():
                self._comings.join(member)
            case p.Leaving():
                self._comings.leave(member, news, now)
            case Gone():
                self._comings.gone(member, news.why, now)
            case p.Pulse():
                member.pulse = news
            case p.Note():
                self.store(news.event)
            case p.Stored() | p.UploadFailed():
                self._generations.snapshots.hear(member, news, now)
            case p.StorageWorks() if self._tenure:
                self._tenure.storage_works_elsewhere(now)
            case p.Idle():
                member.stage, member.store_port = Stage.IDLE, news.store_port
            case _ if member.stage is not Stage.RUNNING:
                pass  # From ranks that have been halted since.
            case p.Said() | p.Failed() | p.Done() if not 0 <= news.number < member.size:
                member.line.is_open = False
            case p.Said():
                self._generations.receive(member.ranks[news.number], news.message, now)
            case p.Failed() if self._steering.is_winding_down:
                member.ranks[news.number].has_failed = True
            case p.Failed():
                self._recovery.rank_failed(member.ranks[news.number], news.trouble, now)
            case p.Done():
                member.ranks[news.number].is_done = True
                self._generations.loop.lose(member.ranks[news.number], left_at=news.step)
            case p.End():
                self._comings.hear_fatal(member, news, now)

    def _look(self, now: float, may_act: bool) -> None:
        self._upkeep.check()
        self._upkeep.progress = self._overview.progress
        self._overview.tell(now)
        self._reporter.metrics.job = self._overview.figures
        if self._resigning:
            self.is_over = self._resigning.done()
        if not may_act:
            return
        self._comings.hurry_the_leaving(now)
        self._comings.bench_the_cut_off(now)
        self._steering.hear(self._upkeep.requests(), self._overview.step, self._overview.why_not_save)
        if not self._steering.is_stopping:
            self._rounds.consider_growing(now)
        self._overview.look(now, needs_nodes=not self._steering.is_stopping)
        if self._tenure:
            self._review(self._tenure, now)

    def _review(self, tenure: Tenure, now: float) -> None:
        # If this loop gets stuck, its heartbeat must not keep the others from electing another.
        self._upkeep.beats_until = now + self._settings.timeouts.heartbeat_s
        failing = tenure.without_storage(now)
        if any(member.is_own for member in failing):
            self._reporter.warn("this node cannot write to storage while the others can, so it sits out")
            self.is_over = self.cannot_write = True
        elif failing:
            self._comings.send_aside(failing[0], now)
        elif better := tenure.better_coordinator(self._overview.is_short_of_nodes, now):
            self._resign(f"too few nodes can reach it, and enough can reach {better.name}", better.id)
            self._ledger.seat(())  # Its successor should not wait for the nodes on this side.
            self._resigning = self._scribe.journal()

    def _resign(self, why: str, successor: str = "") -> None:
        self._herald.emit("resigned", self._overview.step, node=self._me.name, reason=why)
        self._ledger.resign(successor, keeps_ranks=self._rounds.is_under_way and not self._rounds.is_broken)

    def _await_last_upload(self, error: OutlastError, deadline: float, now: float) -> None:
        snapshots = self._generations.snapshots
        if snapshots.uploading_step is None or now >= deadline or isinstance(error, StorageError):
            self.ending = p.End.of(error)
            return
        for member, news in self._roster.news(now):
            if isinstance(news, p.Stored | p.Note):
                self._receive(member, news, now)
        snapshots.just_ended(now)
        self._overview.tell(now)

    def _warn_of_unsaved_steps(self, end: p.End) -> None:
        saved, step = self._run.confirmed.checkpoints, self._overview.step
        if saved and step > saved[-1].step and not end.as_error():
            self._herald.emit(
                "warning", step, message=f"steps {saved[-1].step + 1} to {step} could not be saved"
            )
