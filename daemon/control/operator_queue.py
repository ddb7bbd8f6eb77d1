"""Works through an operator's requests, for an agent or for a script under plain `python`."""

from ...ops.errors import UsageError
from ...storage.run.requests import Request
from .run_state import Ledger


class Desk:
    def __init__(self, ledger: Ledger) -> None:
        self.is_stopping = False
        self._ledger = ledger
        # Each with the step that it asks for.
        self._saves: dict[Request, int] = {}

    @property
    def step_to_save(self) -> int | None:
        return max(self._saves.values(), default=None)

    def take(self, request: Request, step: int) -> bool:
        """True if the run has been rolled back, so that its ranks must regroup."""
        ledger = self._ledger
        if request.id in ledger.run.record.answers:
            return False
        if request.action == "save":
            self._saves.setdefault(request, step)
        elif request.action == "stop":
            if not self.is_stopping:
                ledger.emit("stop_requested", step)
            self.is_stopping = True
            ledger.accountant.blame("shutdown")
        elif self.is_stopping or ledger.end_step is not None:
            ledger.answer(request.id, step, "the run is ending.\nRoll it back once it has exited.")
        else:
            try:
                ledger.roll_back(request.id, request.step, from_step=step)
                return True
            except UsageError as error:
                ledger.answer(request.id, step, str(error))
        return False

    def answer_saves(self, step: int, why_not: str = "") -> None:
        ledger = self._ledger
        saved = ledger.saved_step
        for request, wanted in list(self._saves.items()):
            # A recovery may have gone back before the step that was asked for.
            self._saves[request] = wanted = min(wanted, step)
            if why_not:
                ledger.answer(request.id, step, why_not)
            elif saved is not None and saved >= wanted:
                ledger.answer(request.id, saved)
            else:
                continue
            del self._saves[request]
