"""The user's functions that run inside a step."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..common.containers import tensors_in
from ..common.tensors import overwrite
from ..state.optimizers import family_of, parameters_of


class Hooks:
    def __init__(self, model: torch.nn.Module, optimizer: Any) -> None:
        self.before_step: list[Callable[[int], Any]] = []
        self.after_update: list[Callable[[int], Any]] = []
        # Each hook with its interval in steps.
        self.on_batch: list[tuple[int, Callable[[int, Any, Any], Any]]] = []
        self._model, self._optimizer, self._family = model, optimizer, family_of(optimizer)

    @contextlib.contextmanager
    def attempting(self, step: int) -> Iterator[None]:
        """Runs the before_step hooks. A failed attempt restores the settings, so `lr *= 0.1` applies once."""
        if not self.before_step:
            yield
            return
        lists = [(each.param_groups, list(each.param_groups)) for each in self._family]
        groups = [(group, dict(group), list(group["params"])) for _, was in lists for group in was]
        settings = [value for group, _, _ in groups for name, value in group.items() if name != "params"]
        tensors = [(each, each.clone()) for each in tensors_in(settings)]
        parameters = (*self._model.parameters(), *parameters_of(self._optimizer))
        trainable = [(each, each.requires_grad) for each in parameters]
        try:
            for hook in self.before_step:
                hook(step)
            yield
        except BaseException:
            # In place, because the script may hold these lists, dicts and tensors.
            for live, was in lists:
                live[:] = was
            for group, was, members in groups:
                group.clear()
                group.update(was)
                if isinstance(group["params"], list):
                    group["params"][:] = members
            for tensor, was in tensors:
                overwrite(tensor, was)
            for parameter, requires_grad in trainable:
                parameter.requires_grad_(requires_grad)
            raise

    def wanting_batch(self, step: int) -> list[Callable[[int, Any, Any], Any]]:
        return [hook for every, hook in self.on_batch if step % every == 0]
