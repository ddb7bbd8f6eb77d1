"""A Trainer's steps: bring in the gradient, apply it, validate, and report."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...ops.errors import UsageError
from ...ops.ipc.messages import Plan, RankEvent
from ...ops.ipc.rank_progress import Phase
from ...ops.schema.stored import Row
from ..common.containers import detached
from ..common.results import Step
from ..common.seeding import Purpose, derive, seed_all
from ..core.session import Session, Workload
from ..data.batches import Batches, epoch_at
from ..data.feed import Assignment, Feed, assignments
from ..data.target import Target
from ..debug.incident import describe_incident
from ..distributed.gradients import clip
from ..distributed.votes import StepVotes, combined
from ..distributed.wrappers import is_bound, reshard
from ..features.ema import Averaging, Ema
from ..features.pretrained import Pretrained, load_pretrained, problems_of
from ..features.recovery import Recovery, SpikeDetector
from ..features.schedule import Optimization, Schedule, Scheduling
from ..features.validation import Validation
from ..logging.history import History
from ..logging.publisher import Logger
from ..runtime.link import Link
from ..state.optimizers import parameters_of
from ..state.state import Named, State
from ..step.hooks import Hooks
from ..step.stepper import Computation, Stepper, Update
from ..step.stopwatch import Stopwatch
from .validator import Validator


@dataclass(frozen=True, kw_only=True)
class Features:
    schedule: Schedule | None
    state: Mapping[str, Any]
    clip_norm: float | None
    ema: Ema | None
    validation: Validation | None
    recovery: Recovery
    pretrained: Pretrained | None
    loggers: Sequence[Logger]


class TrainerWorkload(Workload):
    def __init__(self, computation: Computation, data: Batches, features: Features, link: Link) -> None:
        model, optimizer = computation.model, computation.optimizer
        self._computation, self._data, self._features, self._link = computation, data, features, link
        self.device, self.is_bound = computation.device, is_bound(model)
        self.hooks = Hooks(model, optimizer)
        self.history = History(link, features.loggers, self.device)
        self.feed = Feed(data, computation.seed, self.device)
        self.warning = self.feed.stream and self.feed.stream.warning
        self.scheduling = Scheduling(features.schedule, optimizer)
        self.validator = features.validation and Validator(
            features.validation, computation, data, features.ema, self.scheduling, link
        )
        self._group_count = len(optimizer.param_groups)
        self._stopwatch = Stopwatch()
        self._stepper = Stepper(computation, self.feed, link, self._stopwatch)
        self._optimization = Optimization(model, optimizer, self.scheduling)
        self._averaging = features.ema and Averaging(features.ema, model)
        self._spikes = SpikeDetector(features.recovery)
        extras = {
            "ema": self._averaging,
            "validation": self.validator,
            "precision": computation.precision,
            "spikes": self._spikes,
            "stream": self.feed.stream,
            "history": self.history,
        }
        self.state = State(
            {
                "model": model,
                "optimizer": optimizer,
                "optimization": self._optimization,
                "state": Named(features.state),
            },
            {name: extra for name, extra in extras.items() if extra},
        )

    @property
    def changes_state_in_updates_only(self) -> bool:
        return not (self.is_bound or self.hooks.before_step)

    def begin(self) -> None:
        if pretrained := self._features.pretrained:
            loaded = load_pretrained(pretrained, self._computation.model)
            if self._averaging:
                self._averaging.load_state_dict(None)
            self.state.accept_infinities()
            if self._link.is_main:
                self._link.send(RankEvent("pretrained", 0, {"left_out": problems_of(loaded)}))

    def steps(self, session: Session, plan: Plan, target: Target) -> Generator[Step, None, bool]:
        validator, done, votes = self.validator, plan.position.step, StepVotes()
        if validator and validator.is_due(plan.position, plan.skips):
            self.validate(session)
            return False
        session.saver.save_if_owed(plan.position)
        self.feed.follow(plan, target.end_cursor)
        for work in assignments(self._data, self._computation.seed, plan, target.end_cursor):
            stop = session.stop_is_requested
            if self.is_bound:  # No rank may start a step that another will not.
                own = StepVotes(regroup=self._link.regroup_is_requested, stop=stop)
                votes = combined(session.group.gather(own, StepVotes))
                stop = votes.stop
            if (
                stop
                or done == plan.end_step
                or target.excludes(work)
                or (validator and validator.has_lost_patience)
            ):
                break
            if votes.regroup:
                return False
            step, votes = self._step(session, plan, work)
            done = work.step
            yield step
            if step.validation is not None and not self.is_bound and not session.stop_is_requested:
                return False  # The coordinator decides whether these weights are among the best.
            if step.validation is not None and self.is_bound:
                return any(session.group.gather(session.stop_is_requested, bool))
        return True

    def validate(self, session: Session) -> dict[str, float]:
        assert self.validator and session.position and session.plan
        # One that only ends the loop steps no scheduler, or a later, larger target would notice.
        is_judged = self.validator.is_due(session.position, session.plan.skips)
        figures = self.validator.validate(session, self.is_bound, is_judged)
        assert session.position
        self.history.amend(
            session.position.step, {f"validation/{name}": value for name, value in figures.items()}
        )
        return figures

    def describe_incident(self, plan: Plan) -> Any:
        return describe_incident(self._data, self.feed, self._computation.seed, plan)

    def inject_nan(self) -> None:
        self._stepper.injects_nan = True

    def drop_attempt(self) -> None:
        self._stepper.drop_gradients()
        self._stepper.sample = None
        self._stopwatch.take()

    def close(self) -> None:
        self.feed.close()
        if self.validator:
            self.validator.close()
        self.history.close()

    def _step(self, session: Session, plan: Plan, work: Assignment) -> tuple[Step, StepVotes]:
        computation, stepper, epoch = self._computation, self._stepper, epoch_at(self._data, work.batch.start)
        session.attempt(work)
        if self.is_bound:
            reshard(computation.model)  # The loop's body may have run a forward pass.
        viewers = self.hooks.wanting_batch(work.step) if plan.rank == 0 else []
        stepper.keeps_sample, versions = bool(viewers), stepper.versions()
        if self.hooks.before_step:
            seed_all(derive(computation.seed, Purpose.BEFORE_STEP, work.step), computation.device)
        with self.hooks.attempting(work.step):
            update = stepper.prepare(
                work, session.group, plan.careful, lambda: session.votes(work.step), versions
            )
            self._spikes.check(update.loss)
        with session.changing_to(work), self._stopwatch.timing("update"):
            grad_norm, rates = self._apply(update, work.step, epoch)
        session.step_done(update.compute_times, self._row(work, plan, update, grad_norm, rates))

        assert session.position
        is_due = self.validator and self.validator.is_due(session.position, plan.skips)
        figures = self.validate(session) if is_due else None
        session.pass_boundary(update.loss, update.votes)
        sample, stepper.sample = stepper.sample, None
        for viewer in viewers if sample else ():
            viewer(work.step, *detached(sample))
        replayed = work.step <= plan.furthest_step
        return Step(
            work.step, epoch, update.loss, update.metrics, replayed, grad_norm, rates, figures
        ), update.votes

    def _apply(self, update: Update, step: int, epoch: int) -> tuple[float, tuple[float, ...]]:
        computation, features = self._computation, self._features
        self._link.progress.show(Phase.UPDATING)
        if self._stepper.has_computed:
            self._link.progress.show_warm()
        seed_all(derive(computation.seed, Purpose.UPDATE, step), computation.device)
        self._stepper.buffers.assign(update.buffers)
        self.feed.commit(update.marks)
        self.scheduling.enter_epoch(epoch)
        grad_norm = clip(parameters_of(computation.optimizer), features.clip_norm)
        rates = tuple(
            float(group["lr"]) for group in computation.optimizer.param_groups if group.get("lr") is not None
        )
        computation.optimizer.step()
        self._optimization.updates = step
        self.scheduling.after_update()
        for hook in self.hooks.after_update:
            with torch.no_grad():
                hook(step)
        if len(computation.optimizer.param_groups) != self._group_count:
            raise UsageError(
                "a parameter group was added during training, which a restarted script would not have.\n"
                "Give the optimizer all parameters at the start, and unfreeze them with requires_grad_()."
            )
        if self._averaging:
            self._averaging.update(step)
        computation.precision.accept(update.loss_scale)
        self._spikes.add(update.loss)
        self._stepper.drop_gradients()
        if (
            (every := features.recovery.empty_cache_every)
            and step % every == 0
            and computation.device.type == "cuda"
        ):
            torch.cuda.empty_cache()
        return grad_norm, rates

    def _row(
        self, work: Assignment, plan: Plan, update: Update, grad_norm: float, rates: tuple[float, ...]
    ) -> Row:
        return {
            "step": work.step,
            "epoch": epoch_at(self._data, work.batch.start),
            "loss": update.loss,
            **{f"train/{name}": value for name, value in update.metrics.items()},
            "grad_norm": grad_norm,
            **{f"lr/{number}": rate for number, rate in enumerate(rates)},
            "loss_scale": update.loss_scale if self._computation.precision.is_scaled else None,
            "samples": work.batch.end - work.batch.start,
            "world_size": plan.world_size,
            **{f"seconds/{phase}": round(seconds, 6) for phase, seconds in self._stopwatch.take().items()},
        }
