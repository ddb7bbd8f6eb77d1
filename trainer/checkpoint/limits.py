"""Refuses a snapshot whose state outside tensors would not fit in a manifest."""

import contextlib
from typing import Any

import msgspec

from ...ops.errors import UsageError
from ...ops.quantities import format_size
from ...storage.checkpoint.manifest import MAX_MANIFEST_BYTES

# Of all ranks together. The rest of a manifest lists the tensors.
MAX_PLAIN_BYTES = MAX_MANIFEST_BYTES - 1024**2


def check_plain_state(tree: bytes, own_tree: bytes, own_sizes: list[int]) -> None:
    """`tree` is the state that the ranks share, and `own_sizes` the size of each rank's PerRank state."""
    total = len(tree) + sum(own_sizes)
    if total <= MAX_PLAIN_BYTES:
        return
    is_own = sum(own_sizes) > len(tree)
    name, size = _largest_part(own_tree if is_own else tree)
    where = (
        f" on this rank, and is saved by each of {len(own_sizes)}" if is_own and len(own_sizes) > 1 else ""
    )
    raise UsageError(
        f"cannot save {name}: it takes {format_size(size)}{where}. State outside tensors comes to "
        f"{format_size(total)}, past the limit of {format_size(MAX_PLAIN_BYTES)}.\n"
        "Have its state_dict() return that data as a tensor or a NumPy array, which have no such limit."
    )


def _largest_part(tree: bytes) -> tuple[str, int]:
    """Follows the keys of mappings for as long as one holds most of the bytes."""
    path, node = [], msgspec.Raw(tree)
    with contextlib.suppress(ValueError):  # It has come to something other than a mapping.
        while True:
            (pairs,) = msgspec.json.decode(node, type=dict[str, list[tuple[Any, msgspec.Raw]]]).values()
            key, part = max(pairs, key=lambda pair: len(pair[1]))
            if path and 2 * len(part) < len(node):
                break
            path, node = [*path, str(key)[:100]], part
    return "/".join(path) or "the state", len(node)
