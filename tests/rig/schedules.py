"""Follows the exchange's real schedule for all ranks at once, on symbols in place of numbers."""

from outlast.trainer.distributed.schedule import schedule_of
from outlast.trainer.distributed.tree import TreeSum, children_of, leaves_of, subtrees


class Sum(str):
    """Adds by writing the brackets down."""

    def __add__(self, other):
        return Sum(f"({self} {other})")


def sum_on_one_rank(leaves):
    tree = TreeSum()
    for leaf in leaves:
        tree.add(range(leaf, leaf + 1), Sum(leaf))
    return tree.total()


def follow(node_sizes, leaves):
    """For each rank, the sum in each column of what it receives last."""
    ranks = range(sum(node_sizes))
    schedules = [schedule_of(rank, node_sizes, leaves) for rank in ranks]
    columns = range(schedules[0].columns)
    held = [
        {
            (node, column): sum_on_one_rank(node)
            for node in subtrees(leaves_of(rank, len(ranks), leaves))
            for column in columns
        }
        for rank in ranks
    ]
    for rounds in zip(*(each.rounds for each in schedules), strict=True):
        for rank, round_ in enumerate(rounds):
            for node, of in (part for level in round_.additions for part in level):
                left, right = children_of(node)
                held[rank] |= {(node, n): held[rank].pop((left, n)) + held[rank].pop((right, n)) for n in of}
        sent = [_cells(each.sends) for each in rounds]
        wires = {
            (rank, peer): [held[rank][cell] for cell in cells]
            for rank in ranks
            for peer, cells in sent[rank].items()
        }
        received = [[] for _ in ranks]
        for rank, round_ in enumerate(rounds):
            for peer, cells in _cells(round_.receives).items():
                assert cells == sent[peer][rank]
                values = wires.pop((peer, rank))
                held[rank] |= dict(zip(cells, values, strict=True))
                received[rank] += [(column, value) for (_, column), value in zip(cells, values, strict=True)]
        assert not wires
    return received


def traffic(node_sizes, leaves):
    """The rounds, and the bytes that cross between nodes as a multiple of those of a ring all-reduce."""
    node_of = [node for node, size in enumerate(node_sizes) for _ in range(size)]
    schedules = [schedule_of(rank, node_sizes, leaves) for rank in range(len(node_of))]
    crossing = sum(
        len(part.columns) / schedule.columns
        for rank, schedule in enumerate(schedules)
        for round_ in schedule.rounds
        for peer, part in round_.sends
        if node_of[peer] != node_of[rank]
    )
    # Each link of a ring carries 2 (N - 1) / N of the gradient, and one link leaves each node.
    return len(schedules[0].rounds), crossing / (len(node_sizes) * 2 * (len(node_of) - 1) / len(node_of))


def _cells(moves):
    by_peer = {}
    for peer, (node, columns) in moves:
        by_peer.setdefault(peer, []).extend((node, column) for column in columns)
    return by_peer
