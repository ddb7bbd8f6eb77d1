"""An exponential moving average of a model's weights."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from ...ops.errors import UsageError
from ...storage.checkpoint.forms import compact, is_dense
from ...storage.checkpoint.shards import local_of
from ..common.results import require_count, require_number
from ..common.torch_private import copy_each, lerp_each
from ..distributed.gradients import is_finite
from ..distributed.wrappers import reshard
from ..state.weights import Weights

# Half-precision weights are converted in groups of this size.
_WIDENED_BYTES = 256 * 1024**2


class Ema:
    """Averages the parameters that train and the floating-point buffers, in float32.

    It is updated every `every` steps. With `warm_up`, the decay at update n is (1 + n) / (10 + n) at most.
    After step `copy_at`, the average is copied into the model, which trains on from there.
    """

    def __init__(
        self, decay: float = 0.999, *, every: int = 1, warm_up: bool = True, copy_at: int | None = None
    ) -> None:
        self.decay = require_number("decay", decay, above=0, below=1)
        self.every = require_count("every", every)
        self.warm_up = bool(warm_up)
        self.copy_at = None if copy_at is None else require_count("copy_at", copy_at)
        self.updates = 0
        self._weights: Weights | None = None
        self._averages: dict[str, torch.Tensor] = {}
        # Buffers, and parameters that begin so. An infinity in any other is rolled back.
        self._may_be_infinite: set[str] = set()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Swaps the averaged weights into the model for the duration of the block."""
        kept = {name: value.clone() for name, (value, _) in self._pairs().items()}
        try:
            self._copy_into_model()
            yield
        finally:
            for name, (value, _) in self._pairs().items():
                value.copy_(kept.get(name, value))

    def _attach(self, model: torch.nn.Module) -> None:
        self._weights = Weights(model)
        self._load(None)

    @torch.no_grad()
    def _update(self, step: int) -> None:
        if step % self.every == 0:
            self._add_averages()
            decay = min(self.decay, (1 + self.updates) / (10 + self.updates)) if self.warm_up else self.decay
            pairs = self._pairs()
            masks = {name: pairs.pop(name) for name in pairs.keys() & self._may_be_infinite}
            _lerp(list(pairs.values()), 1 - decay)
            _lerp_finite(list(masks.values()), 1 - decay)
            self.updates += 1
        if step == self.copy_at:
            self._copy_into_model()

    def _copy_into_model(self) -> None:
        for value, average in self._pairs().values():
            value.copy_(average)

    def _pairs(self) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """This rank's shard of each weight and of its average. Tied weights appear once."""
        values = self._values()
        names = {
            id(values[name]): name for name, each in self._averages.items() if _fits(values.get(name), each)
        }
        return {name: (local_of(values[name]), local_of(self._averages[name])) for name in names.values()}

    def _values(self) -> dict[str, Any]:
        if not self._weights:
            raise UsageError("this Ema has not been given to a Trainer.")
        reshard(self._weights.module)
        return self._weights.state_dict()

    def _add_averages(self, saved: dict[str, torch.Tensor] | None = None) -> None:
        """Starts an average for each tensor that lacks one, such as a parameter unfrozen during training."""
        values = self._values()
        assert self._weights
        # The average of a buffer that has changed its shape starts again.
        self._averages = {
            name: each for name, each in self._averages.items() if _fits(values.get(name), each)
        }
        tied = {id(values[name]): average for name, average in self._averages.items()}
        for name in saved or (*self._weights.parameter_names(trainable=True), *self._weights.buffer_names()):
            value: Any = values.get(name)
            if name not in self._averages and _can_average(value):
                if id(value) not in tied:
                    dtype = torch.promote_types(value.dtype, torch.float32)
                    source = saved[name] if saved else value
                    copy = source.detach().to(value.device, dtype, copy=True)
                    # A Parameter, because checkpoints store tied tensors once only if they are Parameters.
                    tied[id(value)] = torch.nn.Parameter(copy, requires_grad=False)
                self._averages[name] = tied[id(value)]
                if not (isinstance(value, torch.nn.Parameter) and is_finite(local_of(tied[id(value)]))):
                    self._may_be_infinite.add(name)

    def _load(self, saved: dict[str, Any] | None) -> None:
        self.updates, self._averages = saved["updates"] if saved else 0, {}
        self._add_averages(saved and saved["averages"])


def _lerp(pairs: list[tuple[torch.Tensor, torch.Tensor]], weight: float) -> None:
    """Moves each average towards its value."""
    alike = [(value, average) for value, average in pairs if value.dtype == average.dtype]
    lerp_each([average for _, average in alike], [value for value, _ in alike], weight)
    narrow = [(value, average) for value, average in pairs if value.dtype != average.dtype]
    while narrow:
        ends = itertools.accumulate(average.nbytes for _, average in narrow)
        count = max(1, sum(end <= _WIDENED_BYTES for end in ends))
        (values, averages), narrow = map(list, zip(*narrow[:count], strict=True)), narrow[count:]
        widened = [
            torch.empty_like(value, dtype=average.dtype)
            for value, average in zip(values, averages, strict=True)
        ]
        copy_each(widened, values)
        lerp_each(averages, widened, weight)


def _lerp_finite(pairs: list[tuple[torch.Tensor, torch.Tensor]], weight: float) -> None:
    """An infinite value, as in a mask, would turn into NaN. There the average takes the value itself."""
    for kind in {(average.device, average.dtype) for _, average in pairs}:
        alike = [(value, average) for value, average in pairs if (average.device, average.dtype) == kind]
        averages = [average for _, average in alike]
        values = torch.cat([value.flatten() for value, _ in alike]).to(kind[1])
        are_finite = values.isfinite() & torch.cat([each.flatten() for each in averages]).isfinite()
        _lerp(alike, weight)
        mended = torch.cat([each.flatten() for each in averages]).where(are_finite, values)
        parts = mended.split([each.numel() for each in averages])
        copy_each(averages, [part.view(each.shape) for part, each in zip(parts, averages, strict=True)])


def _can_average(value: Any) -> bool:
    """A sparse, an expanded or an 8-bit tensor has no room for an average to be copied into it."""
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point() and value.element_size() > 1
    return is_float and is_dense(value) and compact(value) is value


def _fits(value: Any, average: torch.Tensor) -> bool:
    return _can_average(value) and value.shape == average.shape


class Averaging:
    """The Trainer's interface to an Ema, which keeps these methods out of Ema's public API."""

    def __init__(self, ema: Ema, model: torch.nn.Module) -> None:
        self.ema = ema
        self.update, self.load_state_dict = ema._update, ema._load
        ema._attach(model)

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.ema.updates, "averages": self.ema._averages}
