"""A Guard's steps: seeds each one, runs the user's code, and has all ranks agree on the outcome."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ...ops.errors import UsageError
from ...ops.ipc.messages import Plan, RankEvent
from ...ops.ipc.rank_progress import Phase
from ...ops.schema.stored import Row, Span
from ...storage.run.weights import ABOUT
from ..common.seeding import Purpose, derive, keeping_generators, seed_all
from ..core.session import Session, StepContext
from ..core.workload import Workload
from ..data.batches import Batches
from ..data.feed import Assignment, Feed, assignments
from ..data.streams import Mark
from ..data.target import Target
from ..distributed.gradients import is_finite
from ..distributed.strategy import Strategy
from ..distributed.votes import StepVotes, combined
from ..logging.history import History
from ..logging.publisher import Logger
from ..runtime.link import Link
from ..runtime.startup import run_seed
from ..salvage.updates import before_first_update
from ..state.hyperparameters import Hyperparameters
from ..state.optimizers import all_parameters_of, is_optimizer, parameters_of
from ..state.state import State
from ..step.stepper import NotFinite


class _Report(NamedTuple):
    """What a rank tells the others after a step."""

    votes: StepVotes
    # The scalar values passed to `check`, and the names of all values that are not finite.
    numbers: list[tuple[str, float]]
    flawed: list[str]
    marks: list[Mark]


class GuardWorkload(Workload):
    strategy = Strategy()

    def __init__(
        self, parts: Mapping[str, Any], data: Batches | None, loggers: Sequence[Logger], link: Link
    ) -> None:
        modules = [item for item in parts.values() if isinstance(item, torch.nn.Module)]
        self._modules = modules
        self._optimizers = {name: item for name, item in parts.items() if is_optimizer(item)}
        optimized = [each for optimizer in self._optimizers.values() for each in parameters_of(optimizer)]
        tensors = [*optimized, *(parameter for module in modules for parameter in module.parameters())]
        self.device = tensors[0].device if tensors else torch.device("cpu")
        self._data, self._link, self._seed = data, link, run_seed()
        self._feed = Feed(data, self._seed, self.device) if data else None
        self.warning = self._feed and self._feed.stream and self._feed.stream.warning
        self._first_settings = {name: Hyperparameters.of(each) for name, each in self._optimizers.items()}
        self.history = History(link, loggers, self.device)
        extras = {f"{ABOUT}-history": self.history, f"{ABOUT}-stream": self._feed and self._feed.stream}
        self.state = State(parts, {name: extra for name, extra in extras.items() if extra})
        self.checked: list[tuple[str, torch.Tensor | float]] = []
        self._work: Assignment | None = None
        self._world_size = 1
        # The number of the micro-batch that was read last, counting from 1, and its data.
        self._fetched: tuple[int, Any] = (0, None)
        self._has_warmed_up = False

    def identity(self) -> dict[str, str]:
        described = {
            f"{name}: {setting}": value
            for name, first in self._first_settings.items()
            for setting, value in first.describe().items()
            if setting != "scheduler"
        }
        return described | self.state.identity()

    def current(self) -> Assignment:
        if not self._work:
            raise UsageError("this belongs inside the loop over guard.steps().")
        return self._work

    def turns(self) -> list[tuple[int | None, Span]]:
        if not self._feed:
            raise UsageError("this Guard has no data.\nGive it data=Batches(...).")
        return self.current().turns(self._world_size)

    def fetch(self, number: int) -> Any:
        assert self._feed
        if number + 1 != self._fetched[0]:
            # Reading reseeds the RNGs for each sample, which must not affect the step's random numbers.
            with keeping_generators(self.device):
                leaf, span = self.turns()[number]
                self._fetched = (number + 1, self._feed.get(span, is_expected=leaf is not None))
        return self._fetched[1]

    def assignments(self, plan: Plan, target: Target) -> Iterator[Assignment]:
        if self._data and self._feed:
            evenly = not self._data.has_micro_size
            self._feed.follow(plan, target.end_cursor, evenly)
            yield from assignments(self._data, self._seed, plan, target.end_cursor, evenly)
            return
        # Without data, the cursor counts attempts. Skipping one gives the step other random numbers.
        cursors = itertools.count(plan.position.cursor)
        kept = (
            cursor for cursor in cursors if not any(skip.start <= cursor < skip.end for skip in plan.skips)
        )
        for step, cursor in enumerate(kept, plan.position.step + 1):
            yield Assignment(step, Span(cursor, cursor + 1), [], range(0))

    @contextlib.contextmanager
    def running(self, session: Session, context: StepContext) -> Iterator[None]:
        """Wraps the loop's body: seeds the step, and makes its data available."""
        self._link.progress.show(Phase.COMPUTING if self._has_warmed_up else Phase.WARMING_UP)
        step_seed = derive(self._seed, Purpose.MICRO_BATCH, context.work.batch.start)
        seed_all(derive(step_seed, Purpose.RANK, context.plan.rank), self.device)
        self._work, self._world_size = context.work, context.plan.world_size
        try:
            with before_first_update(self._optimizers.values(), session.begin_update):
                yield
        finally:
            self._work, self._fetched = None, (0, None)
        self._has_warmed_up = True

    def agree(self, session: Session, context: StepContext) -> tuple[Row, StepVotes]:
        """Returns the step's row and the combined votes. If any check failed, all ranks raise NotFinite."""
        own = session.votes()
        for warning in self.state.check(context.step):
            if context.plan.rank == 0:
                self._link.send(RankEvent("warning", context.step, {"message": warning}))
        checked, self.checked = self.checked, []
        numbers = [(name, float(value)) for name, value in checked if torch.as_tensor(value).numel() == 1]
        flawed = [name for name, value in checked if not is_finite(torch.as_tensor(value))]
        marks = self._feed.take_marks() if self._feed else []
        reports = session.exchange(_Report(own, numbers, flawed, marks), _Report)
        for rank, report in enumerate(reports):
            if report.flawed:
                raise NotFinite(f"{report.flawed[0]} is not finite on rank {rank}", ())
        if self._feed:
            self._feed.commit([mark for report in reports for mark in report.marks])
        self._link.progress.show_warm()
        return self._row(context, reports), combined(report.votes for report in reports)

    def inject_nan(self) -> None:
        self.checked.append(("the drill's value", math.nan))

    def drop_attempt(self) -> None:
        self.checked.clear()
        for optimizer in self._optimizers.values():
            for parameter in all_parameters_of(optimizer):
                parameter.grad = None
        for module in self._modules:
            module.zero_grad()

    def close(self) -> None:
        if self._feed:
            self._feed.close()
        self.history.close()

    def _row(self, context: StepContext, reports: list[_Report]) -> Row:
        by_name: dict[str, list[float]] = {}
        for name, value in itertools.chain.from_iterable(report.numbers for report in reports):
            by_name.setdefault(name, []).append(value)
        means, batch = {name: sum(of) / len(of) for name, of in by_name.items()}, context.work.batch
        return {
            "step": context.step,
            "loss": means.pop("loss", None),
            **{f"train/{name}": value for name, value in means.items()},
            **self._rates(),
            "samples": batch.end - batch.start if self._data else None,
            "world_size": context.plan.world_size,
        }

    def _rates(self) -> dict[str, Any]:
        return {
            f"lr/{name}/{number}": float(group["lr"])
            for name, optimizer in self._optimizers.items()
            for number, group in enumerate(optimizer.param_groups)
            if group.get("lr") is not None
        }
