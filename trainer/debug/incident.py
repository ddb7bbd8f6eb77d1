"""Diagnostics that are saved with a fault: the batch that caused a NaN, and the memory usage at an OOM."""

import collections
from typing import Any

import psutil
import torch

from ...ops.errors import UsageError
from ...ops.ipc.messages import Plan
from ...ops.quantities import format_size
from ...ops.schema.stored import micro_size_at
from ...storage.checkpoint import codec
from ...storage.checkpoint.shards import local_of
from ..data.batches import Batches, cut, keys_of
from ..data.feed import Feed
from ..state.state import State

MAX_SAVED_MICRO_BATCHES = 4


def describe_incident(data: Batches, feed: Feed, seed: int, plan: Plan) -> dict[str, Any]:
    fault = plan.incident
    assert fault and fault.batch
    spans = cut(fault.batch, micro_size_at(fault.step, data.micro_size, plan.splits))
    suspects = [span for span in spans if span.start in fault.suspects] or spans
    return {
        "step": fault.step,
        "message": fault.message,
        "samples": _savable(keys_of(data, seed, fault.batch)),
        "micro_batches": [
            {
                "cursor": span.start,
                "samples": _savable(keys_of(data, seed, span)),
                "batch": _if_it_can_be_saved(feed.read_now(span)),
            }
            for span in suspects[:MAX_SAVED_MICRO_BATCHES]
        ],
    }


def _savable(keys: list[Any]) -> list[Any]:
    return _if_it_can_be_saved(keys) or [repr(key) for key in keys]


def _if_it_can_be_saved(batch: Any) -> Any:
    try:
        codec.encode(batch)
    except UsageError:
        return None  # The samples' indices and the cursor are enough to make it again.
    return batch


def memory_report(state: State, device: torch.device) -> str:
    sizes: dict[str, int] = collections.Counter()
    for name, tensor in state.encode()[1].items():
        sizes[name.partition("/")[0]] += local_of(tensor).nbytes
    lines = [
        *(f"{part}: {format_size(size)}" for part, size in sizes.items()),
        f"resident in this rank: {format_size(psutil.Process().memory_info().rss)}",
        f"available on this machine: {format_size(psutil.virtual_memory().available)}",
    ]
    if device.type == "cuda":
        lines.append(torch.cuda.memory_summary(device))
    return "\n".join(lines) + "\n"
