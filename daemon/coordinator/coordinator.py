"""One term as coordinator: receives the nodes' messages, drives the job, and ends it or hands it over."""

import collections
import socket
from collections.abc import Callable
from concurrent.futures import Future

from msgspec.structs import replace

from ...ops import system
from ...ops.errors import ExitCode, OutlastError
from ...ops.ipc.messages import Hello, StepDone
from ...ops.schema.events import Event
from ...storage.backends.store import StorageError
from ...storage.run.eventlog import EventLog
from ...storage.run.journal import Deposed
from ...storage.run.run import Run
from ..control import inputs
from ..control.committer import Committer
from ..control.core import ControlCore, CoreSettings
from ..control.inputs import Goal, TermPhase
from ..control.maintenance import RunMaintenance
from ..control.run_state import RunState
from ..health.reporter import Reporter
from ..net import protocol as p
from ..net.message_socket import MessageSocket
from ..settings import Settings
from .effect_runner import EffectRunner
from .event_recorder import EventRecorder
from .fault_handler import FaultHandler
from .job_monitor import JobMonitor
from .members import Member, NodeState
from .membership import Gone, Membership
from .node_lifecycle import NodeLifecycle
from .node_placement import NodePlacement
from .operator_commands import OperatorCommands
from .rounds import Rounds
from .step_down import StepDownPolicy
from .takeover import Takeover

# How long a job that has failed waits for an upload that is under way.
_LAST_UPLOAD_S = 10


class Coordinator:
    def __init__(
        self,
        settings: Settings,
        run: Run,
        own_connection: socket.socket,
        reporter: Reporter,
        wake: Callable[[], None],
        coordinator_lost_at: float | None,
    ) -> None:
        now, timeouts, pool = system.now(), settings.timeouts, settings.pool
        assert run.record.coordinator
        self.term = run.record.term
        # Set when the job is over for all nodes.
        self.ending: p.End | None = None
        # The term is over because only this node cannot write to storage.
        self.cannot_write = False
        self._settings, self._run, self._me = settings, run, run.record.coordinator
        self._reporter, self._wake = reporter, wake
        self._is_elected = pool.max_nodes > 1 and not pool.endpoint
        self._events = EventLog(run.store, self.term)
        self._recorder = EventRecorder(self._events, reporter, wake)
        # The last coordinator sent this node its tally more often than it stored it, so use the newer one.
        reported = reporter.job_status.progress.tally
        if reported.total_s > run.earlier_progress.tally.total_s:
            run.earlier_progress = replace(run.earlier_progress, tally=reported)
        self._run_state = run_state = RunState(run, settings.rules, self._recorder.emit)
        self._committer = committer = Committer(run_state, self._events)
        self._maintenance = RunMaintenance(
            run, committer, run.earlier_progress, timeouts.beat_s, timeouts.response_s
        )
        self._membership = membership = Membership(settings, run_state, own_connection, wake)
        self._effects = EffectRunner(committer, wake)
        core_settings = CoreSettings(
            save_timeout_s=timeouts.save_s,
            save_interval_s=settings.save_interval_s,
            has_peers=pool.max_nodes > 1,
        )
        placement = NodePlacement(pool, membership)
        self._core = core = ControlCore(
            core_settings, run_state, committer.health, placement, self._effects.perform, now
        )
        self._rounds = Rounds(pool, membership, core, run_state)
        self._fault_handler = FaultHandler(membership, core, self._rounds, run_state)
        takeover = Takeover(run.earlier, self._me, timeouts.response_s, wake, now)
        self._lifecycle = NodeLifecycle(
            settings, run_state, membership, core, self._rounds, self._fault_handler, takeover
        )
        self._monitor = JobMonitor(settings, run_state, membership, core, self._rounds)
        self._commands = OperatorCommands(run_state, membership, core, timeouts.shutdown_s)
        self._step_down = (
            StepDownPolicy(settings, run.store, membership, core.snapshots, committer.health, reporter.warn)
            if self._is_elected
            else None
        )
        self._resignation: Future[None] | None = None
        self._failure: tuple[OutlastError, float] | None = None
        # A refused node may repeat its handshake, and each refusal is logged only once.
        self._refused: collections.deque[tuple[str, str]] = collections.deque(maxlen=1024)
        self._next_check = now
        self._advanced_at: float | None = None

        reporter.metrics.job = self._monitor.figures
        if run.earlier.nodes and run.earlier.coordinator:
            run_state.faulted_at = coordinator_lost_at
        while reporter.unstored:
            self.store(reporter.unstored.popleft())
        if self._me.port:
            self._recorder.emit("elected", core.planner.step, node=self._me.name, term=self.term)

    @property
    def channels(self) -> list[MessageSocket]:
        return self._membership.channels

    @property
    def is_over(self) -> bool:
        """Whether this term has ended. The job continues under another coordinator."""
        return self._core.state.term is TermPhase.OVER

    def admit(self, request: p.HandshakeRequest, outcome: socket.socket | str) -> None:
        """`outcome` is the node's connection, or the reason for which it was refused."""
        if not isinstance(outcome, str):
            self._membership.add(outcome)
        elif (request.name, outcome) not in self._refused:
            self._refused.append((request.name, outcome))
            message = outcome.replace("\n", "; ")
            self._recorder.emit("node_refused", self._monitor.step, node=request.name, message=message)

    def store(self, event: Event) -> None:
        self._events.add(event)

    def advance(self, now: float) -> None:
        paused_s, self._advanced_at = now - (self._advanced_at or now), now
        try:
            if self._is_elected and paused_s > self._settings.timeouts.response_s:
                # The other nodes have timed this one out, so its view of the job is stale.
                self._move_term(TermPhase.OVER)
            elif self._failure:
                self._await_last_upload(*self._failure, now)
            else:
                self._advance(now)
        except Deposed as error:
            if self._is_elected:
                self._move_term(TermPhase.OVER)
            self.ending = None if self._is_elected else p.End.of(error)
        except OutlastError as error:
            self._failure = self._failure or (error, now + _LAST_UPLOAD_S)
            self._move_term(TermPhase.FAILING)
            self._wake()
        self._recorder.broadcast(self._membership)

    def may_close(self) -> bool:
        """Whether this node may exit, once its ranks have. It starts a handover if other nodes can go on."""
        own, core = self._membership.own, self._core
        if not (own and own.leaving) or core.snapshots.uploading_step is not None:
            return False
        if not (self._is_elected and self._membership.usable):
            core.apply(inputs.InterruptSoon())
            return core.has_saved_all
        self._move_term(TermPhase.HANDING_OVER)
        return not core.state.is_running or system.now() >= own.waits_until

    def close(self, end: p.End, timeout_s: float) -> None:
        """Call it when this node exits. The run ends too, unless other nodes can go on."""
        deadline, others = system.now() + timeout_s, [m for m in self._membership.members if not m.is_own]
        if self._is_elected and not self.ending and any(not member.leaving for member in others):
            self._resign("its node is leaving")
        else:
            self._warn_of_unsaved_steps(end)
            has_run = self._rounds.has_started or bool(self._run_state.hello)
            self._run_state.close(end.exit_code, self._monitor.step, end.reason, has_run)
        self._maintenance.progress, self._reporter.metrics.job = self._monitor.progress, None
        # Write the journal before notifying the other nodes, but within their heartbeat timeout.
        self._maintenance.close(min(timeout_s, self._settings.timeouts.response_s / 2))
        self._recorder.broadcast(self._membership)
        if self.ending:
            self._membership.broadcast(others, replace(end, may_be_local=False))
        self._membership.close()
        self._maintenance.close(max(0, deadline - system.now()))

    def end_term(self) -> None:
        """Ends the term while this node stays in the job."""
        self._reporter.metrics.job = None
        self._maintenance.close(0)
        self._membership.close(0)

    def _advance(self, now: float) -> None:
        core, lifecycle = self._core, self._lifecycle
        for member, message in self._membership.receive(now):
            self._receive(member, message, now)
        if self._is_elected:
            self._membership.announce_successors()
        if not lifecycle.has_taken_over and self._membership.own:
            lifecycle.take_over(now)
        if core.state.may_plan:
            lifecycle.refuse_mismatches(now)
            self._fault_handler.advance(now)
        self._effects.report_completed(core)
        core.advance(now)
        if core.state.may_act and core.state.goal is Goal.CONTINUE:
            self._rounds.advance(now)
        if now >= self._next_check:
            self._next_check = now + self._settings.monitor_interval_s
            self._check(now)
        if not core.state.may_act:
            return
        if core.state.goal is not Goal.CONTINUE:
            self.ending = self._commands.advance_stop(now)
        elif self._rounds.is_complete and not self._is_uploading_last(now):
            is_early = self._rounds.uses_trainer and not core.state.is_after_loop
            reason = "the script exited before its loop had ended" if is_early else ""
            self.ending = p.End(ExitCode.OK, reason)

    def _is_uploading_last(self, now: float) -> bool:
        """A script that exits in the middle of its loop may leave an upload under way."""
        since = self._core.snapshots.progressed_at
        return since is not None and now - since < self._settings.timeouts.save_s

    def _receive(self, member: Member, message: p.FromNode | Gone, now: float) -> None:
        match message:
            case p.Join():
                self._lifecycle.join(member, now)
            case p.Leaving():
                self._lifecycle.leave(member, message, now)
            case Gone():
                self._lifecycle.gone(member, message.why, now)
            case p.NodeStatus():
                has_changed, member.status = message.script != member.status.script, message
                member.has_trained |= message.step > 0
                if has_changed:
                    self._monitor.follow_script()
            case p.LogEvent():
                self.store(message.event)
            case p.Stored() | p.UploadProgressed() | p.UploadFailed():
                self._core.receive_upload(member, message, now)
            case p.StorageWorks() if self._step_down:
                self._step_down.storage_works_elsewhere(now)
            case p.Idle():
                member.state, member.store_port = NodeState.IDLE, message.store_port
                self._core.planner.inventory.report(member.memory, message.held)
            case _ if member.state is not NodeState.RUNNING:
                pass  # From ranks that have been halted since.
            case p.RankMessage() | p.Failed() | p.Done() if not 0 <= message.number < member.size:
                member.channel.is_open = False
            case p.RankMessage(message=Hello()) if not member.shares_storage:
                self._lifecycle.refuse_unshared_storage(member, now)
            case p.RankMessage():
                if isinstance(message.message, Hello):
                    self._warn_of_early_collective(message.message)
                elif isinstance(message.message, StepDone):
                    for each in self._membership.members:
                        each.has_trained |= each.is_active
                self._core.receive(member.ranks[message.number], message.message, now)
            case p.Failed() if self._core.state.goal is Goal.EXIT:
                member.ranks[message.number].has_failed = True
            case p.Failed():
                self._fault_handler.rank_failed(member.ranks[message.number], message.fault, now)
            case p.Done():
                member.ranks[message.number].is_done = True
                self._core.apply(
                    inputs.RankExited(member.ranks[message.number], message.step, member.is_active)
                )
            case p.End():
                self._lifecycle.handle_fatal(member, message, now)

    def _check(self, now: float) -> None:
        """The work that is done once in each monitor interval."""
        self._maintenance.check()
        self._maintenance.progress = self._monitor.progress
        self._monitor.broadcast(now)
        self._reporter.metrics.job = self._monitor.figures
        if self._resignation and self._resignation.done():
            self._move_term(TermPhase.OVER)
        if not self._core.state.may_act:
            return
        # Not on each join, since the list and its receivers both grow with the job.
        self._membership.announce_peers()
        self._lifecycle.release_leaving(now)
        self._lifecycle.deactivate_unreachable(now)
        self._commands.receive(self._maintenance.requests(), self._monitor.step, self._monitor.why_not_save)
        goes_on = self._core.state.goal is Goal.CONTINUE
        if goes_on:
            self._rounds.consider_growing(now)
        self._monitor.check(now, needs_nodes=goes_on)
        if self._step_down:
            self._consider_stepping_down(self._step_down, now)

    def _consider_stepping_down(self, policy: StepDownPolicy, now: float) -> None:
        # Heartbeats stop if this loop gets stuck, so that the other nodes can elect a new coordinator.
        self._maintenance.beats_until = now + self._settings.timeouts.response_s
        failing = policy.without_storage(now)
        if any(member.is_own for member in failing):
            self._reporter.warn("this node cannot write to storage while the others can, so it sits out")
            self.cannot_write = True
            self._move_term(TermPhase.OVER)
        elif failing:
            self._lifecycle.sit_out(failing[0], now)
        elif better := policy.better_coordinator(self._monitor.is_short_of_nodes, now):
            self._resign(f"too few nodes can reach it, and enough can reach {better.name}", better.id)
            self._run_state.set_nodes(())  # The successor must not wait for this side of the partition.
            self._resignation = self._committer.journal()
            self._move_term(TermPhase.RESIGNING)

    def _move_term(self, phase: TermPhase) -> None:
        self._core.apply(inputs.TermMoved(phase))

    def _resign(self, why: str, successor: str = "") -> None:
        self._recorder.emit("resigned", self._monitor.step, node=self._me.name, reason=why)
        keeps_ranks = self._rounds.is_under_way and not self._core.state.must_restart
        self._run_state.resign(successor, keeps_ranks)

    def _await_last_upload(self, error: OutlastError, deadline: float, now: float) -> None:
        if self._core.snapshots.uploading_step is None or now >= deadline or isinstance(error, StorageError):
            self.ending = p.End.of(error)
            return
        for member, message in self._membership.receive(now):
            if isinstance(message, p.Stored | p.LogEvent):
                self._receive(member, message, now)
        self._effects.report_completed(self._core)
        self._monitor.broadcast(now)

    def _warn_of_early_collective(self, hello: Hello) -> None:
        state = self._core.state
        has_peers = self._settings.ranks > 1 or self._settings.pool.max_nodes > 1
        is_first = not (state.plan or state.restart_together)
        if hello.restart_together and hello.can_abandon_step and has_peers and is_first:
            message = (
                "the script used a collective before its loop, so a rank cannot be replaced alone: "
                "a crash will restart all ranks"
            )
            self._recorder.emit("warning", self._core.planner.step, message=message)

    def _warn_of_unsaved_steps(self, end: p.End) -> None:
        saved, step = self._run.confirmed.checkpoints, self._monitor.step
        if saved and step > saved[-1].step and not end.as_error():
            self._recorder.emit(
                "warning", step, message=f"steps {saved[-1].step + 1} to {step} could not be saved"
            )
