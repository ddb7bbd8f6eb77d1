"""The states that a run went through, and where two runs first diverge."""

import array
import itertools
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ...ops.ipc.drill_channel import Stepped


@dataclass(frozen=True)
class Moment:
    step: int
    world_size: int
    # The last fault that was injected before this step.
    after: str | None
    names: tuple[str, ...]
    hashes: bytes


class History:
    def __init__(self) -> None:
        self.last: Stepped | None = None
        self.first_loss: float | None = None
        self.first_sketches: dict[str, tuple[float, ...]] = {}
        self.steps_done = 0
        # For a Trainer, the latest state at each step number. Otherwise, every step that was run, in order.
        self.moments: dict[int, Moment] = {}
        self._names: tuple[str, ...] = ()
        self._times: list[float] = []

    @property
    def final(self) -> Moment:
        return self.moments[max(self.moments)]

    @property
    def step_times(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self._times)] or [0.0]

    @property
    def usual_step_s(self) -> float:
        return statistics.median(self.step_times)

    def add(self, stepped: Stepped, after: str | None, now: float) -> int:
        """Returns the step's number. An unchanged script's steps are counted through all its restarts."""
        self.last, self.steps_done = stepped, self.steps_done + 1
        self.first_loss = stepped.loss if self.first_loss is None else self.first_loss
        self.first_sketches = self.first_sketches or stepped.sketches
        self._times.append(now)
        if (names := tuple(stepped.hashes)) != self._names:
            self._names = names
        step = self.steps_done if stepped.step is None else stepped.step
        hashes = array.array("Q", stepped.hashes.values()).tobytes()
        self.moments[step] = Moment(step, stepped.world_size, after, self._names, hashes)
        return step


class Distance(NamedTuple):
    """Roughly how far apart two final states are, relative to their norm and to their change in training."""

    of_norm: float
    of_movement: float


def distance(calm: History, faulted: History) -> Distance | None:
    """None if the runs have no comparable sketches, as when the result must be bit-exact."""
    ours, theirs = (each.last.sketches if each.last else {} for each in (calm, faulted))
    if not ours or ours.keys() != theirs.keys():
        return None
    by_part: dict[str, list[str]] = {}
    for name in ours:
        by_part.setdefault(name.partition("/")[0], []).append(name)

    def gap(names: list[str], to: dict[str, tuple[float, ...]]) -> float:
        pairs = (itertools.zip_longest(ours[name], to.get(name, ()), fillvalue=0) for name in names)
        return math.hypot(*(max(abs(a - b) for a, b in each) for each in pairs))

    def worst(scale: Callable[[list[str]], float]) -> float:
        return max(gap(names, theirs) / max(scale(names), 1e-30) for names in by_part.values())

    return Distance(
        worst(lambda names: math.hypot(*(ours[name][0] for name in names))),
        worst(lambda names: gap(names, calm.first_sketches)),
    )


def differing(one: Moment, other: Moment) -> list[str]:
    ours, theirs = (
        dict(zip(each.names, array.array("Q", each.hashes), strict=True)) for each in (one, other)
    )
    return [name for name in ours | theirs if ours.get(name) != theirs.get(name)]


def first_difference(
    calm: History, faulted: History, has_trainer: bool, has_ended: bool
) -> tuple[Moment, Moment] | None:
    """Both runs' states at the first step where they differ. None if the runs ended identically."""
    if calm.final.hashes == faulted.final.hashes:
        return None
    at_the_end = (calm.final, faulted.final) if has_ended else None
    if has_trainer:
        pairs = (
            (calm.moments[step], faulted.moments[step])
            for step in sorted(calm.moments.keys() & faulted.moments)
        )
        return next((pair for pair in pairs if pair[0].hashes != pair[1].hashes), at_the_end)
    # An unchanged script reports no step numbers, so each of its states is looked up in the calm run.
    steps_by_state, matched = {moment.hashes: step for step, moment in calm.moments.items()}, 0
    for moment in faulted.moments.values():
        if moment.hashes not in steps_by_state:
            return calm.moments.get(matched + 1, calm.final), moment
        matched = steps_by_state[moment.hashes]
    return at_the_end
