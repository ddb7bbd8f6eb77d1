"""One term as coordinator: hears the nodes, moves the job along, and at last ends it or hands it over."""

import collections
import socket
from collections.abc import Callable
from concurrent.futures import Future

from msgspec.structs import replace

from ...ops import system
from ...ops.errors import ExitCode, OutlastError
from ...ops.schema.events import Event
from ...storage.backends.store import StorageError
from ...storage.run.eventlog import EventLog
from ...storage.run.journal import Deposed
from ...storage.run.run import Run
from ..control.committer import Committer
from ..control.maintenance import RunMaintenance
from ..control.run_state import RunState
from ..health.reporter import Reporter
from ..net import protocol as p
from ..net.message_socket import MessageSocket
from ..settings import Settings
from .event_recorder import EventRecorder
from .fault_handler import FaultHandler
from .generations import Generations
from .job_monitor import JobMonitor
from .members import Member, NodeState
from .membership import Gone, Membership
from .node_lifecycle import NodeLifecycle
from .operator_commands import OperatorCommands
from .rounds import Rounds
from .step_down import StepDownPolicy
from .takeover import Takeover

# A snapshot that is on its way when the job fails is still worth this long a wait.
_LAST_UPLOAD_S = 10


class Coordinator:
    def __init__(
        self,
        settings: Settings,
        run: Run,
        own_connection: socket.socket,
        reporter: Reporter,
        wake: Callable[[], None],
        vacant_since: float | None,
    ) -> None:
        now, timeouts = system.now(), settings.timeouts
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
        self._recorder = EventRecorder(self._events, reporter, wake)
        # This node has heard from the last coordinator more often than storage has.
        heard = reporter.job_status.progress.tally
        if heard.total_s > run.earlier_progress.tally.total_s:
            run.earlier_progress = replace(run.earlier_progress, tally=heard)
        self._run_state = run_state = RunState(run, settings.rules, self._recorder.emit)
        self._committer = Committer(run_state, self._events)
        self._maintenance = RunMaintenance(
            run, self._committer, run.earlier_progress, timeouts.beat_s, timeouts.heartbeat_s
        )
        self._membership = membership = Membership(settings, run_state, own_connection)
        self._generations = generations = Generations(
            settings, membership, run_state, self._committer, wake, now
        )
        self._rounds = Rounds(settings.pool, membership, generations, run_state)
        self._fault_handler = FaultHandler(membership, generations, self._rounds, run_state)
        takeover = Takeover(run.earlier, self._me, timeouts.heartbeat_s, wake, now)
        self._lifecycle = NodeLifecycle(
            settings, run_state, membership, generations, self._rounds, self._fault_handler, takeover
        )
        self._monitor = JobMonitor(settings, run_state, membership, generations, self._rounds)
        self._commands = OperatorCommands(run_state, membership, generations, timeouts.shutdown_s)
        self._step_down = (
            StepDownPolicy(settings, run.store, membership, generations.snapshots, self._committer)
            if self._is_elected
            else None
        )
        self._resigning: Future[None] | None = None
        self._failure: tuple[OutlastError, float] | None = None
        # A node that waits for this job to end knocks again and again.
        self._refused: collections.deque[tuple[str, str]] = collections.deque(maxlen=1024)
        self._next_look = now
        self._advanced_at: float | None = None

        reporter.metrics.job = self._monitor.figures
        if run.earlier.nodes and run.earlier.coordinator:
            run_state.faulted_at = vacant_since
        while reporter.unstored:
            self.store(reporter.unstored.popleft())
        if self._me.port:
            self._recorder.emit("elected", generations.planner.step, node=self._me.name, term=self.term)

    @property
    def channels(self) -> list[MessageSocket]:
        return self._membership.channels

    def let_in(self, request: p.HandshakeRequest, entry: socket.socket | str) -> None:
        if not isinstance(entry, str):
            self._membership.add(entry)
        elif (request.name, entry) not in self._refused:
            self._refused.append((request.name, entry))
            message = entry.replace("\n", "; ")
            self._recorder.emit("node_refused", self._monitor.step, node=request.name, message=message)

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
        self._recorder.tell(self._membership)

    def may_close(self) -> bool:
        """Asked once this node's own ranks have left. From then on, plans are for the next coordinator."""
        own, generations = self._membership.own, self._generations
        if not (own and own.leaving) or generations.snapshots.uploading_step is not None:
            return False
        if not (self._is_elected and self._membership.usable):
            generations.loop.regroup_soon()
            return not generations.loop.ranks or generations.is_holding
        generations.is_handing_over = True
        generations.loop.regroup_soon()
        return not generations.loop.is_running or system.now() >= own.waits_until

    def close(self, end: p.End, timeout_s: float) -> None:
        """This node exits. The run ends with it, unless other nodes can go on."""
        deadline, others = system.now() + timeout_s, [m for m in self._membership.members if not m.is_own]
        if self._is_elected and not self.ending and any(not member.leaving for member in others):
            self._resign("its node is leaving")
        else:
            self._warn_of_unsaved_steps(end)
            has_run = self._rounds.has_started or bool(self._run_state.hello)
            self._run_state.close(end.exit_code, self._monitor.step, end.reason, has_run)
        self._maintenance.progress, self._reporter.metrics.job = self._monitor.progress, None
        # The others should find the journal written, but must hear from us before they give up on us.
        self._maintenance.close(min(timeout_s, self._settings.timeouts.heartbeat_s / 2))
        self._recorder.tell(self._membership)
        if self.ending:
            self._membership.tell(others, end)
        self._membership.close()
        self._maintenance.close(max(0, deadline - system.now()))

    def vacate(self) -> None:
        """This node stays in the job."""
        self._reporter.metrics.job = None
        self._maintenance.close(0)
        self._membership.close(0)

    def _advance(self, now: float) -> None:
        lifecycle, commands = self._lifecycle, self._commands
        for member, news in self._membership.news(now):
            self._receive(member, news, now)
        if not lifecycle.has_taken_over and self._membership.own:
            lifecycle.take_over(now)
        may_act = lifecycle.has_taken_over and not self._resigning
        may_plan = may_act and not commands.is_winding_down
        if may_plan:
            lifecycle.refuse_mismatches(now)
            self._fault_handler.advance(now)
        self._generations.advance(now, may_plan=may_plan)
        if may_act and not commands.is_stopping:
            self._rounds.advance(now)
        if now >= self._next_look:
            self._next_look = now + self._settings.monitor_interval_s
            self._look(now, may_act)
        if may_act and commands.is_stopping:
            self.ending = commands.advance_stop(now)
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
                self._lifecycle.join(member)
            case p.Leaving():
                self._lifecycle.leave(member, news, now)
            case Gone():
                self._lifecycle.gone(member, news.why, now)
            case p.NodeStatus():
                member.status = news
            case p.LogEvent():
                self.store(news.event)
            case p.Stored() | p.UploadFailed():
                self._generations.snapshots.hear(member, news, now)
            case p.StorageWorks() if self._step_down:
                self._step_down.storage_works_elsewhere(now)
            case p.Idle():
                member.state, member.store_port = NodeState.IDLE, news.store_port
            case _ if member.state is not NodeState.RUNNING:
                pass  # From ranks that have been halted since.
            case p.RankMessage() | p.Failed() | p.Done() if not 0 <= news.number < member.size:
                member.channel.is_open = False
            case p.RankMessage():
                self._generations.receive(member.ranks[news.number], news.message, now)
            case p.Failed() if self._commands.is_winding_down:
                member.ranks[news.number].has_failed = True
            case p.Failed():
                self._fault_handler.rank_failed(member.ranks[news.number], news.fault, now)
            case p.Done():
                member.ranks[news.number].is_done = True
                self._generations.loop.lose(member.ranks[news.number], left_at=news.step)
            case p.End():
                self._lifecycle.hear_fatal(member, news, now)

    def _look(self, now: float, may_act: bool) -> None:
        self._maintenance.check()
        self._maintenance.progress = self._monitor.progress
        self._monitor.tell(now)
        self._reporter.metrics.job = self._monitor.figures
        if self._resigning:
            self.is_over = self._resigning.done()
        if not may_act:
            return
        self._lifecycle.release_leaving(now)
        self._lifecycle.deactivate_unreachable(now)
        self._commands.hear(self._maintenance.requests(), self._monitor.step, self._monitor.why_not_save)
        if not self._commands.is_stopping:
            self._rounds.consider_growing(now)
        self._monitor.look(now, needs_nodes=not self._commands.is_stopping)
        if self._step_down:
            self._review(self._step_down, now)

    def _review(self, step_down: StepDownPolicy, now: float) -> None:
        # If this loop gets stuck, its heartbeat must not keep the others from electing another.
        self._maintenance.beats_until = now + self._settings.timeouts.heartbeat_s
        failing = step_down.without_storage(now)
        if any(member.is_own for member in failing):
            self._reporter.warn("this node cannot write to storage while the others can, so it sits out")
            self.is_over = self.cannot_write = True
        elif failing:
            self._lifecycle.send_aside(failing[0], now)
        elif better := step_down.better_coordinator(self._monitor.is_short_of_nodes, now):
            self._resign(f"too few nodes can reach it, and enough can reach {better.name}", better.id)
            self._run_state.set_nodes(())  # Its successor should not wait for the nodes on this side.
            self._resigning = self._committer.journal()

    def _resign(self, why: str, successor: str = "") -> None:
        self._recorder.emit("resigned", self._monitor.step, node=self._me.name, reason=why)
        self._run_state.resign(
            successor, keeps_ranks=self._rounds.is_under_way and not self._rounds.is_broken
        )

    def _await_last_upload(self, error: OutlastError, deadline: float, now: float) -> None:
        snapshots = self._generations.snapshots
        if snapshots.uploading_step is None or now >= deadline or isinstance(error, StorageError):
            self.ending = p.End.of(error)
            return
        for member, news in self._membership.news(now):
            if isinstance(news, p.Stored | p.LogEvent):
                self._receive(member, news, now)
        snapshots.just_ended(now)
        self._monitor.tell(now)

    def _warn_of_unsaved_steps(self, end: p.End) -> None:
        saved, step = self._run.confirmed.checkpoints, self._monitor.step
        if saved and step > saved[-1].step and not end.as_error():
            self._recorder.emit(
                "warning", step, message=f"steps {saved[-1].step + 1} to {step} could not be saved"
            )
