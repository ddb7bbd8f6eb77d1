"""A rank's state machine: carry out a plan until something ends it, say Ready, and take the next."""

import contextlib
import gc
import traceback
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from typing import Any

import torch
from msgspec.structs import replace

from ...ops.errors import is_out_of_memory
from ...ops.ipc.messages import ComputeTime, Fault, Plan, Position, RankEvent, Ready, StepDone
from ...ops.ipc.rank_progress import Phase
from ...ops.schema.stored import Row, Scores, Span
from ...storage.checkpoint.manifest import Damaged
from ..checkpoint.cadence import Cadence
from ..checkpoint.overlap import Overlap
from ..checkpoint.restoring import restore, share_first_state
from ..checkpoint.saver import Saver
from ..checkpoint.snapshot import Poisoned, Snapshotter
from ..checkpoint.transfer import receive_state, send_state
from ..data.feed import Assignment
from ..data.target import Target
from ..debug.drill_reporter import DrillReporter
from ..debug.incident import memory_report
from ..distributed.backend import await_disposals
from ..distributed.group import CollectiveTimeout, Group, PeerLost
from ..distributed.votes import StepVotes
from ..features.recovery import Spike
from ..logging.history import History
from ..runtime.link import Abandoned, Link
from ..runtime.startup import renew_default_group
from ..state.state import State
from ..step.stepper import ChangedInForward, NotFinite

_SPLITTING_HELPS = (Phase.WARMING_UP, Phase.LOADING, Phase.COMPUTING)


class Workload(ABC):
    """What is done between two plans: a Trainer's steps, or those of a loop of the user's own."""

    state: State
    history: History
    device: torch.device
    # The ranks share collectives that none can walk away from.
    is_bound: bool
    buffers_differ = False
    # Announced once, by the main rank.
    warning: str | None = None

    @property
    def changes_state_in_updates_only(self) -> bool:
        return False

    @abstractmethod
    def steps(self, session: "Session", plan: Plan, target: Target) -> Generator[Any, None, bool]:
        """Returns whether the loop has come to its end."""

    @abstractmethod
    def inject_nan(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def begin(self) -> None:  # noqa: B027
        """Makes the state of step 0."""

    def validate(self, session: "Session") -> Any:
        raise NotImplementedError

    def describe_incident(self, plan: Plan) -> Any:
        raise NotImplementedError

    def drop_attempt(self) -> None:  # noqa: B027
        """Frees what a failed step has left."""


class Session:
    group: Group
    saver: Saver

    def __init__(self, work: Workload, save_every: int, link: Link) -> None:
        self.plan: Plan | None = None
        # None while this rank has no state, or is part-way through changing it.
        self.position: Position | None = None
        # The step after which this rank has been asked to stop. A rollback may go back before it.
        self._stop_after: int | None = None
        self._work, self._save_every, self._link = work, save_every, link
        self._snapshotter = Snapshotter(work.state, link, work.device, work.buffers_differ)
        self._overlap = Overlap(work.state)
        self._group: Group | None = None
        self._drill: DrillReporter | None = None
        # The last plan that this rank caught up with.
        self._followed: Plan | None = None
        self._attempted: Span | None = None
        self._applied: Span | None = None

    def run(self, target: Target, drill: DrillReporter | None) -> Iterator[Any]:
        """Returns when training has finished and is saved. Raises SystemExit when told to stop."""
        self._stop_after, self._drill = None, drill
        self._link.is_bound = self._work.is_bound
        ready = self._ready()
        while True:
            plan = self._link.next_plan(ready)
            if plan.action == "exit":
                self._link.progress.show(Phase.AFTER_LOOP)
                raise SystemExit(plan.exit_code)
            self.plan = plan
            if plan.action == "finish":
                break
            try:
                ready = yield from self._carry_out(plan, target)
                continue
            except Exception as error:
                ready = self._ready_after(error, plan)
            finally:
                self._snapshotter.abandon()
                self._overlap.abandon_step()
            # Only here, past the handler, is the failed step's traceback gone, and its tensors with it.
            self._work.drop_attempt()
            if ready.fault and ready.fault.kind == "oom":
                gc.collect()
                if self._work.device.type == "cuda":
                    torch.cuda.empty_cache()
        self._link.progress.show(Phase.AFTER_LOOP)
        if plan.stale_default_group:
            self._link.progress.show(Phase.EXCHANGING)
            renew_default_group(plan)

    def close(self) -> None:
        self._work.close()
        if self._group:
            self._group.close()
        self._group = None
        await_disposals(timeout_s=5)

    @property
    def stop_is_requested(self) -> bool:
        return self._stop_after is not None and self._link.progress.step >= self._stop_after

    def request_stop(self) -> None:
        self._stop_after = self._link.progress.step

    def votes(self, step: int) -> StepVotes:
        """After the last backward pass."""
        link = self._link
        return StepVotes(self.saver.before_update(step), link.save_is_requested, link.regroup_is_requested)

    def attempt(self, work: Assignment) -> None:
        self._link.progress.show(Phase.LOADING, work.step)
        self._link.check()
        self.saver.before_step()
        self._attempted = work.batch

    @contextlib.contextmanager
    def changing_to(self, work: Assignment) -> Iterator[None]:
        """Inside, the rank is dirty, and stays so after an error."""
        assert self.plan
        self.position = None
        yield
        self.position = Position(self.plan.position.timeline, work.step, work.batch.end, self._made_in)
        self._applied = work.batch

    def mark_validated(self, before: Position, scores: Scores) -> None:
        self.position = replace(before, made_in=self._made_in, validated=True, scores=scores)

    def step_done(self, compute_times: tuple[ComputeTime, ...], row: Row) -> None:
        plan, position = self.plan, self.position
        assert plan and position
        if plan.careful and (poisoned := self._poisoned()):
            raise Poisoned(poisoned)
        row, stall_s = self._work.history.add(row), self.saver.take_stall_s()
        if plan.rank == 0:
            self._link.send(StepDone(position.step, row, compute_times, stall_s))
        self._snapshotter.prepare(plan)

    def pass_boundary(self, loss: float | None, votes: StepVotes) -> None:
        """After a step and its validation: saves if that is due."""
        plan, position = self.plan, self.position
        assert plan and position
        self.saver.after_step(position, votes)
        self._link.progress.show(Phase.LOOP_BODY)
        if self._drill and plan.rank == 0 and self._drill.show(plan, position.step, loss):
            self._work.inject_nan()

    @property
    def _made_in(self) -> tuple[int, int]:
        assert self.plan
        return self.plan.term, self.plan.generation

    @property
    def _bound_group(self) -> Group | None:
        return self.group if self._work.is_bound else None

    def _carry_out(self, plan: Plan, target: Target) -> Generator[Any, None, Ready]:
        self._link.progress.show(Phase.RESTORING, plan.position.step)
        if not plan.keep_group or self._group is None:
            if self._group:
                self._group.close()
            self.group = self._group = Group(plan, self._work.device, self._link)
        self._catch_up(plan)
        self._work.history.follow(plan)
        if self._work.warning and plan.rank == 0:
            self._link.send(RankEvent("warning", plan.position.step, {"message": self._work.warning}))
        self._work.warning, finished = None, False
        cadence = Cadence(plan, self._save_every, self._link)
        overlap = self._overlap if self._work.changes_state_in_updates_only else None
        self.saver = Saver(self._snapshotter, overlap, cadence, plan, self._bound_group, self._link)
        if plan.action == "train":
            finished = yield from self._work.steps(self, plan, target)
            self._stop_after = None if finished else self._stop_after
        elif plan.action == "validate":
            self._work.validate(self)
        elif plan.action != "sync":
            incident = self._work.describe_incident(plan) if plan.action == "save_incident" else None
            self.saver.save(plan.position, incident)
        assert self.position
        return self._ready(self.position.step, finished=finished)

    def _catch_up(self, plan: Plan) -> None:
        """The state that this rank holds stays good until all of the new one has arrived."""
        work = self._work
        is_origin = (work.is_bound or plan.rank == plan.source) and (
            plan.checkpoint or self.position != plan.position
        )
        if is_origin:
            self.position = self._applied = None
            if plan.checkpoint:
                restore(work.state, plan, self._link, self._bound_group)
            else:
                work.begin()
                if work.is_bound:
                    share_first_state(work.state, self.group)
        if work.is_bound or not plan.receivers:
            pass
        elif plan.rank == plan.source:
            self.position, self._followed = plan.position, plan
            send_state(self.group, work.state)
        elif saved := receive_state(self.group, plan.source, keep=plan.rank in plan.receivers):
            self.position = self._applied = None
            work.state.load(saved)
        self.position, self._followed = plan.position, plan

    def _poisoned(self) -> list[str]:
        own = self._work.state.poisoned()
        by_rank = self.group.gather(own, list[str]) if self._work.is_bound else [own]
        return list(dict.fromkeys(name for names in by_rank for name in names))

    def _ready(
        self,
        served_step: int = -1,
        fault: Fault | None = None,
        finished: bool = False,
        hangs_up: bool = True,
    ) -> Ready:
        mark, followed = self._group.mark if self._group else None, self._followed
        if self._group and mark is None and hangs_up:
            self._group.close()
        return Ready(
            position=self.position,
            served_step=served_step,
            group_mark=mark,
            fault=fault,
            finished=finished,
            skips=followed.skips if followed else (),
            splits=followed.splits if followed else (),
            needs_ranks=followed.world_size if followed and self._work.is_bound else 1,
        )

    def _ready_after(self, error: Exception, plan: Plan) -> Ready:
        """Raises the error again if it is not one that a rank recovers from in place."""
        progress = self._link.progress
        step, phase = progress.step, progress.phase
        # Peers cannot finish a state transfer or a validation without this rank, whatever state it holds.
        is_needed = phase in (Phase.RESTORING, Phase.VALIDATING)
        done = self.position.step if self.position and not is_needed else -1

        def fault(kind: Any, message: Any = error, step: int = step, **details: Any) -> Fault:
            return Fault(kind=kind, step=step, message=str(message), **details)

        # A NaN in the loss may only be the first sign of one in the state.
        if (
            isinstance(error, NotFinite | ChangedInForward)
            and self.position
            and (poisoned := self._poisoned())
        ):
            error = Poisoned(poisoned)
        match error:
            case CollectiveTimeout():  # If it hung up now, a peer might report that as a fault first.
                return self._ready(done, hangs_up=False)
            case Abandoned():
                return self._ready(done)
            case PeerLost():
                return self._ready(fault=fault("peer", f"a collective failed: {error}", rank=plan.rank))
            case Damaged():
                return self._ready(fault=fault("damaged"))
            case NotFinite() if self.position:
                return self._ready(step, fault("nan", batch=self._attempted, suspects=error.suspects))
            case NotFinite():  # A loop of the user's own has applied the step already.
                return self._ready(step, fault("poisoned", batch=self._attempted))
            case Spike():
                assert self._attempted
                # The update before it is as likely to be the cause as its own batch.
                batch = self._attempted
                window, self.position = Span(max(0, 2 * batch.start - batch.end), batch.end), None
                return self._ready(step, fault("spike", batch=window))
            case Poisoned():
                self.position = None
                return self._ready(
                    done, fault("poisoned", error, done, batch=self._applied or self._attempted)
                )
        if not is_out_of_memory(error) or (self._work.is_bound and plan.world_size > 1):
            raise error
        out_of_memory = fault(
            "oom",
            f"rank {plan.rank} ran out of memory while {phase.activity}: {str(error) or repr(error)}",
            rank=plan.rank,
            split_from=step if phase in _SPLITTING_HELPS and self._attempted and step > done >= 0 else None,
            traceback="".join(traceback.format_exception(error)),
            report=memory_report(self._work.state, self._work.device),
        )
        # Once the exchange is over, the peers can finish the step and hand it on.
        return self._ready(step if phase is Phase.UPDATING else done, out_of_memory)
