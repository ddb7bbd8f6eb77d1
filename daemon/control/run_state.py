"""Applies what happens in a run to its record, and emits the matching events."""

import json
import threading
from dataclasses import dataclass, field

from msgspec.structs import replace

from ...ops import system
from ...ops.errors import ExitCode, GaveUp, RunInUse, UsageError
from ...ops.ipc.messages import Fault, Hello, Position
from ...ops.schema.events import Cause, Emit, clean_text
from ...ops.schema.stored import CheckpointRef, FrozenRef
from ...storage.run.history import HistoryLog
from ...storage.run.record import (
    Answer,
    Peer,
    Retention,
    RunRecord,
    Status,
    best_of,
    committed,
    rolled_back_by_hand,
    with_answer,
    with_fault,
    with_incident,
    with_next_phase,
)
from ...storage.run.run import Run, changed_run_error
from .fault_policy import Limits, decide
from .goodput import GoodputTracker

DEFAULT_MAX_RESTARTS = 5
ROLLED_BACK_BY_HAND = "asked for by outlast rollback"
STOPPED_BY_HAND = "asked for by outlast stop"
_CAUSES: dict[str, Cause] = {
    "hang": "hang",
    "oom": "oom",
    "nan": "nan",
    "poisoned": "nan",
    "spike": "spike",
    "diverged": "diverged",
    "node_lost": "node_lost",
}
_ENDINGS: dict[ExitCode, tuple[Status, str]] = {
    ExitCode.OK: ("finished", "finished"),
    ExitCode.PREEMPTED: ("preempted", "preempted"),
    ExitCode.INTERRUPTED: ("interrupted", "interrupted"),
    ExitCode.USAGE: ("failed", "refused"),
    ExitCode.GAVE_UP: ("failed", "gave_up"),
}


def ending(exit_code: ExitCode, reason: str) -> tuple[Status, str]:
    """The run's final status and event kind. Exit code 0 with a reason means stopped, not finished."""
    return ("stopped", "stopped") if exit_code == ExitCode.OK and reason else _ENDINGS[exit_code]


def _first_loss_after(earlier: RunRecord) -> str:
    if earlier.term and earlier.status == "running":
        return "node_lost" if earlier.coordinator else "preempted"
    return "preempted" if earlier.status == "preempted" else "startup"


def differences(was: dict[str, str], now: dict[str, str], form: str = "was {}, now {}") -> list[str]:
    return [
        f"{name}: {form.format(was.get(name, 'absent'), now.get(name, 'absent'))}"
        for name in was | now
        if was.get(name) != now.get(name)
    ]


def refusal_error(differences: list[str]) -> RunInUse:
    lines = "".join(f"  {line}\n" for line in differences[:20])
    return RunInUse(
        f"the job has refused this node, which differs from it:\n{lines}"
        "Start it as the other nodes were started, or stop them all first."
    )


@dataclass(frozen=True, kw_only=True)
class Rules:
    script: str
    retention: Retention
    max_restarts: int = DEFAULT_MAX_RESTARTS
    accept_changes: bool = False
    # The command's flags as they were resolved, for people to read.
    settings: dict[str, str] = field(default_factory=dict)


class RunState:
    """The only writer of an open run's record. Its methods are thread-safe and do no I/O."""

    def __init__(self, run: Run, rules: Rules, emit: Emit) -> None:
        self.run = run
        self.emit = emit
        self.hello: Hello | None = None
        # The fault whose batch has been skipped and is still to be saved as an incident.
        self.incident: Fault | None = None
        # Text files that are still to be written to storage, by key.
        self.reports: dict[str, str] = {}
        self.history = HistoryLog(run.store, run.record.term, len(run.record.phases))
        self.goodput = GoodputTracker(run.earlier_progress.tally, _first_loss_after(run.earlier), system.now)
        self.goodput.undone_step = run.record.undone_step
        self.faulted_at: float | None = None
        self.rules = rules
        self._damaged: set[str] = set()
        self._reports_made = 0
        self._lock = threading.Lock()

    @property
    def is_phase_finished(self) -> bool:
        """The ranks have been restarted, and are passing through a phase that the run has left."""
        return self.hello is not None and self.hello.phase < len(self.run.record.phases)

    @property
    def phase_record(self) -> RunRecord:
        """The record as the ranks' loop sees it. A finished phase can only be resumed at its end."""
        if not (self.hello and self.is_phase_finished):
            return self.run.record
        record = self.run.record.as_of_phase(self.hello.phase)
        return replace(record, checkpoints=record.checkpoints[-1:])

    @property
    def whole_checkpoints(self) -> list[CheckpointRef]:
        return [ref for ref in self.phase_record.checkpoints if ref.folder not in self._damaged]

    @property
    def saved_step(self) -> int | None:
        whole = self.whole_checkpoints
        return whole[-1].step if whole else None

    @property
    def frozen_digest(self) -> str:
        whole = self.whole_checkpoints
        return whole[-1].frozen.digest if whole and whole[-1].frozen else ""

    def frozen_with(self, digest: str) -> FrozenRef | None:
        refs = (*self.run.record.checkpoints, *self.run.record.abandoned)
        stored = [ref.frozen for ref in refs if ref.frozen and ref.frozen.folder not in self._damaged]
        return next((frozen for frozen in reversed(stored) if frozen.digest == digest), None)

    def has_saved(self, position: Position) -> bool:
        whole = self.whole_checkpoints
        return bool(whole) and whole[-1].step == position.step and whole[-1].validated >= position.validated

    def is_among_best(self, position: Position) -> bool:
        new = CheckpointRef(
            folder="", step=position.step, cursor=0, time=0, size=0, manifest_hash="", scores=position.scores
        )
        return bool(self.hello) and new in best_of(
            [*self._comparable(), new], self.hello and self.hello.ranking
        )

    @property
    def end_step(self) -> int | None:
        return self.phase_record.ended.get(self.hello.target) if self.hello else None

    @property
    def has_unjournalled_decision(self) -> bool:
        """Whether a decision is not yet in the journal, so no plan may use it. Fault counts may lag."""
        now, confirmed = self.run.record, self.run.confirmed
        return any(getattr(now, f) != getattr(confirmed, f) for f in ("timeline", "skips", "splits", "ended"))

    def mismatch_error(self, hello: Hello) -> UsageError | None:
        phases = self.run.record.phases
        if hello.phase < len(phases) and hello.target not in phases[hello.phase].ended:
            return UsageError(
                f"phase {hello.phase + 1} of the run at {self.run.store.url} has finished, and a later one "
                f"builds on it, so its target cannot change from {list(phases[hello.phase].ended)[-1]} to "
                f"{hello.target}.\nPut the target back, or use another --run-url for a new run."
            )
        changes = self._changes_in(hello)
        return (
            changed_run_error(self.run.store, changes) if changes and not self.rules.accept_changes else None
        )

    def accept_hello(self, hello: Hello) -> None:
        if error := self.mismatch_error(hello):
            raise error
        if hello.phase > len(self.run.record.phases):
            self._begin_phase()
        if (not self.hello or self.hello.phase != hello.phase) and (changes := self._changes_in(hello)):
            self.emit("changes_accepted", self.saved_step or 0, changes="; ".join(changes))
            if kept := [each for each in changes if each.startswith(hello.restored_names)]:
                message = f"the optimizer keeps the checkpoint's settings, in spite of {'; '.join(kept)}"
                self.emit("warning", self.saved_step or 0, message=message)
        if hello != self.hello and hello.phase == len(self.run.record.phases):
            settings = {"run": self.rules.settings, "script": hello.identity | hello.settings}
            self.reports["settings.json"] = json.dumps(settings, indent=2)
        self.hello = hello
        with self._lock:  # Under plain `python`, an earlier loop has closed the run.
            self.run.record = replace(self.run.record, status="running", reason="", mesh=hello.mesh)

    def fault(
        self, fault: Fault, spend: bool = True, last_seen: float | None = None, is_in_loop: bool = True
    ) -> None:
        """Applies the fault policy, which may raise GaveUp. Without `spend`, the fault is only counted."""
        cause = _CAUSES.get(fault.kind, "crash")
        step = fault.step
        texts = {name: clean_text(getattr(fault, name)) for name in ("message", "traceback", "stack")}
        fault = replace(fault, **texts)
        self.faulted_at = self.faulted_at or system.now()
        self.goodput.lose_time_to(cause)
        self.emit(
            "fault",
            step,
            cause=cause,
            node=fault.node,
            rank=fault.rank,
            message=fault.message,
            last_seen=last_seen and round(last_seen, 3),
            report=self._file_report(cause, fault),
            traceback=fault.traceback,
            stack=fault.stack,
        )
        limits = Limits(self.rules.max_restarts, self.hello.micro_size if self.hello else None)
        with self._lock:
            self.run.record = with_fault(self.run.record, cause)
            if not spend:
                return
            counted = self._as_of_current_phase(fault, is_in_loop)
            decision = decide(self.run.record, counted, limits, self.whole_checkpoints)
            self.run.record = decision.record
        if decision.rollback:
            self.incident = None
            self.emit("rollback", decision.rollback.step, from_step=step, timeline=decision.record.timeline)
        if decision.skip:
            self.emit("skip", step, start=decision.skip.start, end=decision.skip.end)
        if decision.split:
            self.emit("split", decision.split.step, micro_size=decision.split.micro_size)
        if decision.save_incident and self.hello and self.hello.saves_incidents:
            self.incident = fault

    def preempted(self, step: int, message: str, node: str | None = None) -> None:
        """Counts a preemption, which does not use up the fault budget."""
        with self._lock:
            self.run.record = with_fault(self.run.record, "preempted")
        self.emit("fault", step, cause="preempted", node=node, message=message)

    def roll_back(self, request_id: str, step: int, from_step: int) -> None:
        """Stores the rollback and the request's result in one entry, so no later term repeats it."""
        with self._lock:
            record = rolled_back_by_hand(self.run.record, step, from_step)
            self.run.record, self.incident = with_answer(record, request_id, Answer(step)), None
        self.goodput.undone_step = record.undone_step
        self.goodput.lose_time_to("rollback")
        self.emit("rollback", step, from_step=from_step, timeline=record.timeline, reason=ROLLED_BACK_BY_HAND)

    def answer(self, request_id: str, step: int, refusal: str = "") -> None:
        with self._lock:
            self.run.record = with_answer(self.run.record, request_id, Answer(step, refusal))

    def set_nodes(self, nodes: tuple[Peer, ...]) -> None:
        with self._lock:
            self.run.record = replace(self.run.record, nodes=nodes)

    def resign(self, successor: str, keeps_ranks: bool) -> None:
        """Gives up the coordinator's role without ending the run."""
        with self._lock:
            self.run.record = replace(
                self.run.record, coordinator=None, successor=successor, keeps_ranks=keeps_ranks
            )

    def mark_damaged(self, ref: CheckpointRef, reason: str) -> None:
        # It stays in the record until the next commit, so it can still be used if its files are repaired.
        self._damaged.add(ref.folder)
        self.emit("checkpoint_damaged", ref.step, message=f"passing over a damaged checkpoint: {reason}")

    def mark_frozen_damaged(self, frozen: FrozenRef, reason: str) -> None:
        """The next snapshot then has the frozen parameters again."""
        self._damaged.add(frozen.folder)
        for ref in self.whole_checkpoints:
            if ref.frozen == frozen:
                self.mark_damaged(ref, reason)

    def commit(self, ref: CheckpointRef, position: Position, incident: bool) -> bool:
        """Adds a checkpoint to the record. Returns False if a rollback has abandoned its timeline."""
        assert self.hello
        with self._lock:
            record = self.run.record
            if position.timeline != record.timeline:
                return False
            if incident:
                self.run.record, self.incident = with_incident(record, ref), None
                return True
            record = replace(
                record,
                checkpoints=tuple(self._comparable()),
                ranking=self.hello.ranking or record.ranking,
                identity=self.hello.identity,
                script=self.rules.script,
            )
            self.run.record = committed(record, ref, self.rules.retention, self.hello.save_every)
        return True

    def end_loop(self, step: int) -> None:
        assert self.hello
        if self.is_phase_finished:
            return
        with self._lock:
            record = self.run.record
            if step == 0 and record.skips:
                raise GaveUp("no step could be done: every batch was non-finite (NaN or infinity).")
            self.run.record = replace(record, ended={**record.ended, self.hello.target: step})

    def close(self, exit_code: ExitCode, step: int, reason: str = "", has_run: bool = True) -> None:
        status, kind = ending(exit_code, reason)
        self.goodput.close()
        self.emit(kind, step, reason=reason)
        earlier = self.run.earlier
        changed_nothing = not has_run or (kind in ("refused", "stopped") and not self.run.has_committed)
        changed_nothing &= reason != STOPPED_BY_HAND and self.run.record.timeline == earlier.timeline
        code = int(exit_code)
        # A mistyped command, or a node that joined late and left again, must not change the run's status.
        if changed_nothing and earlier.status != "running":
            status, reason, code = earlier.status, earlier.reason, earlier.exit_code
        with self._lock:
            self.run.record = replace(
                self.run.record, status=status, reason=clean_text(reason), exit_code=code, nodes=()
            )

    def leave_as_it_was(self) -> None:
        """Under plain `python`, after a finished phase. The run itself may not have finished."""
        earlier = self.run.earlier
        with self._lock:
            self.run.record = replace(
                self.run.record, status=earlier.status, reason=earlier.reason, exit_code=earlier.exit_code
            )

    def _as_of_current_phase(self, fault: Fault, is_in_loop: bool) -> Fault:
        """A rank passes through the finished phases, whose steps mean nothing in this one."""
        # A lost node's step comes from the planner, which counts only the current phase.
        if not self.run.record.phases or fault.kind == "node_lost":
            return fault
        return fault if is_in_loop and not self.is_phase_finished else replace(fault, step=0, split_from=None)

    def _comparable(self) -> list[CheckpointRef]:
        """The undamaged checkpoints, with their scores cleared if the ranking metric has changed."""
        was, now = self.run.record.ranking, self.hello and self.hello.ranking
        if was and now and was.metric != now.metric:
            return [replace(ref, scores=(None, None)) for ref in self.whole_checkpoints]
        return self.whole_checkpoints

    def _changes_in(self, hello: Hello) -> list[str]:
        record = self.run.record
        if hello.phase > len(record.phases):
            return []
        return differences(record.as_of_phase(hello.phase).identity or hello.identity, hello.identity)

    def _begin_phase(self) -> None:
        with self._lock:
            self.run.record = with_next_phase(self.run.record)
        self.incident = None
        self.history = HistoryLog(self.run.store, self.run.record.term, len(self.run.record.phases))
        self.goodput.begin_phase()
        self.emit("phase_started", 0, phase=len(self.run.record.phases) + 1)

    def _file_report(self, cause: Cause, fault: Fault) -> str | None:
        if not fault.report:
            return None
        self._reports_made += 1
        key = f"incidents/{fault.step:010}-{self.run.record.term}t{self._reports_made}-{cause}.txt"
        self.reports[key] = f"{fault.message}\n\n{fault.report}"
        return self.run.store.url_of(key)
