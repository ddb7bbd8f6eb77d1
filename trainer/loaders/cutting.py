"""Cuts the batches of a layout into the pieces that today's ranks compute."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from ..distributed.tree import leaves_of
from .layout import Layout

# The rows of the batch that a rank of the layout has in a round of the step. Empty if it has none.
Batches = Callable[[int, int], Sequence[Any]]


@dataclass(frozen=True)
class Cutting:
    """A step's batches lie in a row, rank after rank, and a piece is a stretch of that row."""

    layout: Layout
    # This rank's stretches. It pads them with passes of no weight, up to `passes`.
    stretches: tuple[tuple[Fraction, Fraction], ...]
    passes: int
    # True if the pieces are the very batches that the script's loader gives this rank.
    is_whole: bool

    @classmethod
    def of(cls, layout: Layout, rank: int, world_size: int, micro_size: int | None) -> "Cutting":
        """With no `micro_size`, each rank gets one piece of whatever size that takes."""
        if micro_size is None and layout.batch_size:
            count = min(world_size, layout.global_size)
        else:
            # Batches are never joined, because each may have a shape or a length of its own.
            parts = math.ceil(layout.batch_size / (micro_size or 1))
            parts = max(parts, math.ceil(world_size / layout.batches))
            count = layout.batches * max(1, min(parts, layout.batch_size))
        width = Fraction(layout.batches, count)
        stretches = tuple((n * width, (n + 1) * width) for n in leaves_of(rank, world_size, count))
        is_whole = world_size == layout.ranks and count == layout.batches
        return cls(layout, stretches, math.ceil(count / world_size), is_whole)

    @property
    def ranks(self) -> list[int]:
        """The layout's ranks whose batches this rank needs."""
        numbers = {n for start, end in self.stretches for n in range(math.floor(start), math.ceil(end))}
        return sorted({number // self.layout.accumulate for number in numbers})

    def cut(self, batches: Batches) -> list[tuple[list[Any], float]]:
        """The rows of each piece that has any, and how many batches they amount to."""
        pieces = []
        for start, end in self.stretches:
            rows, portion = [], 0.0
            for number in range(math.floor(start), math.ceil(end)):
                batch = batches(*divmod(number, self.layout.accumulate))
                first, last = (math.ceil(min(max(at - number, 0), 1) * len(batch)) for at in (start, end))
                rows += batch[first:last]
                portion += (last - first) / max(len(batch), 1)
            if rows:
                pieces.append((rows, portion))
        return pieces
