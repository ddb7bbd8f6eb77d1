"""Carries out what an operator has asked for through storage: a save, a rollback or a stop."""

from collections.abc import Iterable

from ...ops.errors import ExitCode
from ...storage.run.requests import Request
from ..control.operator_queue import Desk
from ..control.run_state import STOPPED_BY_HAND, Ledger
from ..net.protocol import End, WindDown
from .generations import Generations
from .membership import Roster


class Steering:
    def __init__(self, ledger: Ledger, roster: Roster, generations: Generations, grace_s: float) -> None:
        self._ledger, self._desk = ledger, Desk(ledger)
        self._patient_until: float | None = None
        self._roster, self._generations, self._grace_s = roster, generations, grace_s
        # Set once all is saved, and the ranks have been told to go.
        self._deadline: float | None = None

    @property
    def is_stopping(self) -> bool:
        return self._desk.is_stopping

    @property
    def is_winding_down(self) -> bool:
        return self._deadline is not None

    def hear(self, requests: Iterable[Request], step: int, why_not_save: str) -> None:
        desk, generations = self._desk, self._generations
        for request in requests:
            if desk.take(request, step):
                generations.loop.regroup()
        desk.answer_saves(step, why_not_save)
        generations.step_to_save, generations.is_stopping = desk.step_to_save, desk.is_stopping

    def advance_stop(self, now: float) -> End | None:
        roster, generations = self._roster, self._generations
        loop = generations.loop
        ranks = [rank for member in roster.members for rank in member.ranks]
        if self._deadline is None and generations.has_finished and not loop.ranks:
            # The code after the loop may be writing the results.
            self._patient_until = self._patient_until or now + self._grace_s
            if all(member.is_done for member in roster.seated):
                return End(ExitCode.OK)
            if now < self._patient_until:
                return None
            message = "the code after the loop has not ended within --shutdown-timeout, so it is cut short"
            self._ledger.emit("warning", generations.planner.step, message=message)
        if self._deadline is None:
            loop.regroup_soon()
            if (
                loop.ranks and not generations.is_holding
            ) or generations.snapshots.uploading_step is not None:
                return None
            self._deadline = now + self._grace_s
            roster.tell(roster.members, WindDown())
        for member in roster.members:
            generations.release(member)
        is_over = now >= self._deadline or not any(rank.is_alive for rank in ranks)
        return End(ExitCode.OK, STOPPED_BY_HAND) if is_over else None
