"""The state of a framework's loop, and how its ranks agree on the outcome of a step."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ...ops.ipc.messages import Plan
from ...ops.schema.stored import Row, Span
from ...storage.checkpoint.shards import local_of
from ...storage.run.weights import ABOUT
from ..core.session import Session, StepContext
from ..core.workload import Workload
from ..data.feed import Assignment
from ..data.target import Target
from ..distributed.ddp_buckets import DdpBuckets
from ..distributed.gradients import are_finite
from ..distributed.group import Group
from ..distributed.mesh import mesh_of
from ..distributed.strategy import Strategy
from ..distributed.votes import StepVotes, combined
from ..distributed.wrappers import reduced_by_wrappers
from ..loaders.feed import LoaderFeed
from ..logging.history import History
from ..runtime.link import Link
from ..state.description import description_of
from ..state.generators import GlobalGenerators
from ..state.optimizers import parameters_of
from ..state.state import State
from ..step.stepper import NotFinite
from .patches import refuse


class Job(NamedTuple):
    """What a framework trains."""

    model: torch.nn.Module
    device: torch.device
    optimizers: list[Any]
    scaler: Any
    # Further parts of the State, with the optimizers among them.
    parts: Mapping[str, Any]
    own_extras: Mapping[str, Any]
    # The model as the framework calls it, inside DDP if it uses that.
    wrapped: torch.nn.Module
    # A run that was started with others is refused.
    hyperparameters: Mapping[str, Any]


class _Report(NamedTuple):
    votes: StepVotes
    loss: float | None
    flaw: str


class FrameworkWorkload(Workload):
    defers_update = rewinds = owns_loop = True

    def __init__(self, job: Job, feed: LoaderFeed, link: Link) -> None:
        self.device, self.warning, self.strategy = job.device, feed.warning, Strategy()
        self.strategy.has_wrappers = bool(reduced_by_wrappers(job.wrapped))
        self.strategy.mesh = mesh_of([job.wrapped], has_data=False)
        if self.strategy.mesh.is_model_parallel:
            raise refuse("a model with tensor or pipeline parallelism", "Use DDP, FSDP2 or HSDP alone.")
        self.history = History(link, (), job.device)
        self._job, self._feed, self._link = job, feed, link
        self._scaler = job.scaler if job.scaler and job.scaler.is_enabled() else None
        self.ddp_buckets = DdpBuckets([job.wrapped])
        self.state = State(
            {"model": job.model, **job.parts, **feed.parts}
            | ({"scaler": self._scaler} if self._scaler else {}),
            {f"{ABOUT}-history": self.history, **description_of(job.model), **self.ddp_buckets.extras},
            own_extras={
                f"{ABOUT}-generators": GlobalGenerators(job.device),
                **job.own_extras,
                **feed.own_extras,
            },
        )
        self._losses: list[torch.Tensor] = []
        self._flaw = ""

    def assignments(self, plan: Plan, target: Target, group: Group) -> Iterator[Assignment]:
        """The framework reads the data. The cursor counts each global batch as full."""
        self._feed.follow(plan, group)
        size, position = self._feed.layout.global_size, plan.position
        return (
            Assignment(step, Span(cursor, cursor + size), [], range(0))
            for step, cursor in enumerate(itertools.count(position.cursor, size), position.step + 1)
        )

    def note_loss(self, loss: torch.Tensor) -> None:
        self._losses.append(local_of(loss.detach()).float().mean())

    def check_gradients(self, optimizer: Any) -> None:
        """A loss scaler makes gradients overflow on purpose, and skips the update itself."""
        if self._scaler or self._flaw:
            return
        if not are_finite([each.grad for each in parameters_of(optimizer) if each.grad is not None]):
            self._flaw = "a gradient"

    def agree(self, session: Session, context: StepContext, loss_scale: float) -> tuple[Row, StepVotes]:
        """Returns the step's row and the combined votes. All ranks raise NotFinite if one has met that."""
        losses, self._losses = self._losses, []
        loss = torch.stack(losses).sum().item() * loss_scale if losses else None
        flaw, self._flaw = self._flaw, ""
        if loss is not None and (math.isnan(loss) or (math.isinf(loss) and not self._scaler)):
            flaw = "the loss"
        own = session.votes()
        for warning in self.state.check(context.step):
            self._link.warn(warning)
        reports = session.exchange(_Report(own, loss, flaw), _Report)
        for kind in ("the loss", "a gradient"):
            if ranks := [rank for rank, report in enumerate(reports) if report.flaw == kind]:
                raise NotFinite(f"{kind} is not finite on rank {ranks[0]}", ())
        self._link.progress.show_warm()
        return self._row(context, reports), combined(report.votes for report in reports)

    def inject_nan(self) -> None:
        self._flaw = "the loss"

    def drop_attempt(self) -> None:
        self._losses.clear()
        self._job.model.zero_grad()
        for optimizer in self._job.optimizers:
            optimizer.zero_grad()
        if self._scaler:
            # It would refuse to unscale again in the step that is redone. Scaling first makes its tensors.
            self._scaler.scale(torch.zeros((), device=self.device))
            self._scaler.update(self._scaler.get_scale())

    def close(self) -> None:
        self._feed.close()
        self.history.close()

    def _row(self, context: StepContext, reports: list[_Report]) -> Row:
        losses, batch = [each.loss for each in reports if each.loss is not None], context.work.batch
        rates = [group.get("lr") for optimizer in self._job.optimizers for group in optimizer.param_groups]
        return {
            "step": context.step,
            "loss": sum(losses) / len(losses) if losses else None,
            **{f"lr/{number}": float(rate) for number, rate in enumerate(rates) if rate is not None},
            "samples": batch.end - batch.start if self._feed.layout.batch_size else None,
            "world_size": context.plan.world_size,
        }
