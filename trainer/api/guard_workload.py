"""A Guard's steps: seeds each one, runs the user's code, and has all ranks agree on the outcome."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ...ops.errors import UsageError
from ...ops.ipc.messages import Plan
from ...ops.ipc.rank_progress import Phase
from ...ops.schema.stored import Row
from ...storage.run.weights import ABOUT
from ..common.seeding import Purpose, derive, seed_all
from ..core.session import Session, StepContext
from ..core.workload import Workload
from ..data.feed import Assignment
from ..data.streams import Mark
from ..data.target import Target
from ..distributed.ddp_buckets import DdpBuckets
from ..distributed.gradients import is_finite
from ..distributed.group import Group
from ..distributed.mesh import mesh_of
from ..distributed.strategy import Strategy
from ..distributed.votes import StepVotes, combined
from ..logging.history import History
from ..logging.publisher import Logger
from ..runtime.link import Link
from ..runtime.startup import run_seed
from ..salvage.updates import before_first_update
from ..state.description import description_of
from ..state.hyperparameters import Hyperparameters
from ..state.marks import OfStage, PerRank
from ..state.optimizers import all_parameters_of, is_optimizer, parameters_of
from ..state.state import State
from ..step.stepper import NotFinite
from .guard_data import data_of


class _Report(NamedTuple):
    """What a rank tells the others after a step."""

    votes: StepVotes
    # The scalar values passed to `check`, and the names of all values that are not finite.
    numbers: list[tuple[str, float]]
    flawed: list[str]
    marks: list[Mark]


class GuardWorkload(Workload):
    def __init__(
        self,
        parts: Mapping[str, Any],
        data: Any,
        accumulate: int | None,
        loggers: Sequence[Logger],
        data_parallel: Any,
        link: Link,
    ) -> None:
        modules = [item for item in parts.values() if isinstance(item, torch.nn.Module)]
        self._modules = modules
        self._optimizers = {name: item for name, item in parts.items() if is_optimizer(item)}
        optimized = [each for optimizer in self._optimizers.values() for each in parameters_of(optimizer)]
        tensors = [*optimized, *(parameter for module in modules for parameter in module.parameters())]
        self.device = tensors[0].device if tensors else torch.device("cpu")
        self._link, self._seed = link, run_seed()
        self.strategy = Strategy()
        self.strategy.mesh = mesh = mesh_of(modules, data_parallel, has_data=data is not None)
        self.data = own = data_of(data, accumulate, self.device, mesh, link)
        self.warning, self._has_explained_data = own.warning, data is not None
        self._first_settings = {name: Hyperparameters.of(each) for name, each in self._optimizers.items()}
        self.history = History(link, loggers, self.device)
        # The Guard keeps its loader's position itself.
        parts = {name: item for name, item in parts.items() if data is None or _bare(item) is not data}
        if mesh.shape.is_pipeline:
            parts = {name: OfStage(_bare(item)) for name, item in parts.items()}
        extras = {f"{ABOUT}-history": self.history} | own.extras | description_of(parts.get("model"))
        self.ddp_buckets = DdpBuckets(modules)
        self.state = State(parts | own.parts, extras | self.ddp_buckets.extras, own_extras=own.own_extras)
        self.checked: list[tuple[str, torch.Tensor | float]] = []
        self._context: StepContext | None = None
        self._has_warmed_up = self._has_explained_batch = False
        # The step that follows if nothing is restored.
        self._next_step = 1

    def identity(self, names: list[str]) -> dict[str, str]:
        if self.state.is_staged:  # Each rank has other objects, and checks their shapes as it loads them.
            return {"state": "the stages of a pipeline"}
        described = {
            f"{name}: {setting}": value
            for name, first in self._first_settings.items()
            for setting, value in first.describe().items()
            if setting != "scheduler"
        }
        return {"state": ", ".join(names)} | described | self.state.identity()

    @property
    def restored_names(self) -> tuple[str, ...]:
        return tuple(f"{name}: " for name in self._first_settings)

    def explain_uneven_batch(self) -> None:
        """For a loop that reads its batch without a factor."""
        plan = self.current().plan
        size, ranks = self.data.global_size, self.strategy.mesh.data_size(plan.world_size)
        if size % ranks and not self._has_explained_batch:
            self._has_explained_batch = True
            self._link.warn(
                f"{ranks} ranks cannot share a batch of {size} evenly, so with guard.batch some rows weigh "
                f"more than others; loop over guard.micro_batches(), or pass --world-size-divides {size}"
            )

    def current(self) -> StepContext:
        if not self._context:
            raise UsageError("this belongs inside the loop over guard.steps().")
        return self._context

    @property
    def is_restored(self) -> bool:
        context = self.current()
        return context.reloaded or (context.restored and context.step != self._next_step)

    def assignments(self, plan: Plan, target: Target, group: Group) -> Iterator[Assignment]:
        return self.data.assignments(self.strategy.mesh.data_plan(plan), target, group)

    @contextlib.contextmanager
    def running(self, session: Session, context: StepContext) -> Iterator[None]:
        """Wraps the loop's body: seeds the step, and makes its data available."""
        self._link.progress.show(Phase.COMPUTING if self._has_warmed_up else Phase.WARMING_UP)
        step_seed, mesh = (
            derive(self._seed, Purpose.MICRO_BATCH, context.work.batch.start),
            self.strategy.mesh,
        )
        seed_all(derive(step_seed, Purpose.RANK, mesh.data_rank(context.plan.rank)), self.device)
        self._context = context
        self.data.begin_step(context.work, mesh.data_size(context.plan.world_size))
        if self.is_restored:
            self._explain_data(context)
        try:
            with before_first_update(self._optimizers.values(), session.begin_update):
                yield
        finally:
            self._context, self._next_step = None, context.step + 1
        self._has_warmed_up = True

    def agree(self, session: Session, context: StepContext) -> tuple[Row, StepVotes]:
        """Returns the step's row and the combined votes. If any check failed, all ranks raise NotFinite."""
        own = session.votes()
        for warning in self.state.check(context.step):
            self._link.warn(warning)
        checked, self.checked = self.checked, []
        numbers = [(name, float(value)) for name, value in checked if torch.as_tensor(value).numel() == 1]
        flawed = [name for name, value in checked if not is_finite(torch.as_tensor(value))]
        marks = self.data.take_marks()
        reports = session.exchange(_Report(own, numbers, flawed, marks), _Report)
        for rank, report in enumerate(reports):
            if report.flawed:
                raise NotFinite(f"{report.flawed[0]} is not finite on rank {rank}", ())
        self.data.commit(
            [mark for report in self.strategy.mesh.one_per_share(reports) for mark in report.marks]
        )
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
        self.data.close()
        self.history.close()

    def _explain_data(self, context: StepContext) -> None:
        if not self._has_explained_data and context.step > 1:
            message = (
                f"this Guard has no data=, so the script must move its own data to step {context.step}; "
                "guard.restored tells when, and data=loader does it for you"
            )
            self._link.warn(message, context.step - 1)
            self._has_explained_data = True

    def _row(self, context: StepContext, reports: list[_Report]) -> Row:
        by_name: dict[str, list[float]] = {}
        for name, value in itertools.chain.from_iterable(report.numbers for report in reports):
            by_name.setdefault(name, []).append(value)
        means = {name: sum(of) / len(of) for name, of in by_name.items()}
        return {
            "step": context.step,
            "loss": means.pop("loss", None),
            **{f"train/{name}": value for name, value in means.items()},
            **self._rates(),
            "samples": self.data.samples_in(context.work),
            "world_size": context.plan.world_size,
        }

    def _rates(self) -> dict[str, Any]:
        return {
            f"lr/{name}/{number}": float(group["lr"])
            for name, optimizer in self._optimizers.items()
            for number, group in enumerate(optimizer.param_groups)
            if group.get("lr") is not None
        }


def _bare(item: Any) -> Any:
    return item.item if isinstance(item, PerRank) else item
