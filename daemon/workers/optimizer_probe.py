"""Reads an optimizer's weights and step counts. It changes nothing, and uses no collective."""

import collections
import contextlib
import math
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple


class Probed(NamedTuple):
    # Infinities are not looked for, because masks hold them on purpose.
    has_nan: bool
    # The optimizer's own count of its steps. 0 if it keeps none, as SGD does not.
    steps: int
    is_on_gpu: bool


def probe(groups: list[dict[str, Any]], state: dict[Any, Any]) -> Probed | None:
    """None if the optimizer cannot be read now. That must never be the script's error."""
    torch = sys.modules["torch"]
    try:
        weights = [weight for group in groups for weight in group["params"]]
        is_on_gpu = any(weight.is_cuda for weight in weights)
        if is_on_gpu and torch.cuda.is_current_stream_capturing():
            return None
        counts = [each.get("step") for each in (*groups, *state.values()) if isinstance(each, dict)]
        numbers = [each for each in counts if isinstance(each, int | float)] + _maxima(counts)
        return Probed(
            has_nan=any(map(math.isnan, _maxima(weights))),
            steps=int(max((each for each in numbers if 0 <= each < 2**53), default=0)),
            is_on_gpu=is_on_gpu,
        )
    except Exception:
        return None


def _maxima(tensors: Iterable[Any]) -> list[float]:
    """The largest value on each device, which is NaN if any is. Unlike isnan(), it needs no large buffer."""
    torch, by_device = sys.modules["torch"], collections.defaultdict(list)
    for tensor in tensors:
        with contextlib.suppress(RuntimeError):  # Some types, such as float8, have no maximum.
            if isinstance(tensor, torch.Tensor) and (values := _values_of(tensor)) is not None:
                by_device[values.device].append(values.amax().double())
    return [torch.stack(maxima).amax().item() for maxima in by_device.values()]


def _values_of(tensor: Any) -> Any:
    """The part of a tensor that this process holds, as plain real numbers. None if there is none to read."""
    torch, tensor = sys.modules["torch"], tensor.detach()
    if hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    if type(tensor) is not torch.Tensor or tensor.device.type not in ("cpu", "cuda"):
        return None
    if tensor.layout != torch.strided:
        tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    # FSDP frees the storage under a tensor that keeps its shape.
    if not (tensor.numel() and tensor.untyped_storage().nbytes()):
        return None
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
