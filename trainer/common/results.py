"""What a loss function may return, and what a finished step reports."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ...ops.errors import UsageError
from ...storage.checkpoint.shards import is_sharded


@dataclass(frozen=True)
class Loss:
    """The mean loss over a micro-batch, with its weight and further metrics.

    `weight` is the number of things averaged, such as tokens; it defaults to the number of samples.
    `metrics` are means too, and are combined with the same weights.
    """

    value: torch.Tensor
    weight: float | torch.Tensor | None = None
    metrics: Mapping[str, float | torch.Tensor] | None = None


@dataclass(frozen=True)
class Sum:
    """A number or tensor that is added up over the data, such as a confusion matrix, and not averaged."""

    value: float | torch.Tensor


@dataclass(frozen=True)
class Step:
    """One finished update. `number` counts from 1 and `epoch` from 0."""

    number: int
    epoch: int
    loss: float
    metrics: dict[str, float] = field(default_factory=dict)
    # True if the run did this step before, and is repeating it after a fault or a rollback.
    replayed: bool = False
    # Before clipping.
    grad_norm: float = 0.0
    # The learning rate of each parameter group in this update.
    lr: tuple[float, ...] = ()
    # The validation metrics, if the model was validated after this step.
    validation: dict[str, float] | None = None


def unpack(result: Any, samples: int) -> tuple[torch.Tensor, float, dict[str, Any]]:
    loss = result if isinstance(result, Loss) else Loss(result)
    value = loss.value
    if not isinstance(value, torch.Tensor) or value.numel() != 1:
        got = f"shape {list(value.shape)}" if isinstance(value, torch.Tensor) else type(value).__name__
        raise UsageError(
            f"the loss function must return a tensor with one element, or a Loss of one; got {got}.\n"
            "Return the mean over the micro-batch."
        )
    weight = float(samples if loss.weight is None else _scalar("weight", loss.weight))
    if not 0 <= weight < float("inf"):
        raise UsageError(f"a Loss's weight must be finite and not negative; got {weight}.")
    metrics = {str(name): _scalar(f"metric {name!r}", item) for name, item in (loss.metrics or {}).items()}
    return _whole(value).reshape(()), weight, metrics


def _whole(tensor: Any) -> torch.Tensor:
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def _scalar(what: str, item: Any) -> Any:
    if isinstance(item, torch.Tensor) and item.numel() == 1:
        # A copy, because a model compiled with CUDA graphs writes each pass's outputs to the same memory.
        return _whole(item.detach()).reshape(()).clone()
    if isinstance(item, numbers.Real):
        return item
    raise UsageError(f"a Loss's {what} must be one number; got {type(item).__name__}.")


def require_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise UsageError(f"{name} must be a whole number, {least} or more; got {value!r}.")
    return int(value)


def require_number(name: str, value: Any, above: float, below: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not above < float(value) < below:
        limits = f"above {above}" + (f" and below {below}" if below < math.inf else "")
        raise UsageError(f"{name} must be a number {limits}; got {value!r}.")
    return float(value)


def does_not_fit(reason: str) -> UsageError:
    return UsageError(
        f"the checkpoint does not fit this script: {reason}.\n"
        "Go back to the earlier script, or use another --run-url for a new run."
    )
