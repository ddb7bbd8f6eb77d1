"""Detects a job-wide deadlock: all ranks are alive but waiting, so no node reports a hang."""

from collections.abc import Mapping
from typing import TypeVar

from ...ops.ipc.rank_progress import Phase

Rank = TypeVar("Rank")


def find_deadlock(stuck: Mapping[Rank, Phase]) -> tuple[Rank, str] | None:
    """Returns the rank to blame and why, given each rank's phase in a job where none makes progress."""
    by_phase = {phase: rank for rank, phase in stuck.items()}
    if not by_phase.keys() <= {Phase.AWAITING_PEERS, Phase.AWAITING_PLAN, Phase.LEFT_LOOP}:
        return None
    if Phase.LEFT_LOOP in by_phase and len(by_phase) > 1:
        return by_phase[Phase.LEFT_LOOP], "left its loop by an exception, and has not exited"
    if Phase.AWAITING_PEERS in by_phase:
        return by_phase[Phase.AWAITING_PEERS], "and its peers are all waiting for each other"
    return None
