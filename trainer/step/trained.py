"""The parameters whose gradients a step sums, clips and drops."""

from typing import Any

import torch

from ..state.optimizers import family_of, parameters_of


class Trained:
    def __init__(self, model: torch.nn.Module, optimizer: Any) -> None:
        self._model, self._optimizer = model, optimizer
        self._family = family_of(optimizer)
        self.refresh()

    def refresh(self) -> None:
        """Call it whenever the model or the optimizer may have got other parameters."""
        in_model, self._optimized = list(self._model.parameters()), self.optimized()
        optimized = set(self._optimized)
        self.all = list({*in_model, *optimized})
        self._outside = list(optimized - set(in_model))
        rest = [each for each in in_model if each not in optimized]
        # An optimizer may step master copies, one by one or flattened, by the gradients of the model's own.
        sizes = [each.numel() for each in self._outside]
        is_flat = sum(sizes) >= sum(each.numel() for each in rest if each.requires_grad)
        self._mastered = [each for each in rest if (sizes and is_flat) or each.numel() in sizes]

    def refresh_if_regrouped(self) -> bool:
        if is_regrouped := len(self.optimized()) != len(self._optimized):
            self.refresh()
        return is_regrouped

    def optimized(self) -> list[torch.Tensor]:
        if len(self._family) == 1:
            return parameters_of(self._optimizer)
        return list(dict.fromkeys(each for member in self._family for each in parameters_of(member)))

    def summed(self) -> list[torch.Tensor]:
        optimized = self.optimized()
        if len(optimized) != len(self._optimized):
            self.refresh()
        return [each for each in optimized + self._mastered if each.requires_grad]

    def clipped(self) -> list[torch.Tensor]:
        """A master copy has no gradient before the update, unlike a parameter that the loss function uses."""
        has_masters = self._mastered and any(each.grad is None for each in self._outside)
        return self.optimized() + (self._mastered if has_masters else [])

    def drop_gradients(self) -> None:
        for parameter in self.all:
            parameter.grad = None
