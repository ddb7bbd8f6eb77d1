"""The first half of a step: computes, sums and checks the gradients, without changing any state."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import torch

from ...ops.errors import UsageError
from ...ops.ipc.messages import ComputeTime
from ...ops.ipc.rank_progress import Phase
from ..common.results import unpack
from ..common.seeding import Purpose, derive, seed_all
from ..common.tensors import numbers_in
from ..common.torch_private import version_of
from ..data.feed import Assignment, Feed
from ..data.streams import Mark
from ..distributed.buffers import Notice, from_first_rank, notice_of
from ..distributed.group import Group
from ..distributed.reducers import Reducer, SentTooEarly, Summary
from ..distributed.strategy import ModelStrategy
from ..distributed.votes import StepVotes, combined
from ..runtime.link import Link
from .forward import Effects, ForwardState
from .precision import Precision
from .stopwatch import DeviceTimer, Stopwatch
from .trained import Trained

LossFunction = Callable[[Any, Any], Any]
Versions = list[tuple[torch.Tensor, int]]


class NotFinite(Exception):
    """Every rank raises this at the same step."""

    def __init__(self, message: str, suspects: tuple[int, ...]) -> None:
        super().__init__(message)
        self.suspects = suspects


class ChangedInForward(UsageError):
    pass


class _Pass(NamedTuple):
    """A _Leaf whose numbers are still on the device."""

    start: int
    loss: torch.Tensor
    weight: float
    metrics: dict[str, Any]
    gradient_is_finite: bool


class _Leaf(msgspec.Struct, array_like=True):
    start: int
    loss: float
    weight: float
    metrics: dict[str, float]
    gradient_is_finite: bool


class _Report(msgspec.Struct, array_like=True):
    """The step report, which each rank sends to all others before the update."""

    leaves: list[_Leaf]
    gradients: Summary
    votes: StepVotes
    compute_time: ComputeTime
    marks: list[Mark]
    effects: Notice


@dataclass
class Update:
    """A step that all ranks have accepted, ready to be applied. Its gradients are on the parameters."""

    loss: float
    metrics: dict[str, float]
    # Those of some gradients.
    norms: dict[torch.Tensor, float]
    effects: Effects
    # The size of the effects other than buffers, if they were sent to other ranks.
    sent_bytes: int
    loss_scale: float
    votes: StepVotes
    compute_times: tuple[ComputeTime, ...]
    marks: list[Mark]


@dataclass(frozen=True, kw_only=True)
class Computation:
    """What a step computes."""

    model: torch.nn.Module
    optimizer: Any
    loss: LossFunction
    precision: Precision
    exact: bool
    strategy: ModelStrategy
    seed: int
    device: torch.device


class Stepper:
    def __init__(
        self, computation: Computation, forward: ForwardState, feed: Feed, link: Link, stopwatch: Stopwatch
    ) -> None:
        self._computation, self._feed, self._link, self._stopwatch = computation, feed, link, stopwatch
        self._forward_state = forward
        # Set by `outlast drill`, to make the next loss NaN.
        self.injects_nan = False
        # If set, the first micro-batch and its outputs are kept in `sample`.
        self.keeps_sample = False
        self.sample: tuple[Any, Any] | None = None
        self.trained = Trained(computation.model, computation.optimizer)
        self._strategy = computation.strategy
        self._sizes_seen: set[int] = set()
        # What the last step's sum was multiplied by. If that is 1, its norms were read with its losses.
        self._last_factor = 1.0
        self._reports = msgspec.msgpack.Decoder(_Report)

    @property
    def has_computed(self) -> bool:
        return bool(self._sizes_seen)

    def versions(self) -> Versions:
        return [(parameter, version_of(parameter)) for parameter in self.trained.all]

    def prepare(
        self,
        work: Assignment,
        group: Group,
        careful: bool,
        votes: Callable[[], StepVotes],
        versions: Versions,
    ) -> Update:
        """`versions` are those of the parameters at the start of the step."""
        scale = self._computation.precision.scale
        while True:
            try:
                update, leaves = self._attempt(work, group, careful, votes, versions, scale)
            except SentTooEarly:
                continue
            if update:
                return update
            bad_loss = [leaf for leaf in leaves if not math.isfinite(leaf.loss)]
            if bad_loss or not (scale := self._computation.precision.after_overflow(scale)):
                suspects = bad_loss or [leaf for leaf in leaves if not leaf.gradient_is_finite]
                message = (
                    f"the loss is {bad_loss[0].loss}"
                    if bad_loss
                    else "the loss is finite but a gradient is not"
                )
                raise NotFinite(message, tuple(dict.fromkeys(leaf.start for leaf in suspects)))

    def _attempt(
        self,
        work: Assignment,
        group: Group,
        careful: bool,
        votes: Callable[[], StepVotes],
        versions: Versions,
        scale: float,
    ) -> tuple[Update | None, list[_Leaf]]:
        strategy, mesh = self._strategy, self._strategy.mesh
        reducer = strategy.reducer(self.trained.summed(), group, len(work.micro_batches))
        self.trained.drop_gradients()
        timer = DeviceTimer(self._computation.device)
        try:
            with self._forward_state.attempt() as effects:
                passes = self._compute(work, reducer, careful, scale, mesh.data_size(group.world_size))
        except RuntimeError:
            self._require_unchanged(versions)
            raise
        self._require_unchanged(versions)
        if self.trained.refresh_if_regrouped():
            raise UsageError(
                "the forward pass added parameters to the optimizer, which only some ranks would do.\n"
                "Add them in an after_update hook instead."
            )
        timer.stop()
        changes = effects.packed() if group.rank == 0 and group.world_size > 1 else b""
        notice = notice_of(group, effects.buffers, changes)
        with self._exchanging():
            norms = reducer.finish(expects_scale=self._last_factor != 1)
        leaves, norms = _read(passes, norms)
        own = [work.micro_batches[leaf] for leaf in work.own]
        timed_samples = sum(span.end - span.start for span in own) if strategy.can_time_compute else 0
        compute_time, summary = ComputeTime(timed_samples, timer.seconds()), reducer.summary(norms)
        report = _Report(leaves, summary, votes(), compute_time, self._feed.take_marks(), notice)
        with self._exchanging():
            reports = [
                self._reports.decode(data) for data in group.gather_messages(msgspec.msgpack.encode(report))
            ]
            counted = mesh.one_per_share(reports)
            leaves = [leaf for report in counted for leaf in report.leaves]
            weight, samples = math.fsum(leaf.weight for leaf in leaves), work.batch.end - work.batch.start
            self._last_factor = factor = (samples / weight if weight else 1) / scale
            is_finite = reducer.complete([report.gradients for report in reports], factor)
            buffers, changes = from_first_rank(group, effects.buffers, changes, [r.effects for r in reports])
        all_leaves = [leaf for report in reports for leaf in report.leaves]
        if not (is_finite and all(math.isfinite(each.loss) for each in all_leaves)):
            return None, all_leaves
        names = dict.fromkeys(name for leaf in leaves for name in leaf.metrics)
        return Update(
            loss=_mean([(leaf.loss, leaf.weight) for leaf in leaves]),
            metrics={
                name: _mean([(leaf.metrics[name], leaf.weight) for leaf in leaves if name in leaf.metrics])
                for name in names
            },
            norms=reducer.norms,
            effects=effects.as_on_first_rank(buffers, changes) if group.rank else effects,
            sent_bytes=len(changes),
            loss_scale=scale,
            votes=combined(report.votes for report in reports),
            compute_times=tuple(report.compute_time for report in reports),
            marks=[mark for report in counted for mark in report.marks],
        ), leaves

    def _exchanging(self) -> contextlib.AbstractContextManager[None]:
        self._link.progress.show(Phase.EXCHANGING)
        return self._stopwatch.timing("exchange")

    def _compute(
        self, work: Assignment, reducer: Reducer, careful: bool, scale: float, data_size: int
    ) -> list[_Pass]:
        computation, progress, timing = self._computation, self._link.progress, self._stopwatch.timing
        samples = work.batch.end - work.batch.start
        needs_equal_passes = self._strategy.needs_equal_passes
        turns, passes = work.turns(data_size if needs_equal_passes else None), []
        for turn, (leaf, span) in enumerate(turns, 1):
            self._link.check()
            size, is_last = span.end - span.start, turn == len(turns)
            warm = size in self._sizes_seen
            progress.show(Phase.LOADING if warm else Phase.WARMING_UP)
            with timing("data"):
                batch = self._feed.get(span, is_expected=leaf is not None)
            progress.show(Phase.COMPUTING if warm else Phase.WARMING_UP)
            seed_all(derive(computation.seed, Purpose.MICRO_BATCH, span.start), computation.device)
            try:
                with torch.enable_grad(), reducer.computing(is_last):
                    with timing("forward"), computation.precision.autocast():
                        value, weight, metrics = self._forward(
                            batch, size, keeps=self.keeps_sample and leaf == 0
                        )
                    weight *= leaf is not None
                    # A copy, because CUDA graphs write each pass's outputs to the same memory.
                    loss = value.detach().clone()
                    # No backward for a zero weight, or for a NaN without a graph: a fault, not a crash.
                    if needs_equal_passes or (weight and (value.requires_grad or value.isfinite())):
                        with timing("backward"), reducer.backward(leaf, is_last):
                            value.backward(torch.full_like(value, weight / samples * scale * reducer.factor))
            except BaseException:
                self._forward_state.end_pass(keep=False)
                raise
            self._forward_state.end_pass(keep=leaf == 0)
            passes.append(_Pass(span.start, loss, weight, metrics, reducer.take(leaf, careful)))
            self._sizes_seen.add(size)
            del batch, value
        return [each for each in passes if each.weight]

    def _forward(self, batch: Any, size: int, keeps: bool) -> tuple[torch.Tensor, float, dict[str, Any]]:
        model, outputs = self._computation.model, []
        hook = model.register_forward_hook(lambda _, __, output: outputs.append(output)) if keeps else None
        try:
            result = self._computation.loss(model, batch)
        finally:
            if hook:
                hook.remove()
        value, weight, metrics = unpack(result, size)
        if keeps:
            self.sample = (batch, outputs[0] if outputs else None)
        if self.injects_nan:
            value, self.injects_nan = value * math.nan, False
        # Cast to float32, because the loss scale would overflow a half-precision gradient of the loss.
        return value.float() if self._computation.precision.is_scaled else value, weight, metrics

    def _require_unchanged(self, versions: Versions) -> None:
        changed = {parameter for parameter, was in versions if version_of(parameter) != was}
        if changed and not self._strategy.may_write_parameters:
            names = [
                name for name, parameter in self._computation.model.named_parameters() if parameter in changed
            ]
            raise ChangedInForward(
                f"the forward pass or a before_step hook changed the parameter {', '.join(names[:3])} "
                "in place.\nRanks would drift apart. Change parameters in an after_update hook instead, "
                "or use a Guard."
            )


def _read(passes: list[_Pass], norms: list[torch.Tensor]) -> tuple[list[_Leaf], list[float]]:
    """This is a step's one wait for the device."""
    numbers = iter(numbers_in([*(n for each in passes for n in (each.loss, *each.metrics.values())), *norms]))
    leaves = [
        _Leaf(start, next(numbers), weight, {name: next(numbers) for name in metrics}, is_finite)
        for start, _, weight, metrics, is_finite in passes
    ]
    return leaves, list(numbers)


def _mean(weighted: list[tuple[float, float]]) -> float:
    # The leaves come in the same order on every rank and at every world size.
    total = sum(weight for _, weight in weighted)
    return sum(value * weight for value, weight in weighted) / total if total else 0.0
