"""A rank's requests for what to do between two steps. All ranks act on a request if any rank makes it."""

from collections.abc import Iterable

import msgspec


class StepVotes(msgspec.Struct, frozen=True, array_like=True):
    # Delays the next snapshot, because this rank's slot holds one that is still being uploaded.
    hold_snapshot: bool = False
    save: bool = False
    regroup: bool = False
    stop: bool = False
    # Delay the next snapshot in memory: the last is still being copied, or its cost is not yet earned.
    memory_is_busy: bool = False
    memory_is_early: bool = False


def combined(votes: Iterable[StepVotes]) -> StepVotes:
    return StepVotes(*map(any, zip(*map(msgspec.structs.astuple, votes), strict=True)))
