"""Everything that can change a JobState."""

from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Generic

from ...ops.ipc.messages import Plan, Ready
from .effects import Node, RankId


class TermPhase(IntEnum):
    """The coordinator's phase in its term. It only moves down this list."""

    # The coordinator waits for the nodes that trained in the last term.
    TAKING_OVER = auto()
    ACTIVE = auto()
    # The coordinator's node is leaving. It may issue save plans, but leaves training to its successor.
    HANDING_OVER = auto()
    # The coordinator has named a successor, and waits for that journal entry to be written.
    RESIGNING = auto()
    # The job has failed, and waits only for an upload that is under way.
    FAILING = auto()
    OVER = auto()


class Goal(IntEnum):
    """Only moves down this list. It is separate from TermPhase, as a stop and a handover can overlap."""

    CONTINUE = auto()
    # Save the state, and then wait.
    STOP = auto()
    # All is saved, and the ranks have been told to exit.
    EXIT = auto()


@dataclass(frozen=True)
class RankEntered(Generic[Node]):
    rank: RankId[Node]
    restart_together: bool


@dataclass(frozen=True)
class RankReady(Generic[Node]):
    rank: RankId[Node]
    ready: Ready


@dataclass(frozen=True)
class RankLost(Generic[Node]):
    """The rank has failed, or has been halted or released."""

    rank: RankId[Node]


@dataclass(frozen=True)
class RankExited(Generic[Node]):
    """The rank has exited with code 0 during `step`."""

    rank: RankId[Node]
    step: int
    is_active: bool


@dataclass(frozen=True)
class Interrupt:
    """The ranks are to abandon any step beyond `after_step`."""

    after_step: int = -1


@dataclass(frozen=True)
class InterruptSoon:
    """The ranks are to agree on a step to stop after, so that no work is lost."""


@dataclass(frozen=True)
class FaultsRecorded(Generic[Node]):
    """The faults and loop ends that these ranks reported are in the run's record."""

    ranks: tuple[RankId[Node], ...]


@dataclass(frozen=True)
class RanksMet:
    pass


@dataclass(frozen=True)
class NodesChanged:
    pass


@dataclass(frozen=True)
class RestartNeeded:
    """The set of nodes is changing, and the ranks cannot adapt without a restart."""


@dataclass(frozen=True)
class Formed:
    """All ranks are waiting, and no state is at risk."""

    can_train: bool


@dataclass(frozen=True)
class PlanMade(Generic[Node]):
    plan: Plan
    ranks: tuple[RankId[Node], ...]


@dataclass(frozen=True)
class LoopFinished:
    """The ranks had left their loop at its end before this term began."""


@dataclass(frozen=True)
class StartedOver:
    """No rank is in the loop any more."""


@dataclass(frozen=True)
class GoalSet:
    goal: Goal


@dataclass(frozen=True)
class TermMoved:
    term: TermPhase


Input = (
    RankEntered[Node]
    | RankReady[Node]
    | RankLost[Node]
    | RankExited[Node]
    | Interrupt
    | InterruptSoon
    | FaultsRecorded[Node]
    | RanksMet
    | NodesChanged
    | RestartNeeded
    | Formed
    | PlanMade[Node]
    | LoopFinished
    | StartedOver
    | GoalSet
    | TermMoved
)
