"""What is kept for a person to look at: the batch behind a NaN, and the memory figures behind an OOM."""

from collections.abc import Iterable
from typing import Any

import psutil
import torch

from ..ops.errors import UsageError
from ..ops.messages import Plan, micro_size_at
from ..ops.quantities import format_size
from ..storage import codec
from .batches import Batches, cut, indices_of, read
from .state import State

MAX_SAVED_MICRO_BATCHES = 4


def describe_incident(data: Batches, seed: int, plan: Plan) -> dict[str, Any]:
    trouble = plan.incident
    assert trouble and trouble.batch
    spans = cut(trouble.batch, micro_size_at(trouble.step, data.micro_size, plan.splits))
    suspects = [span for span in spans if span.start in trouble.suspects] or spans
    return {
        "step": trouble.step,
        "message": trouble.message,
        "samples": indices_of(data, seed, trouble.batch),
        "micro_batches": [
            {
                "cursor": span.start,
                "samples": indices_of(data, seed, span),
                "batch": _if_it_can_be_saved(read(data, seed, span)),
            }
            for span in suspects[:MAX_SAVED_MICRO_BATCHES]
        ],
    }


def _if_it_can_be_saved(batch: Any) -> Any:
    try:
        codec.encode(batch)
    except UsageError:
        return None  # The samples' indices and the cursor are enough to make it again.
    return batch


def memory_report(state: State, device: torch.device, micro_size: int) -> str:
    def size(items: Iterable[Any]) -> str:
        return format_size(sum(item.nbytes for item in items if isinstance(item, torch.Tensor)))

    moments = (item for of_parameter in state.optimizer.state.values() for item in of_parameter.values())
    lines = [
        f"micro-batch size: {micro_size}",
        f"parameters: {size(state.model.parameters())}",
        f"buffers: {size(state.model.buffers())}",
        f"optimizer state: {size(moments)}",
        f"resident in this rank: {format_size(psutil.Process().memory_info().rss)}",
        f"available on this machine: {format_size(psutil.virtual_memory().available)}",
    ]
    if device.type == "cuda":
        lines.append(torch.cuda.memory_summary(device))
    return "\n".join(lines) + "\n"
