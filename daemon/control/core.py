"""Takes a job's ranks from one generation to the next, for the coordinator and under plain `python`."""

import collections
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic

from msgspec.structs import replace

from ...ops.errors import ExitCode
from ...ops.ipc.messages import (
    FromRank,
    Hello,
    Plan,
    RankEvent,
    Ready,
    Report,
    SaveNow,
    Share,
    StepDone,
    Uploaded,
)
from ...storage.run.requests import Request
from . import inputs
from .admission import Admission
from .effects import Commit, Effect, FlushJournal, Node, RankId, Send
from .fault_policy import RESTART_BACKOFF
from .inputs import Goal, TermPhase
from .job_state import JobPhase, JobState, advance
from .operator_queue import OperatorQueue
from .placement import Placement
from .planner import Planner
from .run_state import RunState
from .snapshots import Snapshots
from .storage_health import StorageHealth
from .stragglers import Stragglers
from .uploader import UploadReport

_REPEAT_SAVE_REQUEST_S = 1


@dataclass(frozen=True, kw_only=True)
class CoreSettings:
    save_timeout_s: float
    save_interval_s: float | None = None
    # The job may have several nodes.
    has_peers: bool = False


class ControlCore(Generic[Node]):
    """Does no I/O itself. Effects go to `perform`, which must not call back into the core.

    Any method may raise an OutlastError, which ends the job.
    """

    def __init__(
        self,
        settings: CoreSettings,
        run_state: RunState,
        storage: StorageHealth,
        placement: Placement[Node],
        perform: Callable[[Effect[Node]], None],
        now: float,
    ) -> None:
        self.state: JobState[Node] = JobState()
        self.planner = Planner(run_state, settings.save_timeout_s)
        self.snapshots = Snapshots(run_state.run, storage, perform, now)
        self.admission: Admission[Node] = Admission(run_state, settings.has_peers)
        self.requests = OperatorQueue(run_state)
        self.stragglers = Stragglers(run_state.emit)
        self._settings, self._run_state, self._storage = settings, run_state, storage
        self._placement, self._perform = placement, perform
        self._is_flushing = False
        # When the next plan began to wait for storage.
        self._waiting_since: float | None = None
        self._next_save_request = self._not_before = now

    @property
    def has_saved_all(self) -> bool:
        """No rank holds state that could still be saved, and no upload is under way."""
        is_idle = not self.state.ranks or self.state.job is JobPhase.HOLDING
        return is_idle and self.snapshots.uploading_step is None

    def apply(self, event: inputs.Input[Node]) -> None:
        self.state, sends = advance(self.state, event)
        for send in sends:
            self._perform(send)

    def receive(self, rank: RankId[Node], message: FromRank, now: float) -> None:
        planned = self.state.generation.ranks
        if isinstance(message, Hello):
            self._enter(rank, message)
        elif isinstance(message, Ready):
            self.apply(inputs.RankReady(rank, message))
        elif rank not in planned and not (isinstance(message, RankEvent) and message.kind == "warning"):
            pass  # From an earlier generation.
        elif isinstance(message, Report):
            self.planner.receive(message)
            if isinstance(message, StepDone):
                self.stragglers.observe(message.step, message.compute_times)
                self.planner.inventory.forget(each.node.memory for each in planned)
        elif isinstance(message, Share) and (diverged := self.snapshots.add(rank, message, planned, now)):
            self._run_state.fault(diverged)
            self.apply(inputs.Interrupt())

    def receive_upload(self, node: Node, report: UploadReport, now: float) -> None:
        self.snapshots.receive(node, report, now)

    def request(self, request: Request, step: int) -> None:
        """Handles an operator's request, made while the job is at `step`."""
        if self.requests.take(request, step):
            self.apply(inputs.Interrupt())
        if self.requests.is_stopping:
            self.apply(inputs.GoalSet(Goal.STOP))

    def completed(self, effect: Commit | FlushJournal, error: BaseException | None) -> None:
        if isinstance(effect, Commit):
            self.snapshots.end_commit(succeeded=error is None)
        else:
            self._is_flushing = False
        if error:
            raise error
        if isinstance(effect, Commit):
            self._free_slots()

    def advance(self, now: float) -> None:
        state = self.state
        if state.job is JobPhase.TRAINING:
            self._request_save(now)
        elif state.may_plan and state.ranks and self._placement.is_gathered(state, now):
            self._form(now)

    def lose_node(self, node: Node, ranks: Iterable[RankId[Node]]) -> None:
        self.admission.mismatches.pop(node, None)
        # Report the ranks first, so that their peers stop training before their slots are freed.
        for rank in ranks:
            self.apply(inputs.RankLost(rank))
        if self.snapshots.lose(node):
            self._free_slots()

    def release(self, ranks: Iterable[RankId[Node]]) -> None:
        """Sends an exit plan to each of these ranks that is waiting for a plan."""
        for rank in [rank for rank in ranks if self.state.ranks.get(rank)]:
            exit_code = self._placement.exit_code_of(rank.node) or ExitCode.OK
            self._perform(Send(rank, self.planner.exit_plan(exit_code)))
            self.apply(inputs.RankLost(rank))

    def start_over(self) -> None:
        """Call it when all ranks have left the loop or are being halted."""
        self.apply(inputs.StartedOver())
        self.admission.start_over(after_loop=False)

    def _enter(self, rank: RankId[Node], hello: Hello) -> None:
        is_new_phase = hello.phase > len(self._run_state.run.record.phases)
        if self.admission.admit(rank.node, hello):
            if is_new_phase:
                self.planner.begin_phase(hello.start.step if hello.start else 0)
            self.apply(inputs.RankEntered(rank, hello.restart_together))

    def _form(self, now: float) -> None:
        placement, planner = self._placement, self.planner
        everyone = placement.ready_ranks(self.state)
        if not self._record_faults(everyone, now):
            return
        if self.state.has_met or placement.has_all_ranks(self.state):
            self.apply(inputs.RanksMet())
        state, readies = self.state, self._readies(everyone)
        may_train = state.has_met and not state.must_restart and state.goal is Goal.CONTINUE
        ranks = placement.choose(state, planner.is_at_end(readies)) if may_train else []
        holders = [everyone[index] for index in planner.holders(readies)]
        # Save first if no chosen rank holds the state, as when the job must stop or wait for nodes.
        if set(holders).isdisjoint(ranks) and not self._save(holders, now):
            return
        self.release(rank for rank in everyone if placement.exit_code_of(rank.node) is not None)
        self.apply(inputs.Formed(can_train=bool(ranks)))
        if not ranks or state.term is TermPhase.HANDING_OVER or now < self._not_before:
            self._waiting_since = None
        elif not self._waits_for_upload(readies := self._readies(ranks), now):
            # Journal the nodes first, so that the next term can count their loss during the first steps.
            if self._waits_for_journal(now, and_for_placement=not (state.plan or holders)):
                return
            plan = planner.plan(readies, self.snapshots.uploading_step)
            if placement.place(ranks, plan.position.step):
                self.apply(inputs.NodesChanged())
            self._issue(plan, ranks)

    def _readies(self, ranks: list[RankId[Node]]) -> list[Ready]:
        return [ready for rank in ranks if (ready := self.state.ranks.get(rank))]

    def _record_faults(self, ranks: list[RankId[Node]], now: float) -> bool:
        """Records the faults and loop ends that the ranks reported. False if it must wait for an upload."""
        a_rank_left = self.state.a_rank_left
        readies = [replace(ready, finished=ready.finished or a_rank_left) for ready in self._readies(ranks)]
        if not any(ready.fault or ready.finished for ready in readies):
            return True
        if self._waits_for_upload(readies, now):
            return False
        is_known = self._is_fault_known()
        self.planner.record_reports(readies, is_known)
        if not is_known:  # The network may be at fault, so give the nodes time to probe it.
            self._not_before = now + RESTART_BACKOFF.delay_s(self._run_state.run.record.budget.restarts - 1)
        self.apply(inputs.FaultsRecorded(tuple(ranks)))
        return True

    def _is_fault_known(self) -> bool:
        """False if a collective failed although no rank had died, left or regrouped before."""
        state, first = self.state, self.state.generation.first_ready
        if not (first and first.fault and first.fault.kind == "peer"):
            return True
        return self._run_state.faulted_at is not None or any(
            rank not in state.ranks or self._placement.exit_code_of(rank.node) is not None
            for rank in state.generation.ranks
        )

    def _save(self, holders: list[RankId[Node]], now: float) -> bool:
        """Has these ranks save their state. Returns True once it is in storage."""
        if not holders:
            return True
        if self.snapshots.uploading_step is not None or self._waits_for_journal(now):
            return False
        savers = self._placement.choose_savers(holders)
        plan = self.planner.plan(self._readies(savers), None, ExitCode.PREEMPTED)
        if plan.action == "save":
            self._issue(plan, savers)
        return plan.action != "save"

    def _issue(self, plan: Plan, ranks: list[RankId[Node]]) -> None:
        sizes = collections.Counter(rank.node for rank in ranks)
        plan = replace(
            plan,
            store=ranks[0].node.store,
            node_sizes=tuple(sizes.values()),
            memory_addresses=tuple(node.memory for node in sizes) if self.state.restart_together else (),
            keep_group=plan.keep_group and ranks == list(self.state.generation.ranks),
            stale_default_group=self.state.has_changed and not self._placement.has_exited_ranks,
        )
        self._waiting_since = None
        self.planner.issue(plan)
        self.snapshots.start_generation(plan.position.step)
        self.stragglers.start_generation([rank.node.name for rank in ranks])
        self.admission.confirm()
        if plan.action == "finish":
            self.admission.start_over(after_loop=True)
        self.apply(inputs.PlanMade(plan, tuple(ranks)))

    def _waits_for_upload(self, readies: list[Ready], now: float) -> bool:
        step = self.snapshots.uploading_step
        return step is not None and self.planner.waits_for_upload(readies, step) and self._keep_waiting(now)

    def _waits_for_journal(self, now: float, and_for_placement: bool = False) -> bool:
        run = self._run_state.run
        placement_lags = and_for_placement and run.record.nodes != run.confirmed.nodes
        if not (self._run_state.has_unjournalled_decision or placement_lags):
            return False
        if not self._is_flushing:
            self._is_flushing = True
            self._perform(FlushJournal())
        return self._keep_waiting(now)

    def _keep_waiting(self, now: float) -> bool:
        self._waiting_since = max(self._waiting_since or now, self.snapshots.progressed_at or 0)
        limit_s = self._settings.save_timeout_s
        # If all nodes are leaving, their own shutdown deadline and exit code apply instead.
        if now - self._waiting_since > limit_s and self._placement.has_usable_nodes:
            raise self._storage.timed_out(limit_s)
        return True

    def _request_save(self, now: float) -> None:
        interval_s, snapshots = self._settings.save_interval_s or math.inf, self.snapshots
        if snapshots.uploading_step is not None or now < self._next_save_request:
            return
        asked_step = self.requests.step_to_save
        is_asked_for = asked_step is not None and asked_step > (self._run_state.saved_step or 0)
        if is_asked_for or now >= snapshots.last_time + interval_s:
            self._next_save_request = now + min(interval_s, _REPEAT_SAVE_REQUEST_S)
            self._perform(Send(next(iter(self.state.generation.ranks)), SaveNow(snapshots.last_step)))

    def _free_slots(self) -> None:
        for rank in self.state.ranks:
            self._perform(Send(rank, Uploaded(self._run_state.frozen_digest)))
