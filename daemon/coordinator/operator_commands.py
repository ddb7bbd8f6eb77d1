"""Carries out what an operator has asked for through storage: a save, a rollback or a stop."""

from collections.abc import Iterable

from ...ops.errors import ExitCode
from ...storage.run.requests import Request
from ..control.operator_queue import OperatorQueue
from ..control.run_state import STOPPED_BY_HAND, RunState
from ..net.protocol import End, WindDown
from .generations import Generations
from .membership import Membership


class OperatorCommands:
    def __init__(
        self, run_state: RunState, membership: Membership, generations: Generations, grace_s: float
    ) -> None:
        self._run_state, self._queue = run_state, OperatorQueue(run_state)
        self._waits_until: float | None = None
        self._membership, self._generations, self._grace_s = membership, generations, grace_s
        # Set once all is saved, and the ranks have been told to go.
        self._deadline: float | None = None

    @property
    def is_stopping(self) -> bool:
        return self._queue.is_stopping

    @property
    def is_winding_down(self) -> bool:
        return self._deadline is not None

    def hear(self, requests: Iterable[Request], step: int, why_not_save: str) -> None:
        queue, generations = self._queue, self._generations
        for request in requests:
            if queue.take(request, step):
                generations.loop.regroup()
        queue.answer_saves(step, why_not_save)
        generations.step_to_save, generations.is_stopping = queue.step_to_save, queue.is_stopping

    def advance_stop(self, now: float) -> End | None:
        membership, generations = self._membership, self._generations
        loop = generations.loop
        ranks = [rank for member in membership.members for rank in member.ranks]
        if self._deadline is None and generations.has_finished and not loop.ranks:
            # The code after the loop may be writing the results.
            self._waits_until = self._waits_until or now + self._grace_s
            if all(member.is_done for member in membership.active):
                return End(ExitCode.OK)
            if now < self._waits_until:
                return None
            message = "the code after the loop has not ended within --shutdown-timeout, so it is cut short"
            self._run_state.emit("warning", generations.planner.step, message=message)
        if self._deadline is None:
            loop.regroup_soon()
            if (
                loop.ranks and not generations.is_holding
            ) or generations.snapshots.uploading_step is not None:
                return None
            self._deadline = now + self._grace_s
            membership.tell(membership.members, WindDown())
        for member in membership.members:
            generations.release(member)
        is_over = now >= self._deadline or not any(rank.is_alive for rank in ranks)
        return End(ExitCode.OK, STOPPED_BY_HAND) if is_over else None
