"""Explains where a drill's two runs diverge, and the most likely cause."""

from ...ops.schema.events import Event
from ..common.parsing import one_line
from .history import Moment, differing


def explain(calm: Moment, faulted: Moment, has_trainer: bool, decisions: list[Event]) -> str:
    first, *others = differing(calm, faulted) or ["the list of tensors"]
    where = f"at step {calm.step}" if has_trainer or not faulted.after else f"after step {calm.step - 1}"
    more = f" and {len(others)} more" if others else ""
    after = f", after the fault {faulted.after}" if faulted.after else ", before any fault"
    cause = _likely_cause(calm, faulted, has_trainer, decisions)
    return f"They first differ {where}{after}, in {one_line(first)}{more}.\nThe likely cause: {cause}"


def _likely_cause(calm: Moment, faulted: Moment, has_trainer: bool, decisions: list[Event]) -> str:
    if decision := next((event for event in decisions if event["step"] == faulted.step), None):
        what = (
            "skipped a batch that was not finite" if decision["kind"] == "skip" else "split the micro-batch"
        )
        return f"Outlast {what} there, which changes the result on purpose."
    if not faulted.after:
        return (
            "the script is not repeatable. Look for a random generator that is not seeded, a use of the "
            "time or of a set's order, or a kernel that is not deterministic."
        )
    if not has_trainer:
        return (
            "the script's own checkpoint lacks something, such as the optimizer, the scheduler, the random "
            "generators or the place in the data."
        )
    hidden_state = (
        "state that the Trainer does not know of, such as a counter, a scheduler or a random generator of "
        "the script's own, or a change made in the loop's body. Give it to the Trainer, and change it only "
        "inside the step."
    )
    if faulted.world_size != calm.world_size:
        return f"the step depends on the rank or the number of ranks, or on {hidden_state}"
    return hidden_state
