"""A rank's side of recovery, as calls that any training loop can make.

session.open(make_hello, target)
while context := session.begin_step():
    try:
        row, votes = train(context)
        session.end_step(row, votes)
    except Exception as error:
        session.fail(error)
session.close(None)
"""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace

from ...ops.ipc.drill_channel import drill_channel
from ...ops.ipc.messages import ComputeTime, Hello, Plan, Position, Ready, StepDone
from ...ops.ipc.rank_progress import Phase
from ...ops.quantities import parse_count
from ...ops.schema.stored import Row
from ..checkpoint.cadence import Cadence
from ..checkpoint.overlap import Overlap
from ..checkpoint.saver import Saver
from ..checkpoint.snapshot import Poisoned, Snapshotter
from ..common.torch_private import default_group_was_used
from ..data.feed import Assignment
from ..data.target import Target
from ..debug.drill_reporter import DrillReporter
from ..debug.incident import memory_report
from ..distributed.backend import await_disposals
from ..distributed.group import Group
from ..distributed.votes import StepVotes
from ..runtime.link import Link
from ..runtime.solo import setting
from ..runtime.startup import end_lazy_start, renew_default_group, require_gpus
from ..step.stepper import ChangedInForward, NotFinite
from .faults import Attempt, Outcome, drop_tracebacks, outcome_of
from .local_state import LocalState, position_after
from .phases import note_finished, with_phase
from .workload import Workload


@dataclass(frozen=True)
class StepContext:
    work: Assignment
    plan: Plan
    # For the collective in which the ranks combine their votes.
    group: Group
    # True for the first step under a plan. The state, the data position and the ranks may all have changed,
    # so a framework must rewind its counters and its loader to `work`.
    restored: bool
    # True if, besides, the state was read from a checkpoint or from memory.
    reloaded: bool

    @property
    def step(self) -> int:
        return self.work.step


@dataclass
class _Generation:
    """What a rank keeps while it carries out one plan."""

    plan: Plan
    group: Group
    saver: Saver
    assignments: Iterator[Assignment] | None = None
    # The current or last step, and the combined votes of the last finished step.
    work: Assignment | None = None
    votes: StepVotes = StepVotes()  # noqa: RUF009
    has_validated: bool = False


class Session:
    """Carries out a plan until something ends it, reports Ready, and takes the next plan."""

    def __init__(self, workload: Workload, link: Link) -> None:
        self.plan: Plan | None = None
        self._workload, self._link = workload, link
        self._local = LocalState(workload, link)
        self._snapshotter = Snapshotter(
            workload.state, link, workload.device, workload.strategy.buffers_differ
        )
        self._overlap = Overlap(workload.state)
        self._group: Group | None = None
        # While a plan runs, `_generation` is set. Between plans, `_ready` is. After the last, neither is.
        self._generation: _Generation | None = None
        self._ready: Ready | None = None
        self._has_failed = False
        self._attempted: Assignment | None = None
        # The step after which this rank has been asked to stop. A rollback may go back before it.
        self._stop_after: int | None = None
        self._in_loop = contextlib.ExitStack()

    def open(self, make_hello: Callable[[], Hello], target: Target) -> None:
        """Enters a training loop. Call `close` afterwards, even if this raises."""
        workload, link, strategy = self._workload, self._link, self._workload.strategy
        end_lazy_start()
        workload.state.enter_loop()
        self._in_loop.enter_context(link.handling_signals())
        # A replacement rank cannot rerun an earlier loop, or the script's own collectives, on its own.
        hello = _with_save_every(make_hello())
        if not workload.owns_loop:
            hello = with_phase(hello, workload.state, self._local.position, link)
        needs_peers = self.plan is not None or hello.loop > 0 or default_group_was_used()
        restart_together = needs_peers or not strategy.can_start_alone
        link.can_abandon_step, link.phase = strategy.can_abandon_step, hello.phase
        self._in_loop.enter_context(self._local.in_loop(restart_together))
        self._hello = hello = replace(
            hello,
            restart_together=restart_together,
            salvages=self._local.salvager is not None,
            can_abandon_step=strategy.can_abandon_step,
            shards=strategy.shards,
            mesh=strategy.mesh.shape,
            device=workload.device.type,
            gpus=require_gpus(),
        )
        link.send(hello)
        workload.history.settings = hello.identity | hello.settings
        drill = drill_channel()
        self._drill = drill and DrillReporter(drill, hello, strategy, workload.state, link.progress)
        self._target, self._save_every, self._stop_after = target, hello.save_every, None
        self._end_generation(Outcome())

    def begin_step(self) -> StepContext | None:
        """Follows plans and restores until a step is due. None once training has finished and is saved.

        Raises SystemExit if the rank is told to exit.
        """
        while self._generation or self._ready:
            plan = self._ready and self._await_plan(self._ready)
            try:
                if plan:
                    self._carry_out(plan)
                if self._generation and (context := self._next_step(self._generation)):
                    return context
            except Exception as error:
                self.fail(error)
        return None

    def votes(self) -> StepVotes:
        """This rank's votes, after the last backward pass. `end_step` takes those of all ranks, combined."""
        link, generation = self._link, self._generation
        assert generation and generation.work
        is_busy = generation.saver.before_update(generation.work.step)
        own = (is_busy, link.save_is_requested, link.regroup_is_requested, self._stop_is_requested)
        snapshots = self._local.snapshots
        return StepVotes(*own, snapshots.is_busy(), snapshots.is_early()) if snapshots else StepVotes(*own)

    def exchange(self, value: Any, kind: Any) -> list[Any]:
        """All-gathers the step's report: before `begin_update` if the workload defers that, else after."""
        generation, point = self._generation, self._local.restart_point
        assert generation and generation.work
        self._link.progress.show(Phase.EXCHANGING)
        if not point:
            return generation.group.gather(value, kind)
        if not self._workload.defers_update:
            self._local.keep(position_after(generation.plan, generation.work))
        return point.exchange(value, kind, is_after_keep=not self._workload.defers_update)

    def begin_update(self) -> None:
        """Until this call, a fault leaves the state of the last step usable."""
        if self._local.restart_point and not self._workload.defers_update:
            self._local.restart_point.before_update()
            self._local.restart_point.exchange_extra(is_after_keep=False)
        self._local.invalidate()
        self._workload.ddp_buckets.accept()

    def end_step(
        self, row: Row, votes: StepVotes, compute_times: tuple[ComputeTime, ...] = ()
    ) -> dict[str, float] | None:
        """Advances the position, then validates and takes a snapshot if due. Returns validation metrics."""
        workload, link, generation = self._workload, self._link, self._generation
        assert generation and generation.work
        plan, saver, generation.votes = generation.plan, generation.saver, votes
        workload.ddp_buckets.accept()  # A second network's pass may follow the first one's update.
        position = self._local.mark_updated(plan, generation.work)
        self._local.end_step()  # Before any collective, in which a peer may be lost.
        if plan.careful and (poisoned := self._local.poisoned(generation.group)):
            raise Poisoned(poisoned)
        recorded, stall_s, snapshots = workload.history.add(row), saver.take_stall_s(), self._local.snapshots
        if plan.rank == 0:
            link.send(
                StepDone(position.step, recorded, compute_times, stall_s, snapshots and snapshots.newest)
            )
        self._snapshotter.prepare(plan)
        figures = self._validate(generation) if workload.is_validation_due(position, plan.skips) else None
        if snapshots:
            snapshots.after_step(plan, self._position, votes)
        saver.after_step(self._position, votes)
        link.progress.show(Phase.LOOP_BODY)
        if self._drill and plan.rank == 0 and self._drill.show(plan, position.step, row.get("loss")):
            workload.inject_nan()
        return figures

    def settle(self) -> None:
        """Makes what has happened since `end_step`, such as an evaluation, part of the last step.

        Call it on all ranks, before the next step has changed anything. It waits for them.
        """
        assert self._generation
        self.exchange(None, None)
        self._local.mark_validated(self._generation.plan, self._position, self._position.scores)

    def rewind(self) -> bool:
        """Undoes all that has happened since `end_step`. False if the weights have changed since."""
        return bool(self._local.restart_point and self._local.restart_point.put_back())

    @property
    def is_intact(self) -> bool:
        return bool(self._local.restart_point and self._local.restart_point.is_intact())

    def finish(self) -> None:
        """Ends the loop in place of the step that has begun. Call it on all ranks."""
        self.settle()
        self._end_generation(Outcome(self._position.step), finished=True)

    def fail(self, error: Exception) -> None:
        """Reports a fault that the next `begin_step` recovers from, or raises the error again."""
        local, workload, progress, plan = self._local, self._workload, self._link.progress, self.plan
        assert plan
        if workload.rewinds:
            local.rewind(self._group if isinstance(error, NotFinite) else None)
        # A pass that is cut short leaves DDP and FSDP2 in a state that gives wrong gradients later.
        is_in_pass = workload.strategy.has_wrappers and progress.phase in (Phase.WARMING_UP, Phase.COMPUTING)
        attempt = Attempt(
            rank=plan.rank,
            step=progress.step,
            phase=progress.phase,
            position=local.position,
            batch=self._attempted and self._attempted.batch,
            applied=local.applied,
            can_survive_oom=workload.strategy.can_abandon_step or (plan.world_size == 1 and not is_in_pass),
            memory_report=functools.partial(memory_report, workload.state, workload.device),
        )
        # A NaN in the loss may only be the first sign of one in the state.
        is_suspect = isinstance(error, NotFinite | ChangedInForward) and local.position
        poisoned = local.poisoned(self._group) if is_suspect and self._group else None
        if not (outcome := outcome_of(Poisoned(poisoned) if poisoned else error, attempt)):
            raise error
        if not outcome.keeps_state or (outcome.fault and outcome.fault.kind == "poisoned"):
            local.invalidate()
        self._has_failed = True
        drop_tracebacks(error)
        self._end_generation(outcome)

    def close(self, error: BaseException | None) -> None:
        """Leaves the loop. `error` is what ended it, unless it ran to its end."""
        was_in_plan = self._generation is not None
        self._drop_generation()
        self._ready = None
        if error and was_in_plan and self._local.salvager:
            self._local.salvager.salvage()
        self._in_loop.close()
        if error:
            self._link.progress.show_left_loop()
        else:
            self._link.progress.show(Phase.AFTER_LOOP)
        self._workload.close()
        if self._group:
            self._group.close()
        self._group = None
        await_disposals(timeout_s=5)
        self._link.leave(error)

    def request_stop(self) -> None:
        """Ends the loop on all ranks after the current step."""
        self._stop_after = self._link.progress.step

    @property
    def _stop_is_requested(self) -> bool:
        return self._stop_after is not None and self._link.progress.step >= self._stop_after

    @property
    def _position(self) -> Position:
        assert self._local.position
        return self._local.position

    def _await_plan(self, ready: Ready) -> Plan | None:
        """None if the loop is over."""
        self._ready, progress = None, self._link.progress
        # Freed here, because in `fail` the error's traceback still holds the failed step's tensors.
        was_out_of_memory = bool(ready.fault and ready.fault.kind == "oom")
        if self._has_failed:
            self._has_failed = False
            self._workload.drop_attempt()
        if was_out_of_memory:
            gc.collect()
        plan = self._link.next_plan(ready)
        if self._group and not plan.keep_group:
            self._group.close()
            self._group = None
        # It waits for the device, so a collective that is stuck there must have been aborted.
        if was_out_of_memory and self._workload.device.type == "cuda":
            torch.cuda.empty_cache()
        if plan.action == "exit":
            progress.show(Phase.AFTER_LOOP)
            raise SystemExit(plan.exit_code)
        self.plan = plan
        if plan.action != "finish":
            return plan
        note_finished(self._hello, self._workload.state, self._link)
        progress.show(Phase.AFTER_LOOP)
        if plan.stale_default_group:
            progress.show(Phase.EXCHANGING)
            renew_default_group(plan)
        return None

    def _carry_out(self, plan: Plan) -> None:
        """Gets the plan's state and does its action. The generation continues only if that is to train."""
        workload, position = self._workload, plan.position
        self._generation = generation = self._join(plan)
        action = "train" if workload.owns_loop and plan.action == "validate" else plan.action
        is_training = action == "train"
        if action == "validate" or (is_training and workload.is_validation_due(position, plan.skips)):
            self._validate(generation)
        elif is_training:
            generation.saver.save_if_owed(position)
            generation.assignments = workload.assignments(plan, self._target, generation.group)
            workload.ddp_buckets.begin_training()
            self._local.begin_training(plan, generation.group)
            return
        elif plan.action != "sync":
            incident = workload.describe_incident(plan) if plan.action == "save_incident" else None
            generation.saver.save(position, incident)
        self._end_generation(Outcome(position.step))

    def _join(self, plan: Plan) -> _Generation:
        workload, link = self._workload, self._link
        link.progress.show(Phase.RESTORING, plan.position.step)
        self._group = self._group or Group(plan, workload.device, link)
        self._local.catch_up(plan, self._group)
        workload.history.follow(plan)
        if workload.warning:
            link.warn(workload.warning)
        workload.warning = None
        overlap = self._overlap if workload.can_overlap_snapshot else None
        cadence, shard_group = Cadence(plan, self._save_every, link), self._local.shard_group(self._group)
        saver = Saver(self._snapshotter, overlap, cadence, plan, shard_group, link)
        return _Generation(plan, self._group, saver)

    def _next_step(self, generation: _Generation) -> StepContext | None:
        """Returns the next step, or ends the generation if it has none left."""
        workload, plan, group = self._workload, generation.plan, generation.group
        done, stop = self._position.step, self._stop_is_requested
        if generation.has_validated:  # The coordinator decides whether these weights are among the best.
            stop = stop if workload.strategy.can_abandon_step else any(group.gather(stop, bool))
            return self._end_generation(Outcome(done), finished=stop)
        assert generation.assignments
        if not (work := next(generation.assignments, None)):
            return self._end_generation(Outcome(done), finished=True)
        votes = workload.votes_before_step(generation.votes, stop, group)
        has_ended = done == plan.end_step and not workload.owns_loop
        finished = votes.stop or has_ended or self._target.excludes(work)
        if finished or votes.regroup:
            return self._end_generation(Outcome(done), finished)
        self._link.progress.show(Phase.LOADING, work.step)
        self._link.check()
        generation.saver.before_step()
        restored = generation.work is None
        generation.work = self._attempted = work
        self._local.begin_step()
        return StepContext(work, plan, group, restored, self._local.take_reloaded())

    def _validate(self, generation: _Generation) -> dict[str, float]:
        before, plan = self._position, generation.plan
        figures, scores = self._workload.validate(before, plan, generation.group, self._local.invalidate)
        self._local.mark_validated(plan, before, scores)
        generation.has_validated = True
        return figures

    def _end_generation(self, outcome: Outcome, finished: bool = False) -> None:
        mark = self._group.mark if self._group else None
        if self._group and mark is None and outcome.closes_group:
            self._group.interrupt()
        ready = self._local.ready(outcome.served_step)
        self._ready = replace(ready, group_mark=mark, fault=outcome.fault, finished=finished)
        self._drop_generation()

    def _drop_generation(self) -> None:
        self._generation = None
        self._snapshotter.abandon()
        self._overlap.abandon_step()


def _with_save_every(hello: Hello) -> Hello:
    """`--save-every` overrides the script."""
    if (every := setting("SAVE_EVERY", lambda text: parse_count(text, 1), None)) is None:
        return hello
    return replace(hello, save_every=every, settings=hello.settings | {"save_every": str(every)})
