"""Labels a state that goes into memory, and opens one that a plan names."""

import functools
from typing import Literal

from ...ops.ipc.messages import InMemory, Label, Plan, Position
from ...storage.checkpoint.in_memory import MemoryReader
from ..runtime.link import Link


def label_of(
    source: Literal["salvage", "snapshot"], position: Position, plan: Plan, link: Link, shards: int
) -> Label:
    return Label(
        run_id=plan.run_id,
        source=source,
        position=position,
        phase=link.phase,
        skips=plan.skips,
        splits=plan.splits,
        shards=shards,
    )


def reader_of(state: InMemory, plan: Plan, link: Link) -> MemoryReader:
    assert link.memory
    shards = state.label.shards
    # The shard that most likely has what this rank needs.
    first = plan.rank % shards if state.label.source == "salvage" else plan.rank * shards // plan.world_size
    read_index, open_buffer = link.memory.read_index, link.memory.open_buffer
    return MemoryReader(
        shards, first, functools.partial(read_index, state), functools.partial(open_buffer, state)
    )
