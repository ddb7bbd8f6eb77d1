"""Passes an operator's requests to the control core, and carries a stop through to the nodes' exit."""

from collections.abc import Iterable

from ...ops.errors import ExitCode
from ...storage.run.requests import Request
from ..control import inputs
from ..control.core import ControlCore
from ..control.inputs import Goal
from ..control.job_state import JobPhase
from ..control.run_state import STOPPED_BY_HAND, RunState
from ..net.protocol import End, WindDown
from .members import Member
from .membership import Membership


class OperatorCommands:
    def __init__(
        self, run_state: RunState, membership: Membership, core: ControlCore[Member], grace_s: float
    ) -> None:
        self._run_state, self._membership, self._core, self._grace_s = run_state, membership, core, grace_s
        # The deadlines for the code after the loop to end, and then for the ranks to exit.
        self._script_deadline: float | None = None
        self._exit_deadline = 0.0

    def receive(self, requests: Iterable[Request], step: int, why_not_save: str) -> None:
        for request in requests:
            self._core.request(request, step)
        self._core.requests.answer_saves(step, why_not_save)

    def advance_stop(self, now: float) -> End | None:
        membership, core, state = self._membership, self._core, self._core.state
        if state.goal is Goal.STOP and state.job is JobPhase.FINISHED and not state.ranks:
            # The code after the loop may be writing the results.
            self._script_deadline = self._script_deadline or now + self._grace_s
            if all(member.is_done for member in membership.active):
                return End(ExitCode.OK)
            if now < self._script_deadline:
                return None
            message = "the code after the loop has not ended within --shutdown-timeout, so it is cut short"
            self._run_state.emit("warning", core.planner.step, message=message)
        if state.goal is Goal.STOP:
            core.apply(inputs.InterruptSoon())
            if not core.has_saved_all:
                return None
            core.apply(inputs.GoalSet(Goal.EXIT))
            self._exit_deadline = now + self._grace_s
            membership.broadcast(membership.members, WindDown())
        ranks = [rank for member in membership.members for rank in member.ranks]
        core.release(ranks)
        is_over = now >= self._exit_deadline or not any(rank.is_alive for rank in ranks)
        return End(ExitCode.OK, STOPPED_BY_HAND) if is_over else None
