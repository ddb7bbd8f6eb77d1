"""Pure functions that choose which nodes train. Each prefers the nodes that come first."""

import collections
import functools
import math
from collections.abc import Hashable, Sequence
from typing import TypeVar

from ..settings import Pool
from .world_sizes import BEST, SizeRule

Node = TypeVar("Node", bound=Hashable)


def choose(sizes: Sequence[int], pool: Pool, rule: SizeRule | None = None) -> tuple[int, ...]:
    """The indices of the nodes to train on, given each node's rank count. Empty if no choice is allowed."""
    first = tuple(range(min(len(sizes), pool.max_nodes))) if len(sizes) >= pool.min_nodes else ()
    is_free = not rule or rule.preference(sum(sizes[: len(first)])) == BEST
    return (
        first if not first or (is_free and not pool.world_size_divides) else _search(tuple(sizes), pool, rule)
    )


@functools.lru_cache(maxsize=16)
def _search(sizes: tuple[int, ...], pool: Pool, rule: SizeRule | None) -> tuple[int, ...]:
    divides = pool.world_size_divides
    # The best choice for each world size and number of nodes.
    best: dict[tuple[int, int], tuple[int, ...]] = {(0, 0): ()}
    for index, size in enumerate(sizes):
        for (world_size, nodes), chosen in list(best.items()):
            if world_size + size <= (divides or math.inf) and nodes < pool.max_nodes:
                key, more = (world_size + size, nodes + 1), (*chosen, index)
                best[key] = min(best.get(key, more), more)
    allowed = [
        (-preference, -world_size, chosen)
        for (world_size, nodes), chosen in best.items()
        if nodes >= pool.min_nodes and not (divides and divides % world_size)
        if (preference := rule.preference(world_size) if rule else BEST)
    ]
    return min(allowed, default=(0, 0, ()))[2]


def cut_off(priority: dict[Node, int], cuts: set[tuple[Node, Node]]) -> set[Node]:
    """The nodes to leave out, lowest priority first, so that no pair in `cuts` remains."""
    left_out: set[Node] = set()
    while remaining := {frozenset(cut) for cut in cuts if left_out.isdisjoint(cut)}:
        counts = collections.Counter(node for cut in remaining for node in cut)
        involved = [node for node in reversed(priority) if node in counts]
        left_out.add(min(involved, key=lambda node: (priority[node], -counts[node])))
    return left_out
