"""Builds the Fault for a rank whose process has failed."""

from ...ops.ipc.messages import Fault
from ...ops.ipc.out_of_memory import first_step_to_split
from ..workers.rank import Rank


def crash(rank: Rank, what: str, traceback: str = "") -> Fault:
    message = f"rank {rank.in_world} {what}"
    return Fault(
        kind="crash", step=rank.progress.step, rank=rank.in_world, message=message, traceback=traceback
    )


def out_of_memory(rank: Rank, message: str, report: str, traceback: str = "") -> Fault:
    step = rank.progress.step
    return Fault(
        kind="oom",
        step=step,
        rank=rank.in_world,
        message=message,
        split_from=first_step_to_split(rank.progress.last_loop_phase, step),
        report=report,
        traceback=traceback,
    )
