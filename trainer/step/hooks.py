"""The user's functions that run inside a step."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..state.optimizers import parameters_of


class Hooks:
    def __init__(self, model: torch.nn.Module, optimizer: Any) -> None:
        self.before_step: list[Callable[[int], Any]] = []
        self.after_update: list[Callable[[int], Any]] = []
        # Each hook with its interval in steps.
        self.on_batch: list[tuple[int, Callable[[int, Any, Any], Any]]] = []
        self._model, self._optimizer = model, optimizer

    @contextlib.contextmanager
    def attempting(self, step: int) -> Iterator[None]:
        """Runs the before_step hooks. A failed attempt restores the settings, so `lr *= 0.1` applies once."""
        groups = self._optimizer.param_groups if self.before_step else []
        kept = [
            {name: _copied(value) for name, value in group.items() if name != "params"} for group in groups
        ]
        parameters = (*self._model.parameters(), *parameters_of(self._optimizer)) if groups else ()
        trainable = [(each, each.requires_grad) for each in parameters]
        try:
            for hook in self.before_step:
                hook(step)
            yield
        except BaseException:
            for group, was in zip(groups, kept, strict=False):
                group.update(was)
            for parameter, requires_grad in trainable:
                parameter.requires_grad_(requires_grad)
            raise

    def wanting_batch(self, step: int) -> list[Callable[[int, Any, Any], Any]]:
        return [hook for every, hook in self.on_batch if step % every == 0]


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value
