"""Saves and restores the parameters' `requires_grad` flags, which hooks may change during a loop."""

from collections.abc import Callable, Iterable

import torch


class Trainable:
    def __init__(self, parameters: Callable[[], Iterable[torch.Tensor]]) -> None:
        self._parameters = parameters
        # For each of the run's loops, the flags at its start and at its last step.
        self._loops: list[tuple[str, str]] = []
        self._entered = 0

    def enter_loop(self) -> None:
        self._entered += 1
        self._follow(self._loops, self._flags())

    def state_dict(self) -> list[tuple[str, str]]:
        if self._entered:
            self._loops[self._entered - 1] = (self._start, self._flags())
        return self._loops

    def load_state_dict(self, saved: list[tuple[str, str]]) -> None:
        if self._entered:
            self._follow(saved, self._start)

    @property
    def _start(self) -> str:
        return self._loops[self._entered - 1][0]

    def _follow(self, loops: list[tuple[str, str]], start: str) -> None:
        """Applies the saved flags, unless the script starts this loop with other parameters frozen."""
        index = self._entered - 1
        is_known = index < len(loops) and loops[index][0] == start
        self._loops = list(loops) if is_known else [*self._loops[:index], (start, start)]
        flags = int(self._loops[index][1], 16)
        for number, parameter in enumerate(self._parameters()):
            parameter.requires_grad_(bool(flags >> number & 1))

    def _flags(self) -> str:
        return f"{sum(each.requires_grad << number for number, each in enumerate(self._parameters())):x}"
