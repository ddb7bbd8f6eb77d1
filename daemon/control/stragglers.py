"""Finds the ranks that compute much more slowly than the others. Time spent waiting is not counted."""

import statistics
from collections.abc import Sequence

from ...ops.ipc.messages import ComputeTime
from ...ops.schema.events import Emit

STEPS_IN_A_ROW = 10
_SLOWDOWN = 1.5
# A smaller delay is noise on a busy machine.
_LEAST_DELAY_S = 0.02


class Stragglers:
    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._ranks: list[tuple[str, int]] = []
        # For each rank, the steps in a row that contradict its current status, straggler or not.
        self._streaks: dict[tuple[str, int], int] = {}
        self.slowdowns: dict[tuple[str, int], float] = {}

    def start_generation(self, nodes: Sequence[str]) -> None:
        """`nodes` names the node of each rank."""
        self._ranks = [(node, rank) for rank, node in enumerate(nodes)]
        self._streaks = {key: self._streaks[key] for key in self._ranks if key in self._streaks}
        self.slowdowns = {key: self.slowdowns[key] for key in self._ranks if key in self.slowdowns}

    def observe(self, step: int, compute_times: Sequence[ComputeTime]) -> None:
        working = {
            key: compute_time
            for key, compute_time in zip(self._ranks, compute_times, strict=False)
            if compute_time.samples
        }
        if len(working) < 2:
            return
        usual = statistics.median_low(
            compute_time.seconds / compute_time.samples for compute_time in working.values()
        )
        for key, compute_time in working.items():
            slowdown = compute_time.seconds / max(usual * compute_time.samples, 1e-9)
            is_slow = (
                slowdown >= _SLOWDOWN
                and compute_time.seconds - usual * compute_time.samples >= _LEAST_DELAY_S
            )
            self._update(key, is_slow, round(slowdown, 2), step)

    def _update(self, key: tuple[str, int], is_slow: bool, slowdown: float, step: int) -> None:
        is_straggler = key in self.slowdowns
        self._streaks[key] = 0 if is_slow == is_straggler else self._streaks.get(key, 0) + 1
        changes = self._streaks[key] >= STEPS_IN_A_ROW
        if is_slow and (is_straggler or changes):
            self.slowdowns[key] = slowdown
        if not changes:
            return
        self._streaks[key] = 0
        if is_slow:
            self._emit("straggler", step, node=key[0], rank=key[1], slowdown=slowdown)
        else:
            del self.slowdowns[key]
            self._emit("straggler_recovered", step, node=key[0], rank=key[1])
