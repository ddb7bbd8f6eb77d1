"""Saves a ZeroRedundancyOptimizer as the optimizer inside it would be saved if it had all parameters.

Each parameter's moments are in the state of the rank that has them, so any number of ranks can load them.
"""

from typing import Any

import torch

from ...ops.errors import UsageError
from ..common.results import does_not_fit
from .groups import NamedParameters
from .optimizer_state import OptimizerState
from .optimizers import parameters_of


class ZeroState(OptimizerState):
    def __init__(self, name: str, optimizer: Any, named: NamedParameters) -> None:
        if not isinstance(getattr(optimizer, "optim", None), torch.optim.Optimizer):
            raise UsageError(
                "a ZeroRedundancyOptimizer with overlap_with_ddp=True cannot be saved, because it updates "
                "during the backward pass.\nLeave that argument out."
            )
        super().__init__(name, optimizer.optim, named)
        self.optimizer, self._inner = optimizer, optimizer.optim
        numbers = {parameter: number for number, parameter in enumerate(parameters_of(optimizer))}
        # Those of this rank's parameters among all.
        self.numbers = [numbers[each] for each in parameters_of(self._inner)]
        self._sizes = self._sizes_now()

    def enter_loop(self) -> None:
        super().enter_loop()
        self.check()

    def check(self) -> None:
        if self._sizes_now() != self._sizes:
            raise UsageError(
                f"parameters were added to {self._name}, a ZeroRedundancyOptimizer, after its Guard was "
                "made.\nGive it all of them first. Those that are frozen get no update."
            )

    def parameter_at(self, path: str) -> torch.Tensor | None:
        return None

    def moments(self) -> dict[int, Any]:
        """This rank's, by the number of the parameter among all."""
        return {self.numbers[local]: each for local, each in super().state_dict()["state"].items()}

    def state_dict(self) -> dict[str, Any]:
        # A scheduler writes to the outer groups.
        for outer, inner in zip(self.optimizer.param_groups, self._inner.param_groups, strict=True):
            inner.update(_settings_of(outer))
        state, numbers = super().state_dict(), iter(range(sum(self._sizes)))
        groups = [
            _settings_of(group) | {"params": [next(numbers) for _ in range(size)]}
            for group, size in zip(state["param_groups"], self._sizes, strict=True)
        ]
        return state | {"state": {}, "param_groups": groups, "has_strides": True}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if [len(group["params"]) for group in saved["param_groups"]] != self._sizes:
            raise does_not_fit("its optimizer has other parameters")
        local = {number: place for place, number in enumerate(self.numbers)}
        groups = [
            _settings_of(group) | {"params": sorted(local[n] for n in group["params"] if n in local)}
            for group in saved["param_groups"]
        ]
        moments = {local[number]: each for number, each in saved["state"].items() if number in local}
        super().load_state_dict(saved | {"state": moments, "param_groups": groups})
        for outer, inner in zip(self.optimizer.param_groups, self._inner.param_groups, strict=True):
            outer.update(_settings_of(inner))

    def _sizes_now(self) -> list[int]:
        return [len(group["params"]) for group in self.optimizer.param_groups]


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in ("params", "param_names")}
