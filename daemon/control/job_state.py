"""The state of a job during one term, and the pure function that advances it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Generic

import msgspec

from ...ops.ipc.messages import Plan, Ready, Regroup, RegroupSoon
from . import inputs
from .effects import Node, RankId, Send
from .inputs import Goal, TermPhase


class JobPhase(Enum):
    # No plan is under way. The next one is made once the ranks that it needs are Ready.
    FORMING = auto()
    TRAINING = auto()
    # The ranks carry out a plan other than training: a save, a validation or a state transfer.
    SAVING = auto()
    # Everything that can be saved is saved, and the ranks wait: for more nodes, a restart or their exit.
    HOLDING = auto()
    # The ranks have left their loop at its end, and run the code after it.
    FINISHED = auto()


@dataclass(frozen=True)
class Generation(Generic[Node]):
    """The ranks of the last plan."""

    # Each rank's global rank in the plan. Ranks that have gone since are still listed.
    ranks: Mapping[RankId[Node], int] = field(default_factory=dict)
    first_ready: Ready | None = None
    # The lowest step in a Regroup sent to these ranks, and whether a RegroupSoon has been sent.
    regroup_after: float = math.inf
    regroup_soon: bool = False


@dataclass(frozen=True, kw_only=True)
class JobState(Generic[Node]):
    term: TermPhase = TermPhase.TAKING_OVER
    job: JobPhase = JobPhase.FORMING
    goal: Goal = Goal.CONTINUE
    # The last plan of this term.
    plan: Plan | None = None

    # The fields below are reset for each loop, and on each restart of all ranks.
    # The ranks in the loop, each with its Ready if it is waiting for a plan.
    ranks: Mapping[RankId[Node], Ready | None] = field(default_factory=dict)
    generation: Generation[Node] = field(default_factory=lambda: Generation())
    # All ranks that were started together have reached the loop.
    has_met: bool = False
    restart_together: bool = False
    # The ranks must save and wait, and then all of them are restarted.
    must_restart: bool = False
    # Ranks have joined or left since they all reached the loop.
    has_changed: bool = False
    # A rank has exited with 0 inside the loop, which ends the loop for all.
    a_rank_left: bool = False
    # The last loop has finished, and no plan has been made since. It outlasts FINISHED if a spare is Ready.
    is_after_loop: bool = False

    @property
    def may_act(self) -> bool:
        """The coordinator has finished taking over, and is not resigning or failing."""
        return self.term in (TermPhase.ACTIVE, TermPhase.HANDING_OVER)

    @property
    def may_plan(self) -> bool:
        return self.may_act and self.goal is not Goal.EXIT

    @property
    def is_running(self) -> bool:
        return self.job in (JobPhase.TRAINING, JobPhase.SAVING)

    @property
    def ranks_can_start_alone(self) -> bool:
        return self.has_met and not self.restart_together

    def is_busy(self, rank: RankId[Node]) -> bool:
        """Whether the rank is in the loop and not waiting for a plan."""
        return rank in self.ranks and self.ranks[rank] is None


Transition = tuple[JobState[Node], list[Send[Node]]]


def advance(state: JobState[Node], event: inputs.Input[Node]) -> Transition[Node]:
    match event:
        case inputs.RankEntered(rank, restart_together):
            together = state.restart_together or restart_together
            return replace(state, ranks={**state.ranks, rank: None}, restart_together=together), []
        case inputs.RankReady(rank, ready):
            return _rank_ready(state, rank, ready)
        case inputs.RankLost(rank):
            return _without(state, rank, -1, has_changed=True)
        case inputs.RankExited(rank, step, is_active):
            return _without(state, rank, step, a_rank_left=state.a_rank_left or is_active)
        case inputs.Interrupt(after_step):
            return _regroup(state, after_step)
        case inputs.InterruptSoon():
            return _regroup_soon(state)
        case inputs.FaultsRecorded(ranks):
            cleared = {rank: _clear_reports(state.ranks[rank]) for rank in ranks}
            return replace(state, ranks={**state.ranks, **cleared}, a_rank_left=False), []
        case inputs.RanksMet():
            # A restart requested before it was known that ranks can start alone is not needed.
            return replace(
                state, has_met=True, must_restart=state.must_restart and state.restart_together
            ), []
        case inputs.NodesChanged():
            return replace(state, has_changed=True), []
        case inputs.RestartNeeded():
            return replace(state, must_restart=True), []
        case inputs.Formed(can_train):
            if not can_train:
                return replace(state, job=JobPhase.HOLDING), []
            return replace(state, job=JobPhase.FORMING) if state.job is JobPhase.HOLDING else state, []
        case inputs.PlanMade(plan, ranks):
            return _issue(state, plan, ranks)
        case inputs.LoopFinished():
            return replace(state, job=JobPhase.FINISHED, is_after_loop=True), []
        case inputs.StartedOver():
            return _start_over(state, JobPhase.FORMING), []
        case inputs.GoalSet(goal):
            return _regroup_soon(replace(state, goal=max(state.goal, goal)))
        case inputs.TermMoved(term):
            state = replace(state, term=max(state.term, term))
            return _regroup_soon(state) if term is TermPhase.HANDING_OVER else (state, [])


def _rank_ready(state: JobState[Node], rank: RankId[Node], ready: Ready) -> Transition[Node]:
    if rank not in state.ranks:
        return state, []
    if rank not in state.generation.ranks:
        # Drop its fault, which an earlier term may have counted. A real fault will recur.
        return replace(state, ranks={**state.ranks, rank: msgspec.structs.replace(ready, fault=None)}), []
    generation = replace(state.generation, first_ready=state.generation.first_ready or ready)
    state = replace(state, ranks={**state.ranks, rank: ready}, generation=generation)
    return _regroup(_stop_running(state), ready.served_step)


def _without(state: JobState[Node], rank: RankId[Node], step: int, **changes: bool) -> Transition[Node]:
    if rank not in state.ranks:
        return state, []
    ranks = {other: ready for other, ready in state.ranks.items() if other is not rank}
    state = replace(state, ranks=ranks, **changes)
    return _regroup(_stop_running(state), step) if rank in state.generation.ranks else (state, [])


def _stop_running(state: JobState[Node]) -> JobState[Node]:
    return replace(state, job=JobPhase.FORMING) if state.is_running else state


def _regroup(state: JobState[Node], after_step: int) -> Transition[Node]:
    if after_step >= state.generation.regroup_after:
        return state, []
    sends = [Send(rank, Regroup(after_step)) for rank in state.generation.ranks if state.is_busy(rank)]
    return replace(state, generation=replace(state.generation, regroup_after=after_step)), sends


def _regroup_soon(state: JobState[Node]) -> Transition[Node]:
    if not state.is_running or state.generation.regroup_soon:
        return state, []
    state = replace(state, generation=replace(state.generation, regroup_soon=True))
    return state, [Send(next(iter(state.generation.ranks)), RegroupSoon())]


def _issue(state: JobState[Node], plan: Plan, ranks: tuple[RankId[Node], ...]) -> Transition[Node]:
    sends = [Send(rank, msgspec.structs.replace(plan, rank=number)) for number, rank in enumerate(ranks)]
    if plan.action == "finish":
        return _start_over(replace(state, plan=plan), JobPhase.FINISHED), sends
    return replace(
        state,
        job=JobPhase.TRAINING if plan.action == "train" else JobPhase.SAVING,
        plan=plan,
        is_after_loop=False,
        ranks={**state.ranks, **dict.fromkeys(ranks)},
        generation=Generation({rank: number for number, rank in enumerate(ranks)}),
    ), sends


def _start_over(state: JobState[Node], job: JobPhase) -> JobState[Node]:
    return JobState(
        term=state.term, job=job, goal=state.goal, plan=state.plan, is_after_loop=job is JobPhase.FINISHED
    )


def _clear_reports(ready: Ready | None) -> Ready | None:
    return ready and msgspec.structs.replace(ready, fault=None, finished=False)
