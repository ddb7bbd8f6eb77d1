"""Completes the tree sum of one bucket across ranks, by following its schedule."""

import collections
import itertools

import torch

from ..common.torch_private import add_each
from .group import Group
from .schedule import Part, schedule_of
from .tree import TreeSum, children_of, subtrees_by_rank


class Columns:
    """The parts of a bucket's partial sums that a rank holds."""

    def __init__(self, like: torch.Tensor, length: int, count: int) -> None:
        self._like, self._length, self._count = like.new_empty(0), length, count
        self._held: dict[range, dict[range, torch.Tensor]] = collections.defaultdict(dict)

    def put(self, part: Part, values: torch.Tensor) -> None:
        self._held[part.subtree][part.columns] = values

    def add(self, parts: list[Part]) -> None:
        pairs = [
            [self._get(Part(each, part.columns)) for each in children_of(part.subtree)] for part in parts
        ]
        add_each(*map(list, zip(*pairs, strict=True)))
        for part, (left, _) in zip(parts, pairs, strict=True):
            self.put(part, left)

    def joined(self, parts: list[Part]) -> torch.Tensor:
        if not parts:
            return self._like
        first, last = parts[0], parts[-1]
        is_one_run = all(
            part.subtree == after.subtree and part.columns.stop == after.columns.start
            for part, after in itertools.pairwise(parts)
        )
        whole = self._find(Part(first.subtree, range(first.columns.start, last.columns.stop)))
        return whole if is_one_run and whole is not None else torch.cat([self._get(part) for part in parts])

    def make_room(self, parts: list[Part]) -> torch.Tensor:
        sizes = [self._size_of(part) for part in parts]
        room = self._like.new_empty(sum(sizes))
        for part, values in zip(parts, room.split(sizes) if parts else (), strict=True):
            self.put(part, values)
        return room

    def sizes_by_rank(self, moves: list[tuple[int, Part]], world_size: int) -> list[int]:
        sizes = [0] * world_size
        for peer, part in moves:
            sizes[peer] += self._size_of(part)
        return sizes

    def _get(self, part: Part) -> torch.Tensor:
        values = self._find(part)
        assert values is not None
        return values

    def _find(self, part: Part) -> torch.Tensor | None:
        held, wanted = self._held[part.subtree], part.columns
        if wanted in held:
            return held[wanted]
        for columns, values in held.items():
            if columns.start <= wanted.start and wanted.stop <= columns.stop:
                start = self._offset(wanted.start) - self._offset(columns.start)
                return values[start : start + self._size_of(part)]
        return None

    def _offset(self, column: int) -> int:
        return column * self._length // self._count

    def _size_of(self, part: Part) -> int:
        return self._offset(part.columns.stop) - self._offset(part.columns.start)


def start_sum(
    group: Group, own: list[torch.Tensor], leaves: int, length: int, dtype: torch.dtype
) -> torch.Tensor:
    """`own` has the sum of each of this rank's subtrees. The result is there after `group.wait()`."""
    by_rank, world_size = subtrees_by_rank(group.world_size, leaves), group.world_size
    if world_size == 2 and all(len(each) == 1 for each in by_rank):
        group.start_all_reduce(own[0])  # Only one addition is left, and a + b equals b + a bit for bit.
        return own[0]
    count, rounds = schedule_of(group.rank, group.node_sizes, leaves)
    incoming = torch.empty(0, dtype=dtype, device=group.device)
    columns, pending = Columns(incoming, length, count), None
    for subtree, values in zip(by_rank[group.rank], own, strict=True):
        columns.put(Part(subtree, range(count)), values)
    for additions, sends, receives in rounds:
        if pending:
            group.chain(pending)
        for level in additions:
            columns.add(level)
        outgoing = columns.joined([part for _, part in sends])
        incoming = columns.make_room([part for _, part in receives])
        sizes = columns.sizes_by_rank(receives, world_size), columns.sizes_by_rank(sends, world_size)
        pending = group.start_all_to_all(incoming, outgoing, *sizes)
    return incoming


def sum_of_enclosed(partials_by_rank: list[list[bytearray]], leaves: int, dtype: torch.dtype) -> torch.Tensor:
    """Sums subtrees that were small enough to be sent to every rank inside the step reports."""
    tree = TreeSum()
    for nodes, partials in zip(
        subtrees_by_rank(len(partials_by_rank), leaves), partials_by_rank, strict=True
    ):
        for node, partial in zip(nodes, partials, strict=True):
            # A copy, because a vector's alignment can change how an optimizer's kernels round.
            tree.add(node, torch.frombuffer(partial, dtype=dtype).clone())
    return tree.total()
