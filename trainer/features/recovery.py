"""A Trainer's optional protection against loss spikes and a fragmented CUDA cache."""

import collections
import statistics
from dataclasses import dataclass

from ..common.results import require_count, require_number

# Converts a median absolute deviation to a standard deviation, for a normal distribution.
_DEVIATIONS_TO_SIGMA = 1.4826
# A floor on sigma, as a fraction of the median. Without it, any noise on a flat loss would be a spike.
_LEAST_SIGMA_OF_MEDIAN = 0.01


@dataclass(frozen=True, kw_only=True)
class Recovery:
    """A loss over `spike_sigmas` sigmas above the median of the last `spike_window` steps is a fault.

    `empty_cache_every` is the number of steps between calls to torch.cuda.empty_cache(). Both features are
    off by default.
    """

    spike_sigmas: float | None = None
    spike_window: int = 100
    empty_cache_every: int | None = None

    def __post_init__(self) -> None:
        require_count("spike_window", self.spike_window, least=5)
        if self.spike_sigmas is not None:
            require_number("spike_sigmas", self.spike_sigmas, above=0)
        if self.empty_cache_every is not None:
            require_count("empty_cache_every", self.empty_cache_every)


class Spike(Exception):
    """Every rank raises this at the same step."""


class SpikeDetector:
    def __init__(self, recovery: Recovery) -> None:
        self._sigmas = recovery.spike_sigmas
        self._losses: collections.deque[float] = collections.deque(maxlen=recovery.spike_window)

    def check(self, loss: float) -> None:
        if self._sigmas is None or len(self._losses) != self._losses.maxlen:
            return
        median = statistics.median(self._losses)
        sigma = _DEVIATIONS_TO_SIGMA * statistics.median(abs(each - median) for each in self._losses)
        if loss > median + self._sigmas * max(sigma, _LEAST_SIGMA_OF_MEDIAN * abs(median)):
            raise Spike(f"the loss is {loss:.4g}, after a median of {median:.4g}")

    def add(self, loss: float) -> None:
        if self._sigmas is not None:
            self._losses.append(loss)

    def state_dict(self) -> list[float]:
        return list(self._losses)

    def load_state_dict(self, saved: list[float] | None) -> None:
        self._losses.clear()
        self._losses.extend(saved or ())
