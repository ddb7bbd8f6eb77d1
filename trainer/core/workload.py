"""What a Session needs to know of the training loop that it protects."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...ops.ipc.messages import Plan, Position
from ...ops.schema.stored import Scores, Span
from ..data.feed import Assignment
from ..data.target import Target
from ..distributed.ddp_buckets import DdpBuckets
from ..distributed.group import Group
from ..distributed.strategy import Strategy
from ..distributed.votes import StepVotes
from ..logging.history import History
from ..state.state import State


class Workload(ABC):
    """Trainer and Guard each have one, and so has a framework that owns its loop."""

    state: State
    history: History
    device: torch.device
    strategy: Strategy
    ddp_buckets = DdpBuckets(())
    # True if a step changes no state before it calls `Session.begin_update`.
    defers_update = False
    # True if its passes do change generators and buffers meanwhile, which a fault must then turn back.
    rewinds = False
    # True if it goes on until it calls `Session.finish`, and each of its loops is a phase of its own.
    owns_loop = False
    # A warning for the main rank to report once.
    warning: str | None = None

    @property
    def can_overlap_snapshot(self) -> bool:
        return self.strategy.can_overlap_snapshot

    @abstractmethod
    def assignments(self, plan: Plan, target: Target, group: Group) -> Iterator[Assignment]:
        """The data of each step from the plan's position on."""

    @abstractmethod
    def inject_nan(self) -> None:
        """Makes the next step non-finite, for `outlast drill`."""

    @abstractmethod
    def close(self) -> None: ...

    def initialize(self) -> None:  # noqa: B027
        """Makes the state of step 0."""

    def votes_before_step(self, last: StepVotes, stop: bool, group: Group) -> StepVotes:
        """Whether to stop or regroup. `last` has the last step's votes, and `stop` this rank's request."""
        return last

    def is_validation_due(self, position: Position, skips: tuple[Span, ...]) -> bool:
        return False

    def validate(
        self, position: Position, plan: Plan, group: Group, begin_update: Callable[[], None]
    ) -> tuple[dict[str, float], Scores]:
        """Returns the metrics and the scores. Calls `begin_update` before it changes any state."""
        raise NotImplementedError

    def describe_incident(self, plan: Plan) -> Any:
        raise NotImplementedError

    def drop_attempt(self) -> None:  # noqa: B027
        """Frees what a failed step has left."""
