"""A Trainer's steps: computes the gradient, applies it, validates, and reports."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...ops.ipc.messages import Plan, Position, RankEvent
from ...ops.ipc.rank_progress import Phase
from ...ops.quantities import format_size
from ...ops.schema.stored import Row, Scores, Span
from ..common.containers import detached
from ..common.results import Step
from ..common.seeding import Purpose, derive, seed_all
from ..core.session import Session, StepContext
from ..core.workload import Workload
from ..data.batches import Batches, epoch_at, micro_size_for
from ..data.feed import Assignment, Feed, assignments
from ..data.target import Target
from ..debug.incident import describe_incident
from ..distributed.ddp_buckets import DdpBuckets
from ..distributed.foreign import refusing_collectives
from ..distributed.gradients import clip
from ..distributed.group import Group
from ..distributed.votes import StepVotes, combined
from ..features.ema import Averaging, Ema
from ..features.pretrained import Pretrained, load_pretrained, problems_of
from ..features.recovery import Recovery, SpikeDetector
from ..features.schedule import Optimization, Schedule, Scheduling
from ..features.validation import Validation
from ..logging.history import History
from ..logging.publisher import Logger
from ..runtime.link import Link
from ..state.attributes import Kind
from ..state.description import description_of
from ..state.marks import Builtin, Named, Stepped
from ..state.parts import saved_apart
from ..state.state import State
from ..step.forward import ForwardState
from ..step.hooks import Hooks
from ..step.stepper import Computation, Stepper, Update
from ..step.stopwatch import Stopwatch
from .validator import Validator

# Sending more than this to every rank at every step is worth a warning.
_HEAVY_BYTES = 16 * 1024**2


@dataclass(frozen=True, kw_only=True)
class Features:
    schedules: Sequence[Schedule]
    state: Mapping[str, Any]
    clip_norm: float | None
    ema: Ema | None
    validation: Validation | None
    recovery: Recovery
    pretrained: Pretrained | None
    loggers: Sequence[Logger]


class TrainerWorkload(Workload):
    defers_update = True

    def __init__(self, computation: Computation, data: Batches, features: Features, link: Link) -> None:
        model, optimizer = computation.model, computation.optimizer
        self._computation, self._data, self._features, self._link = computation, data, features, link
        self.device, self.strategy = computation.device, computation.strategy
        self.hooks = Hooks(model, optimizer)
        self.history = History(link, features.loggers, self.device)
        self.feed = Feed(data, computation.seed, self.device)
        self.warning = self.feed.stream and self.feed.stream.warning
        elsewhere = saved_apart({**features.state, "model": model, "optimizer": optimizer})
        self.scheduling = Scheduling(features.schedules, optimizer, elsewhere)
        self.validator = features.validation and Validator(
            features.validation, computation, data, features.ema, self.scheduling, link
        )
        self._warned_of: set[str] = set()
        self._stopwatch = Stopwatch()
        self._forward = ForwardState(model, features.state, self.strategy.may_write_parameters, self.device)
        self._stepper = Stepper(computation, self._forward, self.feed, link, self._stopwatch)
        self._optimization = Optimization(model, optimizer, self.scheduling)
        self._averaging = features.ema and Averaging(features.ema, model)
        self._spikes = SpikeDetector(features.recovery)
        self.ddp_buckets = DdpBuckets([model])
        extras = {
            "ema": self._averaging,
            "validation": self.validator,
            "precision": computation.precision,
            "spikes": self._spikes,
            "stream": self.feed.stream,
            "history": self.history,
            **description_of(model),
            **self.ddp_buckets.extras,
        }
        self.state = State(
            {
                "model": model,
                "optimizer": Stepped(optimizer),
                "optimization": Builtin(self._optimization),
                "state": Named(features.state),
            },
            {name: extra for name, extra in extras.items() if extra},
            modules_differ=False,
        )

    @property
    def can_overlap_snapshot(self) -> bool:
        return self.strategy.can_overlap_snapshot and not self.hooks.before_step

    def initialize(self) -> None:
        if pretrained := self._features.pretrained:
            loaded = load_pretrained(pretrained, self._computation.model, self._link)
            if self._averaging:
                self._averaging.load_state_dict(None)
            self.state.accept_infinities()
            if self._link.is_main:
                self._link.send(RankEvent("pretrained", 0, {"left_out": problems_of(loaded)}))

    def assignments(self, plan: Plan, target: Target, group: Group) -> Iterator[Assignment]:
        data, plan = self._data, self.strategy.mesh.data_plan(plan)
        if not data.has_micro_size and plan.world_size > 1 and data.size > 1:
            self._warn_once(
                "idle",
                plan.position.step,
                f"Batches has no micro_size, so one rank computes the whole batch and {plan.world_size - 1} "
                f"more only wait. Give it micro_size={micro_size_for(data, plan.world_size)}, and for a run "
                "that has begun, --accept-changes.",
            )
        self._forward.start()
        self._computation.strategy.begin_plan()
        self._stepper.trained.refresh()
        self.feed.follow(plan, target.end_cursor)
        return assignments(self._data, self._computation.seed, plan, target.end_cursor)

    def votes_before_step(self, last: StepVotes, stop: bool, group: Group) -> StepVotes:
        """The loop's body runs after the votes are exchanged, so `last` lacks its request to stop."""
        stop |= bool(self.validator and self.validator.should_stop_early)
        if self.strategy.can_abandon_step:
            return StepVotes(regroup=last.regroup, stop=stop)
        # Vote again, because a rank that starts a step alone would block in torch's collectives.
        return combined(
            group.gather(StepVotes(regroup=self._link.regroup_is_requested, stop=stop), StepVotes)
        )

    def is_validation_due(self, position: Position, skips: tuple[Span, ...]) -> bool:
        return bool(self.validator and self.validator.is_due(position, skips))

    def validate(
        self, position: Position, plan: Plan, group: Group, begin_update: Callable[[], None]
    ) -> tuple[dict[str, float], Scores]:
        assert self.validator
        self._forward.start()
        with self._forward.validating(is_alone=plan.world_size == 1), self._watching_collectives(plan):
            figures, scores = self.validator.validate(position, plan, group, begin_update)
        self.history.amend(position.step, {f"validation/{name}": value for name, value in figures.items()})
        return figures, scores

    def describe_incident(self, plan: Plan) -> Any:
        return describe_incident(self._data, self.feed, self._computation.seed, plan)

    def inject_nan(self) -> None:
        self._stepper.injects_nan = True

    def drop_attempt(self) -> None:
        self._stepper.trained.drop_gradients()
        self._stepper.sample = None
        self._stopwatch.take()

    def close(self) -> None:
        self.feed.close()
        if self.validator:
            self.validator.close()
        self.history.close()

    def run_step(self, session: Session, context: StepContext) -> Step:
        computation, stepper, plan, work = self._computation, self._stepper, context.plan, context.work
        epoch = epoch_at(self._data, work.batch.start)
        computation.strategy.before_step()
        viewers = self.hooks.wanting_batch(work.step) if plan.rank == 0 else []
        stepper.keeps_sample, versions = bool(viewers), stepper.versions()
        if self.hooks.before_step:
            seed_all(derive(computation.seed, Purpose.BEFORE_STEP, work.step), computation.device)
        with self.hooks.attempting(work.step), self._watching_collectives(plan):
            update = stepper.prepare(work, context.group, plan.careful, session.votes, versions)
            self._spikes.check(update.loss)
        session.begin_update()
        with self._stopwatch.timing("update"):
            grad_norm, rates = self._apply(update, work.step, epoch)
        self._check_state(update, work.step)
        row = self._row(work, plan, update, grad_norm, rates)
        figures = session.end_step(row, update.votes, update.compute_times)

        sample, stepper.sample = stepper.sample, None
        for viewer in viewers if sample else ():
            viewer(work.step, *detached(sample))
        replayed = work.step <= plan.furthest_step
        return Step(work.step, epoch, update.loss, update.metrics, replayed, grad_norm, rates, figures)

    def _watching_collectives(self, plan: Plan) -> contextlib.AbstractContextManager[None]:
        would_hang = plan.world_size > 1 and not self.strategy.needs_equal_passes
        return refusing_collectives(self._link) if would_hang else contextlib.nullcontext()

    def _apply(self, update: Update, step: int, epoch: int) -> tuple[float, tuple[float, ...]]:
        computation, features, trained = self._computation, self._features, self._stepper.trained
        self._link.progress.show(Phase.UPDATING)
        if self._stepper.has_computed:
            self._link.progress.show_warm()
        seed_all(derive(computation.seed, Purpose.UPDATE, step), computation.device)
        self._forward.apply(update.effects)
        if any(change.kind == Kind.PARAMETER for change in update.effects.first.values()):
            trained.refresh()
        self.feed.commit(update.marks)
        self.scheduling.enter_epoch(epoch)
        grad_norm = clip(trained.clipped(), features.clip_norm, update.norms)
        update.norms.clear()  # It holds the gradients.
        rates = tuple(
            float(group["lr"]) for group in computation.optimizer.param_groups if group.get("lr") is not None
        )
        computation.optimizer.step()
        self._optimization.updates = step
        self.scheduling.after_update()
        for hook in self.hooks.after_update:
            with torch.no_grad():
                hook(step)
        if self._averaging:
            self._averaging.update(step)
        computation.precision.accept(update.loss_scale)
        self._spikes.add(update.loss)
        trained.drop_gradients()
        if (
            (every := features.recovery.empty_cache_every)
            and step % every == 0
            and computation.device.type == "cuda"
        ):
            torch.cuda.empty_cache()
        return grad_norm, rates

    def _check_state(self, update: Update, step: int) -> None:
        for warning in self.state.check(step) + self._forward.take_warnings():
            self._warn_once(warning, step, warning)
        if update.sent_bytes > _HEAVY_BYTES:
            names = ", ".join([*update.effects.first, *update.effects.carried, *update.effects.extra][:3])
            self._warn_once(
                "heavy",
                step,
                f"the forward pass leaves {format_size(update.sent_bytes)} in the model, in {names}, and "
                "each step sends that to all ranks. If the next step does not need it, have the loss "
                "function set it to None.",
            )

    def _warn_once(self, topic: str, step: int, message: str) -> None:
        if topic not in self._warned_of:
            self._link.warn(message, step)
        self._warned_of.add(topic)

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
