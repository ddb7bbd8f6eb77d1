"""The geometry of the report's charts, in the units of an SVG view box."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

Point = tuple[float, float]

WIDTH = 1000
LEFT, RIGHT, TOP, BOTTOM = 56, 20, 26, 26
_MOST_POINTS = 460
_ROUND_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)


class Points(Protocol):
    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Point]: ...


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: list[tuple[float, str]]
    is_log: bool = False

    def share(self, value: float) -> float:
        scale: Callable[[float], float] = math.log if self.is_log else lambda each: each / 2
        value = min(max(value, self.low), self.high)
        return (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))


@dataclass(frozen=True)
class Chart:
    across: Axis
    up: Axis
    height: int

    def x(self, value: float) -> float:
        return round(LEFT + self.across.share(value) * (WIDTH - LEFT - RIGHT), 1)

    def y(self, value: float) -> float:
        return round(self.height - BOTTOM - self.up.share(value) * (self.height - TOP - BOTTOM), 1)

    def line(self, points: Sequence[Point]) -> str:
        return " ".join(f"{self.x(x)},{self.y(y)}" for x, y in points)

    def curve(self, points: Points) -> tuple[str, str]:
        """Groups points that are too close to draw apart. Returns their median line and min-max band."""
        size, rest = math.ceil(len(points) / _MOST_POINTS) or 1, iter(points)
        medians, lows, highs = [], [], []
        while stretch := list(itertools.islice(rest, size)):
            x, values = stretch[-1][0], [y for _, y in stretch]
            medians.append((x, statistics.median_low(values)))
            lows.append((x, min(values)))
            highs.append((x, max(values)))
        return self.line(medians), self.line(lows + highs[::-1])

    def stairs(self, changes: Sequence[Point]) -> str:
        corners, level = [], 0.0
        for x, y in changes:
            corners += [(x, level), (x, level := y)]
        return self.line([*corners, (changes[-1][0], 0)])


def count_axis(high: float, ticks: int) -> Axis:
    high = max(high, 1)
    every = max(1, _round_step(high / ticks))
    return Axis(0, high, [(tick, f"{tick:,.0f}") for tick in _multiples(every, 0, high)])


def value_axis(values: Sequence[float]) -> Axis:
    low, high = min(values), max(values)
    if low > 0 and high / low > 30:
        powers = range(math.ceil(math.log10(low)), math.floor(math.log10(high)) + 1)
        factors = (1, 3) if len(powers) < 4 else (1,)
        kept = range(powers.start - 1, powers.stop, len(powers) // 8 + 1)
        ticks = [factor * 10.0**power for power in kept for factor in factors]
        return Axis(low, high, [(tick, f"{tick:g}") for tick in ticks if low <= tick <= high], is_log=True)
    margin = max(high / 50 - low / 50, abs(high) * 1e-4) or 1
    low, high = low - margin, high + margin
    ticks = _multiples(_round_step(high / 6 - low / 6), low, high)
    return Axis(low, high, [(tick, f"{tick:.5g}") for tick in ticks])


def time_axis(start: float, end: float, label: Callable[[float], str]) -> Axis:
    span = max(end - start, 1)
    every = next((each for each in _ROUND_SECONDS if span / each <= 8), 86400 * _round_step(span / 86400 / 8))
    return Axis(start, start + span, [(start + tick, label(tick)) for tick in _multiples(every, 0, span)])


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= least)


def _multiples(every: float, low: float, high: float) -> list[float]:
    return [number * every for number in range(math.ceil(low / every), math.floor(high / every) + 1)]
