"""How a run's first ranks shared each global batch. Later ranks hold to it, however many they are."""

from collections.abc import Mapping
from typing import Literal

import msgspec

from ...ops.schema.stored import LAYOUT_PREFIX

Order = Literal[
    # Of a data set with indices: by torch's DistributedSampler, by Accelerate, and on one rank.
    "distributed",
    "alternating",
    "shuffled",
    "sequential",
    "custom",
    # Of a stream: by split_dataset_by_node, by Accelerate on each rank, and read whole by one rank.
    "stream by node",
    "strided stream",
    "whole stream",
    # The script shares the rows among the ranks in a way of its own.
    "unknown",
]


class Layout(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    ranks: int
    accumulate: int
    # On each rank. 0 if the batches have no fixed size, and so cannot be cut.
    batch_size: int
    order: Order
    # The rest is known only for some orders.
    rows: int = 0
    seed: int = 0
    shuffle: bool = False
    sampler_drops_last: bool = False
    drop_last: bool = False
    # A stream's order depends on the number of its workers.
    workers: int = 0

    @property
    def batches(self) -> int:
        """How many of the loader's batches make one global batch."""
        return self.ranks * self.accumulate

    @property
    def global_size(self) -> int:
        return self.batches * max(self.batch_size, 1)

    def identity(self) -> dict[str, str]:
        return {LAYOUT_PREFIX + name: str(value) for name, value in msgspec.to_builtins(self).items()}

    @classmethod
    def of_identity(cls, identity: Mapping[str, str]) -> "Layout | None":
        fields = {name.removeprefix(LAYOUT_PREFIX): value for name, value in identity.items()}
        return msgspec.convert(fields, cls, strict=False) if fields else None


def settled(now: Layout, recorded: Layout | None) -> Layout:
    """The recorded layout, if the script differs from it only as a resize makes it."""
    if not recorded or (now.rows and recorded.rows and now.rows != recorded.rows):
        return now
    if recorded.ranks == now.ranks:
        return now
    # A script may keep its numbers, or derive one of them from the world size.
    keeps_size, keeps_count = now.batch_size == recorded.batch_size, now.accumulate == recorded.accumulate
    derives_size = _is_share(now.batch_size, recorded.global_size, now.batches)
    derives_count = _is_share(now.accumulate, recorded.global_size, now.ranks * max(now.batch_size, 1))
    fits = (keeps_size and (keeps_count or derives_count)) or derives_size
    return recorded if fits else now


def _is_share(share: int, total: int, parts: int) -> bool:
    return share in (max(total // parts, 1), -(-total // parts))
