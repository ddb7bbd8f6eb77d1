"""Who sends which partial sums to whom, so that every rank ends with the tree's total.

A bucket is cut into columns. The ranks of a node first sum what they hold, each for some of the columns.
Between nodes, each addition is placed where the fewest operands have to move, which is recursive halving if
each node holds one subtree. The totals are then gathered, between nodes and inside each.
"""

import collections
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from .tree import children_of, leaves_of, subtrees


class Part(NamedTuple):
    """Some columns of the sum over a subtree's leaves."""

    subtree: range
    columns: range


class Round(NamedTuple):
    """Some additions, and then one all-to-all."""

    # The parts to compute from their children. None in a list depends on another in it.
    additions: list[list[Part]]
    # Each part with its peer, in the order of the peers.
    sends: list[tuple[int, Part]]
    receives: list[tuple[int, Part]]


class Schedule(NamedTuple):
    """One rank's. What it receives in the last round is the whole total, in order."""

    columns: int
    rounds: list[Round]


class _Placement(NamedTuple):
    # The nodes on which a subtree's sum can be made with the fewest moves, and the rounds that it takes.
    nodes: tuple[int, ...]
    rounds: int


@functools.lru_cache(maxsize=8)
def schedule_of(rank: int, node_sizes: tuple[int, ...], leaves: int) -> Schedule:
    return _Builder(rank, _topology(node_sizes, leaves)).build()


class _Topology:
    def __init__(self, node_sizes: tuple[int, ...], leaves: int) -> None:
        self.root, self.world_size = range(leaves), sum(node_sizes)
        starts = itertools.accumulate(node_sizes, initial=0)
        self.ranks = [range(*ends) for ends in itertools.pairwise(starts)]
        self.leaves = [range(self.leaves_of(of[0]).start, self.leaves_of(of[-1]).stop) for of in self.ranks]
        self._node_of = [node for node, own in enumerate(self.leaves) for _ in own]
        self.placements: dict[range, _Placement] = {}
        self.owners = self._place(self.root).nodes
        # A slice is one rank's share inside a node. It has one column for each owner of the total.
        self.slices = max(node_sizes)

    def leaves_of(self, rank: int) -> range:
        return leaves_of(rank, self.world_size, len(self.root))

    def is_on_one_node(self, subtree: range) -> bool:
        return self._node_of[subtree[0]] == self._node_of[subtree[-1]]

    def rank_for(self, node: int, slice_number: int) -> int:
        return self.ranks[node][slice_number * len(self.ranks[node]) // self.slices]

    def _place(self, subtree: range) -> _Placement:
        if self.is_on_one_node(subtree):
            placement = _Placement((self._node_of[subtree[0]],), 0)
        else:
            left, right = map(self._place, children_of(subtree))
            nodes = set(left.nodes).intersection(right.nodes) or {*left.nodes, *right.nodes}
            rounds = max(each.rounds + (not nodes.issubset(each.nodes)) for each in (left, right))
            placement = _Placement(tuple(sorted(nodes)), rounds)
        self.placements[subtree] = placement
        return placement


_topology = functools.lru_cache(maxsize=8)(_Topology)


class _Builder:
    def __init__(self, rank: int, topology: _Topology) -> None:
        self._rank, self._topology = rank, topology
        self._node = next(node for node, ranks in enumerate(topology.ranks) if rank in ranks)
        self._width = len(topology.owners)
        # By the number of the round.
        self._additions: dict[int, list[Part]] = collections.defaultdict(list)
        self._sends: dict[int, list[tuple[int, Part]]] = collections.defaultdict(list)
        self._receives: dict[int, list[tuple[int, Part]]] = collections.defaultdict(list)
        self._first_between = int(topology.slices > 1)

    def build(self) -> Schedule:
        topology = self._topology
        self._sum_inside_node()
        for column, owner in enumerate(topology.owners):
            self._sum_between_nodes(topology.root, owner, column)
        count = self._first_between + topology.placements[topology.root].rounds
        if len(topology.ranks) > 1:
            self._gather_between_nodes(count)
            count += 1
        if topology.slices > 1:
            self._gather_inside_node(count)
            count += 1
        rounds = [
            Round(_in_levels(self._additions[n]), _in_order(self._sends[n]), _in_order(self._receives[n]))
            for n in range(count)
        ]
        return Schedule(topology.slices * self._width, rounds)

    def _slices_of(self, rank: int) -> list[int]:
        return [n for n in range(self._topology.slices) if self._topology.rank_for(self._node, n) == rank]

    def _columns_of(self, rank: int) -> range:
        slices = self._slices_of(rank)
        return range(slices[0] * self._width, (slices[-1] + 1) * self._width)

    def _column_in_slices(self, subtree: range, column: int) -> Iterator[tuple[int, Part]]:
        for number in self._slices_of(self._rank):
            start = number * self._width + column
            yield number, Part(subtree, range(start, start + 1))

    def _sum_inside_node(self) -> None:
        topology, own = self._topology, self._columns_of(self._rank)
        held = {rank: subtrees(topology.leaves_of(rank)) for rank in topology.ranks[self._node]}
        for peer in held if topology.slices > 1 else ():
            self._sends[0] += [(peer, Part(each, self._columns_of(peer))) for each in held[self._rank]]
            self._receives[0] += [(peer, Part(each, own)) for each in held[peer]]
        known, leaves, todo = (
            set(itertools.chain(*held.values())),
            topology.leaves[self._node],
            [topology.root],
        )
        for subtree in todo:
            if subtree not in known and _overlap(subtree, leaves):
                todo += children_of(subtree)
                if topology.is_on_one_node(subtree):
                    self._additions[self._first_between].append(Part(subtree, own))

    def _sum_between_nodes(self, subtree: range, node: int, column: int) -> None:
        """Has one column of the subtree's sum made on `node`."""
        topology = self._topology
        if topology.is_on_one_node(subtree) or not _overlap(subtree, topology.leaves[self._node]):
            return
        if node == self._node:
            parts = (part for _, part in self._column_in_slices(subtree, column))
            self._additions[self._first_between + topology.placements[subtree].rounds] += parts
        for child in children_of(subtree):
            nodes, rounds = topology.placements[child]
            source = node if node in nodes else nodes[column % len(nodes)]
            self._sum_between_nodes(child, source, column)
            if source != node:
                self._move(self._first_between + rounds, child, column, source, node)

    def _gather_between_nodes(self, number: int) -> None:
        topology = self._topology
        for column, owner in enumerate(topology.owners):
            for node in range(len(topology.ranks)) if owner == self._node else [self._node]:
                self._move(number, topology.root, column, owner, node)

    def _gather_inside_node(self, number: int) -> None:
        root, own = self._topology.root, self._columns_of(self._rank)
        for peer in self._topology.ranks[self._node]:
            self._sends[number] += [(peer, Part(root, range(column, column + 1))) for column in own]
            self._receives[number].append((peer, Part(root, self._columns_of(peer))))

    def _move(self, number: int, subtree: range, column: int, source: int, target: int) -> None:
        for own, other, moves in ((source, target, self._sends), (target, source, self._receives)):
            for slice_number, part in self._column_in_slices(subtree, column) if own == self._node else ():
                moves[number].append((self._topology.rank_for(other, slice_number), part))


def _overlap(one: range, other: range) -> bool:
    return max(one.start, other.start) < min(one.stop, other.stop)


def _in_order(moves: list[tuple[int, Part]]) -> list[tuple[int, Part]]:
    return sorted(moves, key=lambda move: (move[0], move[1].subtree.start, move[1].columns.start))


def _in_levels(parts: list[Part]) -> list[list[Part]]:
    def height(part: Part) -> int:
        return (len(part.subtree) - 1).bit_length()

    return [list(level) for _, level in itertools.groupby(sorted(parts, key=height), height)]
