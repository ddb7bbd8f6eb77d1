"""Once every rank is Ready, chooses the state to continue from and the next action."""

import collections
from collections.abc import Iterator

from msgspec.structs import replace

from ...ops import system
from ...ops.errors import ExitCode, OutlastError
from ...ops.ipc.messages import (
    Fault,
    InMemory,
    Label,
    Plan,
    Position,
    RankEvent,
    Ready,
    Recorded,
    Report,
    Restored,
    SaveDelayed,
    Shard,
    StepDone,
    Transfer,
)
from ...ops.schema.stored import CheckpointRef, Row, Span, Split
from ...storage.run.heartbeat import Progress
from ...storage.run.record import RunRecord
from .inventory import Inventory
from .run_state import RunState

# If ranks report different faults in one generation, the first kind listed here is taken as the cause.
_PRECEDENCE = ("damaged", "poisoned", "spike", "oom", "nan", "peer")


class Planner:
    """Serves both the agent and a script run with plain `python`. It does no I/O."""

    def __init__(self, run_state: RunState, storage_timeout_s: float) -> None:
        self._storage_timeout_s = storage_timeout_s
        self.generation = 0
        self.step = run_state.saved_step or 0
        # The metrics of the last step, and of the last validation.
        self.row: Row = {}
        self.validation: Row = {}
        self._run_state, self._goodput = run_state, run_state.goodput
        earlier = run_state.run.earlier_progress
        self._loss = earlier.loss if earlier.step == self.step else None
        self._furthest_step = self.step
        self.inventory = Inventory()
        # The step of the newest snapshot that all ranks have in memory, and when it was taken.
        self.snapshot: tuple[int, float] | None = None
        self._reading: CheckpointRef | Label | None = None
        self._recovering_since: float | None = None
        self._steps_redone = 0

    def progress(self, world_size: int) -> Progress:
        hello, earlier = self._run_state.hello, self._run_state.run.earlier_progress
        is_current = hello and not self._run_state.is_phase_finished
        total_steps = hello.total_steps if hello and is_current else earlier.total_steps
        tally, timeline = self._goodput.tally, self._run_state.run.record.timeline
        return Progress(self.step, total_steps, self._loss, world_size, tally=tally, timeline=timeline)

    def begin_phase(self, step: int) -> None:
        self.step = self._furthest_step = step
        self.row, self.validation, self._loss = {}, {}, None

    def take_over_at(self, step: int) -> None:
        """Catches up with ranks that survived a change of coordinator and are ahead of storage."""
        self.step = max(self.step, step)
        self._furthest_step = max(self._furthest_step, step)
        if step > self._goodput.tally.furthest_step:
            self._goodput.step_done(step)

    def holders(self, readies: list[Ready]) -> list[int]:
        """The indices of the ranks that hold the state to continue from."""
        position = self._furthest_intact(readies)
        if position and position != self._furthest_live(readies):
            return list(range(len(readies)))  # A state in memory is for all ranks together.
        return [
            index
            for index, ready in enumerate(readies)
            if ready.position == position and self._is_valid(ready)
        ]

    def is_at_end(self, readies: list[Ready]) -> bool:
        position, end_step = self._furthest_intact(readies), self._run_state.end_step
        return (
            end_step is not None
            and (position.step if position else self._run_state.saved_step or 0) >= end_step
        )

    def waits_for_upload(self, readies: list[Ready], uploading_step: int) -> bool:
        """Whether the plan depends on the upload in flight. If not, a storage outage does not block it."""
        budget = self._run_state.run.record.budget
        faults = [ready.fault for ready in readies if ready.fault]
        may_roll_back = any(
            fault.kind in ("poisoned", "spike") or (fault.kind == "nan" and fault.batch == budget.nan_batch)
            for fault in faults
        )
        position = self._furthest_intact(readies)
        if may_roll_back or position is None or any(ready.finished for ready in readies):
            return True
        return position.step < uploading_step or self._action(position, all_hold_state=True) != "train"

    def record_reports(self, readies: list[Ready], fault_is_known: bool) -> None:
        """Records the reported faults and loop ends. Call it once per set; its faults count as one."""
        faults = [ready.fault for ready in readies if ready.fault]
        worst: Fault | None = min(faults, key=lambda fault: _PRECEDENCE.index(fault.kind), default=None)
        if worst and worst.kind == "damaged":
            self._pass_over_source(worst.message)
        elif worst and not (worst.kind == "peer" and fault_is_known):
            self._run_state.fault(worst)
        if ends := [
            ready.position.step
            for ready in readies
            if ready.finished and ready.position and self._is_valid(ready)
        ]:
            self._run_state.end_loop(max(ends))

    def plan(
        self, readies: list[Ready], uploading_step: int | None, exit_code: ExitCode | None = None
    ) -> Plan:
        """Rank 0's plan, which changes nothing until it is issued. With `exit_code`, it saves or exits."""
        record, hello = self._run_state.phase_record, self._run_state.hello
        assert hello
        position, checkpoint = self._furthest_intact(readies), None
        holders = self.holders(readies)
        memory = self._furthest_in_memory() if position != self._furthest_live(readies) else None
        if position is None:
            checkpoint = self._checkpoint_to_resume()
            start, made_in = (
                checkpoint or hello.start or Position(0, 0, 0),
                (record.term, self.generation + 1),
            )
            position = Position(
                record.timeline, start.step, start.cursor, made_in, start.validated, start.scores
            )
        action = self._action(position, all_hold_state=len(holders) == len(readies) and not memory)
        if exit_code is not None:
            action = "save" if holders and not self._run_state.has_saved(position) else "exit"
        marks = {ready.group_mark for ready in readies}
        return Plan(
            run_id=record.run_id,
            term=record.term,
            generation=self.generation + 1,
            world_size=len(readies),
            keep_group=len(marks) == 1 and None not in marks,
            position=position,
            transfers=tuple(_transfers(len(readies), hello.shards, set(holders))),
            checkpoint=checkpoint,
            memory=memory,
            action=action,  # type: ignore[arg-type]
            exit_code=exit_code or 0,
            end_step=self._run_state.end_step,
            storage_timeout_s=self._storage_timeout_s,
            incident=self._run_state.incident and replace(self._run_state.incident, traceback=""),
            skips=record.skips,
            splits=record.splits,
            furthest_step=self._furthest_step,
            careful=bool(record.budget.rollbacks or record.budget.nan_batch),
            uploading=uploading_step is not None,
            frozen_digest=self._run_state.frozen_digest,
            saves_due=self._saves_due(uploading_step),
        )

    def exit_plan(self, exit_code: ExitCode) -> Plan:
        """For a rank that leaves while the others stay."""
        record = self._run_state.run.record
        return Plan(
            run_id=record.run_id,
            term=record.term,
            generation=self.generation,
            world_size=1,
            position=Position(record.timeline, self.step, 0),
            action="exit",
            exit_code=exit_code,
        )

    def issue(self, plan: Plan) -> None:
        self.generation, self._reading = (
            plan.generation,
            plan.memory.label if plan.memory else plan.checkpoint,
        )
        if self._reading:
            self.snapshot = None
        if plan.action == "exit" or self._run_state.is_phase_finished:
            return
        if plan.action == "finish":
            self._explain_early_finish(plan)
            self._goodput.lose_time_to("shutdown")
        elif plan.action == "save":
            self._goodput.pause_for("checkpoint")
        elif plan.action == "train":
            self._goodput.resume()
        if plan.position.step != self.step:
            self._loss = None
        self._steps_redone += max(0, self.step - plan.position.step)
        self.step = plan.position.step
        self._recovering_since = self._recovering_since or self._run_state.faulted_at
        self._run_state.faulted_at = None

    def receive(self, report: Report) -> None:
        match report:
            case StepDone():
                self._step_done(report)
            case Recorded() if not self._run_state.is_phase_finished:
                self._run_state.history.add(report.rows)
                self._remember(report.rows)
            case RankEvent():
                if report.kind == "validated":
                    self._goodput.validated(report.step)
                self._run_state.emit(report.kind, report.step, **report.details)
            case Restored():
                self._restored(report)
            case SaveDelayed():
                message = "the last snapshot is still being uploaded; training goes on, and this one waits"
                self._run_state.emit("save_delayed", report.step, message=message)

    def _restored(self, report: Restored) -> None:
        read, store = self._reading, self._run_state.run.store
        self._run_state.emit(
            "restored",
            report.step,
            source=read.source if isinstance(read, Label) else "checkpoint",
            url=store.url_of(read.folder) if isinstance(read, CheckpointRef) else None,
            files_from_memory=report.files_from_memory,
        )

    def _pass_over_source(self, reason: str) -> None:
        assert self._reading
        if isinstance(self._reading, CheckpointRef):
            return self._run_state.mark_damaged(self._reading, reason)
        self.inventory.pass_over(self._reading)
        step = self._reading.position.step
        message = f"passing over the {self._reading.source} of step {step} in memory: {reason}"
        self._run_state.emit("warning", step, message=message)

    def _remember(self, rows: list[Row]) -> None:
        self.row, prefix = rows[-1], "validation/"
        for row in rows:
            figures = {name.removeprefix(prefix): row[name] for name in row if name.startswith(prefix)}
            self.validation = figures or self.validation

    def _step_done(self, done: StepDone) -> None:
        self.step, self._loss, self.row = done.step, done.row.get("loss"), done.row
        self.snapshot = done.snapshot and (done.snapshot[0], system.wall_time() - done.snapshot[1])
        self._run_state.history.add([done.row])
        self._goodput.step_done(done.step, done.row, done.stall_s)
        self._furthest_step = max(self._furthest_step, done.step)
        if self._recovering_since:
            seconds = round(system.now() - self._recovering_since, 3)
            self._goodput.recovered(seconds)
            self._run_state.emit("recovered", done.step, seconds=seconds, steps_redone=self._steps_redone)
        self._recovering_since, self._steps_redone = None, 0

    def _explain_early_finish(self, plan: Plan) -> None:
        hello, step = self._run_state.hello, plan.position.step
        assert hello
        assert plan.end_step is not None
        ended_earlier = hello.target in self._run_state.run.earlier.ended
        if step > min(plan.end_step, hello.total_steps):
            message = f"the run is past this loop's end, so the code after it sees the weights of step {step}"
        elif ended_earlier and step < hello.total_steps and not plan.skips:
            message = (
                f"this loop was ended at step {step} by break or stop(), so there is nothing to do; "
                "to train on, change its target or use another run URL"
            )
        else:
            return
        self._run_state.emit("warning", step, message=message)

    def _is_valid(self, ready: Ready | Label) -> bool:
        """Whether the rank's state is still valid after the run's rollbacks, saves, skips and splits."""
        position, record = ready.position, self._run_state.phase_record
        return (
            position is not None
            and position.timeline == record.timeline
            and position.step >= (self._run_state.saved_step or 0)
            and _decisions_behind(position, ready) == _decisions_behind(position, record)
        )

    def _furthest_intact(self, readies: list[Ready]) -> Position | None:
        """The furthest position that the ranks hold, or can load from their nodes' memory."""
        memory = self._furthest_in_memory()
        positions = [self._furthest_live(readies), memory and memory.label.position]
        return max(filter(None, positions), key=_recency, default=None)

    def _furthest_in_memory(self) -> InMemory | None:
        phase = self._run_state.hello and self._run_state.hello.phase
        valid = [
            each
            for each in self.inventory.whole()
            if each.label.phase == phase and self._is_valid(each.label)
        ]
        # Of two at one step the salvage goes first, because more nodes hold its shards.
        valid.sort(key=lambda each: each.label.source)
        return max(valid, key=lambda each: _recency(each.label.position), default=None)

    def _furthest_live(self, readies: list[Ready]) -> Position | None:
        """The furthest position of which every shard has a holder."""
        held: dict[tuple[Position, int], set[int]] = collections.defaultdict(set)
        for ready in readies:
            if ready.position and self._is_valid(ready):
                held[ready.position, ready.shard.count].add(ready.shard.index)
        intact = [position for (position, count), indices in held.items() if len(indices) == count]
        return max(intact, key=_recency, default=None)

    def _checkpoint_to_resume(self) -> CheckpointRef | None:
        whole, run = self._run_state.whole_checkpoints, self._run_state.run
        if self._run_state.phase_record.checkpoints and not whole:
            which = (
                "the last checkpoint of a finished phase"
                if self._run_state.is_phase_finished
                else "every checkpoint"
            )
            raise OutlastError(
                f"{which} of {run.store.url} is damaged, so there is no whole one to resume from.\n"
                f"Nothing was deleted. See which files with: outlast verify {run.store.url}"
            )
        return whole[-1] if whole else None

    def _action(self, position: Position, all_hold_state: bool) -> str:
        run_state = self._run_state
        unsaved = not run_state.has_saved(position)
        if run_state.end_step is not None and position.step >= run_state.end_step:
            if (
                run_state.hello
                and run_state.hello.validates
                and not position.validated
                and position.step == run_state.end_step
                and run_state.saved_step is not None
            ):
                return "validate"
            # Sync before finishing, so that no rank exits while a peer still needs its state.
            return "save" if unsaved else "finish" if all_hold_state else "sync"
        # Save a best-scoring state before training on, because its weights cannot be saved later.
        if run_state.saved_step is None or (unsaved and run_state.is_among_best(position)):
            return "save"
        return (
            "save_incident"
            if run_state.incident and run_state.incident.step == position.step + 1
            else "train"
        )

    def _saves_due(self, uploading_step: int | None) -> tuple[int, ...]:
        run_state = self._run_state
        assert run_state.hello
        every, budget = run_state.hello.save_every, run_state.run.record.budget
        last = max(run_state.saved_step or 0, uploading_step or 0)
        regular = (last // every + 1) * every
        # Only a commit resets the fault budget, so when it runs low, save just past the faulting step.
        to_pass = set()
        if budget.restarts >= max(1, run_state.rules.max_restarts - 1):
            to_pass.add(budget.restart_step)
        if budget.ooms > 1 or budget.rollbacks > 1:
            to_pass.add(budget.step)
        return (regular, *sorted(step + 1 for step in to_pass if step >= last))


def _transfers(world_size: int, shards: int | None, holders: set[int]) -> Iterator[Transfer]:
    """If no rank holds a shard, the first that needs it loads it and sends it on."""
    ranks_of: dict[Shard, list[int]] = collections.defaultdict(list)
    for rank in range(world_size):
        ranks_of[Shard.of(rank, world_size, shards)].append(rank)
    for shard, ranks in ranks_of.items():
        source = next((rank for rank in ranks if rank in holders), ranks[0])
        if receivers := tuple(rank for rank in ranks if rank != source and rank not in holders):
            yield Transfer(shard, source, receivers)


def _recency(position: Position) -> tuple[tuple[int, int], int, bool]:
    return position.made_in, position.step, position.validated


def _decisions_behind(position: Position, known: Ready | Label | RunRecord) -> set[Span | Split]:
    skips = [skip for skip in known.skips if skip.start < position.cursor]
    return {*skips, *(split for split in known.splits if split.step <= position.step)}
