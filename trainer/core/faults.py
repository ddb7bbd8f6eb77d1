"""Turns an error in a step into the fault that a rank reports."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...ops.errors import is_out_of_memory
from ...ops.ipc.messages import Fault, Position
from ...ops.ipc.out_of_memory import first_step_to_split
from ...ops.ipc.rank_progress import Phase
from ...ops.schema.stored import Span
from ...storage.checkpoint.manifest import Damaged
from ..checkpoint.snapshot import Poisoned
from ..distributed.group import CollectiveTimeout, PeerLost
from ..features.recovery import Spike
from ..runtime.link import Abandoned
from ..step.stepper import NotFinite


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """What a rank was doing when an error was raised."""

    rank: int
    step: int
    phase: Phase
    position: Position | None
    # The data of the step, and of the last update that was applied.
    batch: Span | None
    applied: Span | None
    can_survive_oom: bool
    memory_report: Callable[[], str]


@dataclass(frozen=True)
class Outcome:
    # The last step that peers can finish without this rank.
    served_step: int = -1
    fault: Fault | None = None
    keeps_state: bool = True
    closes_group: bool = True


def outcome_of(error: Exception, attempt: Attempt) -> Outcome | None:
    """None for an error that a rank cannot recover from in its own process."""
    step, phase, position, batch = attempt.step, attempt.phase, attempt.position, attempt.batch
    # Peers cannot finish a state transfer or a validation without this rank, whatever state it holds.
    is_needed = phase in (Phase.RESTORING, Phase.VALIDATING)
    done = position.step if position and not is_needed else -1

    def fault(kind: Any, message: Any = error, step: int = step, **details: Any) -> Fault:
        return Fault(kind=kind, step=step, message=str(message), **details)

    match error:
        # Keep the group open, or a peer might report its closing as a fault.
        case CollectiveTimeout():
            return Outcome(done, closes_group=False)
        case Abandoned():
            return Outcome(done)
        case PeerLost():
            return Outcome(fault=fault("peer", f"a collective failed: {error}", rank=attempt.rank))
        case Damaged():
            return Outcome(fault=fault("damaged"))
        case NotFinite() if position:
            return Outcome(step, fault("nan", batch=batch, suspects=error.suspects))
        case NotFinite():  # The loop has applied the step already.
            return Outcome(step, fault("poisoned", batch=batch))
        case Spike():
            assert batch
            # Include the previous batch, whose update is as likely to be the cause as this batch is.
            window = Span(max(0, 2 * batch.start - batch.end), batch.end)
            return Outcome(step, fault("spike", batch=window), keeps_state=False)
        case Poisoned():
            poisoned = fault("poisoned", error, done, batch=attempt.applied or batch)
            return Outcome(done, poisoned, keeps_state=False)
    if not (is_out_of_memory(error) and attempt.can_survive_oom):
        return None
    out_of_memory = fault(
        "oom",
        f"rank {attempt.rank} ran out of memory while {phase.activity}: {str(error) or repr(error)}",
        rank=attempt.rank,
        split_from=first_step_to_split(phase, step) if batch and not is_needed else None,
        traceback="".join(traceback.format_exception(error)),
        report=attempt.memory_report(),
    )
    # Once the exchange is over, the peers can finish the step and send its result to this rank.
    return Outcome(step if phase is Phase.UPDATING else done, out_of_memory)


def drop_tracebacks(error: BaseException | None) -> None:
    """Their frames can form cycles, which would keep the failed step's tensors and connections."""
    while error is not None:
        error.__traceback__ = None
        error = error.__context__
