"""Notices a write through `.data`, which moves no version counter, by a few values of each tensor."""

import collections
import operator
from collections.abc import Sequence

import torch

from ...storage.checkpoint.forms import is_dense
from ...storage.checkpoint.shards import is_sharded, local_of
from ..common.tensors import have_same_bits

# A moving average, the usual cause, changes nearly all of a tensor's values.
_VALUES_PER_TENSOR = 4
_address_of = operator.methodcaller("data_ptr")


class Samples:
    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        plain = (torch.Tensor, torch.nn.Parameter)
        held = [local_of(each) if is_sharded(each) else each for each in tensors]
        self._tensors = [each for each in held if type(each) in plain and is_dense(each) and each.numel()]
        self._addresses: list[int] = []

    def keep(self) -> None:
        if (addresses := list(map(_address_of, self._tensors))) != self._addresses or not addresses:
            self._addresses, self._views = addresses, collections.defaultdict(list)
            for tensor in self._tensors:
                self._views[tensor.device, tensor.dtype].append(_some_of(tensor))
        self._kept = self._read()

    def have_changed(self) -> bool:
        if list(map(_address_of, self._tensors)) != self._addresses:
            return True
        return not all(map(have_same_bits, self._read(), self._kept))

    def _read(self) -> list[torch.Tensor]:
        return [torch.cat(views) for views in self._views.values()]


def _some_of(tensor: torch.Tensor) -> torch.Tensor:
    """A view, spread over the tensor's memory whatever its strides."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    count = min(span, _VALUES_PER_TENSOR)
    return tensor.detach().as_strided((count,), ((span - 1) // max(count - 1, 1),))
