"""Spaces snapshots in memory so that they take at most a fixed share of the training time."""

import collections
import statistics

# The promise is 2%. The rest is for what a rank cannot measure, such as the caches that a copy empties.
_SHARE = 0.018
# The most of a core that agents spend on one rank's snapshots, to hash, encrypt and copy them.
_AGENTS_SHARE = 0.15
# Until one has been timed.
_ASSUMED_BYTES_PER_S = 2e9


class Budget:
    def __init__(self, size: int, now: float) -> None:
        self._costs = collections.deque([size / _ASSUMED_BYTES_PER_S], maxlen=5)
        self._since, self._saved_s = now, 0.0

    def allows(self, now: float) -> bool:
        return self._earned_s(now) >= self._cost_s

    def spend(self, now: float) -> None:
        # Steps are whole, so some time is usually left over. Keeping it brings the mean up to the share.
        self._saved_s = min(max(self._earned_s(now) - self._cost_s, 0), self._cost_s / 2)
        self._since = now

    def note_cost(self, own_s: float, agents_s: float = 0, processor_share: float = 0) -> None:
        # The agents' work delays a rank that keeps its core busy, and fits in if that is half idle.
        delay_s = agents_s * min(max(2 * processor_share - 1, 0), 1)
        self._costs.append(max(own_s + delay_s, agents_s * _SHARE / _AGENTS_SHARE))

    @property
    def _cost_s(self) -> float:
        return statistics.median_low(self._costs)

    def _earned_s(self, now: float) -> float:
        return self._saved_s + (now - self._since) * _SHARE
