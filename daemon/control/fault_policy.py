"""Decides how to respond to a fault, as a pure function of the run record.

The response escalates each time a fault recurs without progress, and the last level is to give up.
"""

from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from ...ops.backoff import Backoff
from ...ops.errors import GaveUp
from ...ops.ipc.messages import Fault
from ...ops.schema.stored import CheckpointRef, Span, Split, micro_size_at
from ...storage.run.record import RunRecord, rolled_back

# The delay before a restart, which grows while a fault recurs without progress.
RESTART_BACKOFF = Backoff(0.25, 30)
MAX_SKIPS_IN_A_ROW = 4
WIDE_WINDOW_BATCHES = 8
# After this many OOMs the micro-batches are split, even if each OOM was at a different step.
_OOMS_BEFORE_SPLIT = 3


@dataclass(frozen=True)
class Limits:
    max_restarts: int
    # The script's own micro-batch size, once it is known.
    micro_size: int | None


@dataclass(frozen=True)
class Decision:
    record: RunRecord
    skip: Span | None = None
    split: Split | None = None
    rollback: CheckpointRef | None = None
    save_incident: bool = False


def decide(record: RunRecord, fault: Fault, limits: Limits, whole: list[CheckpointRef]) -> Decision:
    """`whole` holds the checkpoints not known to be damaged. Raises GaveUp."""
    budget = record.budget
    record = _with_budget(record, first_traceback=budget.first_traceback or fault.traceback or fault.stack)
    if fault.kind in ("nan", "poisoned", "spike", "oom"):
        record = _with_budget(record, step=max(budget.step, fault.step))
    match fault.kind:
        case "nan":
            return _not_finite(record, fault, whole)
        case "poisoned" | "spike":
            return _poisoned(record, fault, fault.batch, whole)
        case "oom":
            return _out_of_memory(record, fault, limits)
        case "node_lost" if budget.node_lost_step != fault.step:
            return Decision(_with_budget(record, node_lost_step=fault.step))
        case "diverged" if whole:
            return Decision(rolled_back(_restart(record, fault, limits), whole[-1]), rollback=whole[-1])
        case _:
            return Decision(_restart(record, fault, limits))


def _with_budget(record: RunRecord, **changes: Any) -> RunRecord:
    return replace(record, budget=replace(record.budget, **changes))


def _restart(record: RunRecord, fault: Fault, limits: Limits) -> RunRecord:
    budget, restarts = record.budget, record.budget.restarts
    if restarts >= limits.max_restarts:
        why = " without progress" if record.checkpoints else ""
        hint = "" if record.checkpoints else " Only a checkpoint that Outlast has made resets the count."
        raise GaveUp(
            f"gave up after {restarts} restart{'' if restarts == 1 else 's'}{why} "
            f"(--max-restarts is {limits.max_restarts}).{hint}\nThe last fault: {fault.message}",
            budget.first_traceback,
        )
    saved = max((ref.step for ref in record.checkpoints), default=0)
    # If each restart moved it, a run whose uploads outlast the gaps between faults could never pass it.
    step = budget.restart_step if restarts and budget.restart_step >= saved else fault.step
    return _with_budget(record, restarts=restarts + 1, restart_step=step)


def _out_of_memory(record: RunRecord, fault: Fault, limits: Limits) -> Decision:
    budget = record.budget
    again = budget.oom_step == fault.step or budget.ooms + 1 >= _OOMS_BEFORE_SPLIT
    record = _with_budget(record, ooms=budget.ooms + 1, oom_step=fault.step)
    if fault.split_from is None or limits.micro_size is None:
        return Decision(_restart(record, fault, limits))
    if not again:
        return Decision(record)
    # A step that has failed twice is being redone, so it needs the smaller size itself.
    first_step = fault.step if budget.oom_step == fault.step else fault.split_from
    size = micro_size_at(first_step, limits.micro_size, record.splits)
    if size == 1:
        raise GaveUp(
            f"out of memory at step {fault.step} with one sample in a micro-batch, so it cannot be split "
            f"further.\nThe last fault: {fault.message}",
            record.budget.first_traceback,
        )
    split = Split(first_step, (size + 1) // 2)
    splits = (*(earlier for earlier in record.splits if earlier.step != split.step), split)
    return Decision(replace(record, splits=splits), split=split)


def _not_finite(record: RunRecord, fault: Fault, whole: list[CheckpointRef]) -> Decision:
    budget, batch = record.budget, fault.batch
    assert batch
    # In a framework's loop a skipped batch still counts as a step, so there only the data tells.
    follows_skip = any(skip.end == batch.start for skip in budget.skipped_in_a_row)
    in_a_row = budget.skipped_in_a_row if budget.nan_step == fault.step or follows_skip else ()
    record = _with_budget(record, nan_batch=batch, nan_step=fault.step, skipped_in_a_row=in_a_row)
    if batch != budget.nan_batch:
        return Decision(record)
    if len(in_a_row) < MAX_SKIPS_IN_A_ROW:
        record = _with_budget(
            replace(record, skips=(*record.skips, batch)), skipped_in_a_row=(*in_a_row, batch)
        )
        return Decision(record, skip=batch, save_incident=not in_a_row and not budget.rollbacks)

    # So many bad batches suggest bad weights, so undo their skips and roll back.
    record = replace(record, skips=tuple(skip for skip in record.skips if skip not in in_a_row))
    first = budget.skipped_in_a_row[0]
    window = Span(max(0, first.start - (first.end - first.start)), batch.end)
    return _poisoned(record, fault, window, whole)


def _poisoned(record: RunRecord, fault: Fault, window: Span | None, whole: list[CheckpointRef]) -> Decision:
    budget = record.budget
    got_further = budget.rollbacks and fault.step > budget.rollback_step
    level = budget.rollbacks if got_further else budget.rollbacks + 1
    if level > 3 or not whole:
        still = (
            "the loss still spikes"
            if fault.kind == "spike"
            else "training is still non-finite (NaN or infinity)"
        )
        raise GaveUp(
            f"gave up at step {fault.step}: {still} after "
            f"{budget.rollbacks} rollbacks and skipping data.\nThe last fault: {fault.message}\n"
            "Check the data, the loss and the learning rate."
        )
    record = _with_budget(
        record, rollbacks=level, rollback_step=fault.step, nan_batch=None, nan_step=None, skipped_in_a_row=()
    )
    if level == 1 or window is None or fault.batch is None:
        return Decision(rolled_back(record, whole[-1]), rollback=whole[-1])

    if level == 3:
        whole = whole[:-1] or whole
        reach = WIDE_WINDOW_BATCHES * (fault.batch.end - fault.batch.start)
        window = Span(window.start - reach, window.end)
    # Data that the oldest checkpoint has already trained on cannot be skipped.
    window = Span(max(window.start, whole[0].cursor), window.end)
    target = [ref for ref in whole if ref.cursor <= window.start][-1]
    record = replace(rolled_back(record, target), skips=(*record.skips, window))
    return Decision(record, skip=window, rollback=target)
