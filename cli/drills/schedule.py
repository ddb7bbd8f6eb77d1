"""Decides which fault is injected after which step. The same seed gives the same schedule."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from ...ops.errors import UsageError

ADD = "add-node"
RANK_FAULTS = ("kill-rank", "hang", "nan")
NODE_LOSSES = ("kill-node", "kill-coordinator", "freeze-node", "preempt", "kill-two-nodes")
# These test what a recovery from memory falls back to. They strike only if they are named.
FALLBACK_FAULTS = ("kill-twice", "flip-bit", "kill-two-nodes")
FAULTS = tuple(dict.fromkeys((*RANK_FAULTS, *NODE_LOSSES, ADD, *FALLBACK_FAULTS)))
# Without a Trainer or a Guard, Outlast cannot see a NaN, or tell a hang from a long validation.
NEED_A_TRAINER = ("hang", "nan")
_STEPS_FOR_A_FAULT = 3


@dataclass(frozen=True)
class Planned:
    step: int
    fault: str


def schedule(faults: Sequence[str], steps: int, least: int, most: int, rng: random.Random) -> list[Planned]:
    """Starts on `least` nodes. Adds a node before any loss that would leave too few, up to `most`."""
    order, nodes = [], least
    for fault in faults:
        if fault in NODE_LOSSES and nodes == least < most:
            order.append(ADD)
            nodes += 1
        if fault != ADD or nodes < most:
            order.append(fault)
            nodes = max(least, nodes + (fault == ADD) - (fault in NODE_LOSSES))
    gap = (steps - 1) // (len(order) + 1)
    if gap < _STEPS_FOR_A_FAULT:
        needed = (len(order) + 1) * _STEPS_FOR_A_FAULT + 1
        raise UsageError(
            f"the script did {steps} steps, and {len(order)} faults need {needed}.\n"
            "Let it train for longer, or name fewer with --faults."
        )
    slack = gap - _STEPS_FOR_A_FAULT
    return [
        Planned(gap * number - rng.randint(0, slack // 2), fault) for number, fault in enumerate(order, 1)
    ]
