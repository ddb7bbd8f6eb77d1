"""The fixed binary tree over which gradients are summed.

Its leaves are the micro-batches, and its nodes are runs of 2^k leaves that start at a multiple of 2^k.
The largest such nodes are then added from right to left. The same pairs are added whichever rank does it,
so the sum has the same bits on any number of ranks.
"""

import functools
from typing import Any


def leaves_of(rank: int, world_size: int, leaves: int) -> range:
    """The leaves (micro-batch indices) that a rank computes. Rank 0 always has the first."""
    each, extra = divmod(leaves, world_size)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))


def children_of(node: range) -> tuple[range, range]:
    """The two nodes that are added to make this one. `node` may also be a run of the largest nodes."""
    half = 1 << (len(node) - 1).bit_length() - 1
    return node[:half], node[half:]


def subtrees(leaves: range) -> list[range]:
    """The largest nodes that together cover these leaves."""
    nodes, start = [], leaves.start
    while start < leaves.stop:
        size = 1
        while start % (2 * size) == 0 and start + 2 * size <= leaves.stop:
            size *= 2
        nodes.append(range(start, start + size))
        start += size
    return nodes


@functools.lru_cache(maxsize=8)
def subtrees_by_rank(world_size: int, leaves: int) -> list[list[range]]:
    return [subtrees(leaves_of(rank, world_size, leaves)) for rank in range(world_size)]


class TreeSum:
    """Takes nodes from left to right, and adds in place as soon as two are siblings."""

    def __init__(self) -> None:
        self._stack: list[tuple[range, Any]] = []

    def add(self, node: range, value: Any) -> None:
        while sibling := self.pop_sibling(node):
            node, left = sibling
            left += value
            value = left
        self._stack.append((node, value))

    def pop_sibling(self, node: range) -> tuple[range, Any] | None:
        """If the last node is this node's sibling, pops it, and returns their parent and its value."""
        if not self._stack:
            return None
        left = self._stack[-1][0]
        if len(left) != len(node) or left.start % (2 * len(node)):
            return None
        return range(left.start, node.stop), self._stack.pop()[1]

    def partials(self) -> list[Any]:
        return [value for _, value in self._stack]

    def total(self) -> Any:
        *lefts, total = self.partials()
        for left in reversed(lefts):
            left += total
            total = left
        return total
