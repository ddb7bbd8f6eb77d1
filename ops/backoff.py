"""How long to wait before trying again."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from . import system

# Keeps nodes that failed together from trying again together.
_JITTER = 0.25
_MAX_DOUBLINGS = 32


@dataclass(frozen=True)
class Backoff:
    """Doubles from `first_s` up to `longest_s`. Each delay then varies at random by up to a quarter."""

    first_s: float
    longest_s: float

    def delay_s(self, failures: int) -> float:
        """The delay after this many consecutive failures."""
        if failures < 1:
            return 0
        nominal_s = min(self.first_s * 2 ** min(failures - 1, _MAX_DOUBLINGS), self.longest_s)
        return nominal_s * system.uniform(1 - _JITTER, 1 + _JITTER)

    def delays(self) -> Iterator[float]:
        return map(self.delay_s, itertools.count(1))
