"""Mixed precision. With fp16, an overflow lowers the loss scale and the same step is tried again."""

import contextlib
from typing import Any

import torch

from ...ops.errors import UsageError

_TYPES = {"bf16": torch.bfloat16, "bfloat16": torch.bfloat16, "fp16": torch.float16, "float16": torch.float16}
_FIRST_SCALE = 2.0**16
_LARGEST_SCALE = 2.0**24
_SMALLEST_SCALE = 2.0**-10
_STEPS_BEFORE_GROWTH = 2000


class Precision:
    def __init__(self, given: str | torch.dtype | None, device: torch.device) -> None:
        self.name = str(given or "fp32").lower().removeprefix("torch.")
        if self.name not in (*_TYPES, "fp32", "float32"):
            raise UsageError(f"precision must be 'fp32', 'bf16' or 'fp16'; got {given!r}.")
        self._dtype, self._device = _TYPES.get(self.name), device
        self.is_scaled = self._dtype is torch.float16
        self.name = {torch.bfloat16: "bf16", torch.float16: "fp16", None: "fp32"}[self._dtype]
        self.load_state_dict(None)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast(self._device.type, self._dtype) if self._dtype else contextlib.nullcontext()

    def after_overflow(self, scale: float) -> float | None:
        """The next scale to try. None if the gradient is not finite for another reason."""
        return scale / 2 if self.is_scaled and scale > _SMALLEST_SCALE else None

    def accept(self, scale: float) -> None:
        """A step has been applied with this scale."""
        self._stable_steps = self._stable_steps + 1 if scale == self.scale else 1
        self.scale = scale
        if self.is_scaled and self._stable_steps >= _STEPS_BEFORE_GROWTH:
            self.scale, self._stable_steps = min(2 * scale, _LARGEST_SCALE), 0

    def state_dict(self) -> tuple[float, int] | None:
        return (self.scale, self._stable_steps) if self.is_scaled else None

    def load_state_dict(self, saved: tuple[float, int] | None) -> None:
        self.scale, self._stable_steps = (saved or (_FIRST_SCALE, 0)) if self.is_scaled else (1.0, 0)
