"""Completes the tree sum across ranks: each sums one slice of all subtrees, then all gather the slices."""

import torch

from .group import Group
from .tree import TreeSum, subtrees_by_rank, sum_of_rows

BUCKET_BYTES = 32 * 1024**2


@torch.no_grad()
def finish_sum(group: Group, own: TreeSum, leaves: int, length: int, dtype: torch.dtype) -> torch.Tensor:
    world_size = group.world_size
    if world_size == 1:
        return own.total()
    nodes_by_rank = subtrees_by_rank(world_size, leaves)
    nodes = [node for of_rank in nodes_by_rank for node in of_rank]
    partials = own.partials()
    total = partials[0] if partials else torch.empty(length, dtype=dtype, device=group.device)
    if world_size == len(nodes) == 2:  # Only one addition is left, and a + b equals b + a bit for bit.
        group.all_reduce(total)
        return total

    # Sized so that a rank receives at most BUCKET_BYTES at once, however many subtrees there are.
    bucket = max(1, BUCKET_BYTES // (dtype.itemsize * len(nodes))) * world_size
    for start in range(0, length, bucket):
        result = total[start : start + bucket].view(world_size, -1)
        width = result.shape[1]
        parts = [partial[start : start + bucket].view(world_size, width) for partial in partials]
        outgoing = torch.stack(parts, dim=1) if len(parts) > 1 else parts[0] if parts else total[:0]
        incoming = total.new_empty(len(nodes), width)
        group.all_to_all(
            incoming.view(-1),
            outgoing.view(-1),
            [len(of_rank) * width for of_rank in nodes_by_rank],
            [len(parts) * width] * world_size,
        )
        group.all_gather(result, sum_of_rows(nodes, incoming))
    return total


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
