"""What a rank would like to happen between two steps. It happens on all ranks if any asks for it."""

from collections.abc import Iterable

import msgspec


class StepVotes(msgspec.Struct, frozen=True, array_like=True):
    # Its shared memory still holds a snapshot that is being uploaded.
    hold_snapshot: bool = False
    save: bool = False
    regroup: bool = False
    stop: bool = False


def combined(votes: Iterable[StepVotes]) -> StepVotes:
    return StepVotes(*map(any, zip(*map(msgspec.structs.astuple, votes), strict=True)))
