"""Every rank has a pulse or an excuse, and yet none will ever move. No node can tell this alone."""

from collections.abc import Mapping
from typing import TypeVar

from ...ops.ipc.rank_progress import Phase

Rank = TypeVar("Rank")


def find_deadlock(stuck: Mapping[Rank, Phase]) -> tuple[Rank, str] | None:
    """The rank to blame and what it did, given the phases of a job in which no rank has moved for long."""
    by_phase = {phase: rank for rank, phase in stuck.items()}
    if not by_phase.keys() <= {Phase.AWAITING_PEERS, Phase.AWAITING_PLAN, Phase.LEFT_LOOP}:
        return None
    if Phase.LEFT_LOOP in by_phase and len(by_phase) > 1:
        return by_phase[Phase.LEFT_LOOP], "left its loop by an exception, and has not exited"
    if Phase.AWAITING_PEERS in by_phase:
        return by_phase[Phase.AWAITING_PEERS], "and its peers are all waiting for each other"
    return None
