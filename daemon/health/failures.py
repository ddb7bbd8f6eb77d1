"""Builds the Fault for a rank whose process has failed."""

from ...ops.ipc.messages import Fault
from ...ops.ipc.rank_progress import Phase
from ..workers.rank import Rank

_BEFORE_EXCHANGE = (Phase.WARMING_UP, Phase.LOADING, Phase.COMPUTING)
# An OOM here may be due to the forward pass, but peers may have finished the step, so split from the next.
_AFTER_COMPUTING = (Phase.EXCHANGING, Phase.AWAITING_PEERS, Phase.UPDATING, Phase.LOOP_BODY)


def crash(rank: Rank, what: str, traceback: str = "") -> Fault:
    message = f"rank {rank.in_world} {what}"
    return Fault(
        kind="crash", step=rank.progress.step, rank=rank.in_world, message=message, traceback=traceback
    )


def out_of_memory(rank: Rank, message: str, report: str, traceback: str = "") -> Fault:
    phase, step = rank.progress.phase, rank.progress.step
    split_from = step if phase in _BEFORE_EXCHANGE else step + 1 if phase in _AFTER_COMPUTING else None
    return Fault(
        kind="oom",
        step=step,
        rank=rank.in_world,
        message=message,
        split_from=split_from,
        report=report,
        traceback=traceback,
    )
