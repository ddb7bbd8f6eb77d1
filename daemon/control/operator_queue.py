"""Works through an operator's requests, for an agent or for a script under plain `python`."""

from ...ops.errors import UsageError
from ...storage.run.requests import Request
from .run_state import RunState


class OperatorQueue:
    def __init__(self, run_state: RunState) -> None:
        self.is_stopping = False
        self._run_state = run_state
        # The pending save requests, each with the step that it needs saved.
        self._saves: dict[Request, int] = {}

    @property
    def step_to_save(self) -> int | None:
        return max(self._saves.values(), default=None)

    def take(self, request: Request, step: int) -> bool:
        """True if the run has been rolled back, so that its ranks must regroup."""
        run_state = self._run_state
        if request.id in run_state.run.record.answers:
            return False
        if request.action == "save":
            self._saves.setdefault(request, step)
        elif request.action == "stop":
            if not self.is_stopping:
                run_state.emit("stop_requested", step)
            self.is_stopping = True
            run_state.goodput.lose_time_to("shutdown")
        elif self.is_stopping or run_state.end_step is not None:
            run_state.answer(request.id, step, "the run is ending.\nRoll it back once it has exited.")
        else:
            try:
                run_state.roll_back(request.id, request.step, from_step=step)
                return True
            except UsageError as error:
                run_state.answer(request.id, step, str(error))
        return False

    def answer_saves(self, step: int, why_not: str = "") -> None:
        run_state = self._run_state
        saved = run_state.saved_step
        for request, wanted in list(self._saves.items()):
            # A recovery may have gone back before the step that was asked for.
            self._saves[request] = wanted = min(wanted, step)
            if why_not:
                run_state.answer(request.id, step, why_not)
            elif saved is not None and saved >= wanted:
                run_state.answer(request.id, saved)
            else:
                continue
            del self._saves[request]
