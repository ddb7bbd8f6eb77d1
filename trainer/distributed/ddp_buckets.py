"""Gives a restarted DDP the buckets that it had, so that its sums keep their bits.

DDP puts all gradients into one bucket in its first step, and then sorts them by the order in which they
came. On three or more ranks, a gradient's place in its bucket decides the order of the ranks in its sum.
"""

import functools
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ...storage.run.weights import ABOUT
from ..common.torch_private import rebucket, rebucketed_parameters
from .wrappers import replicated_modules


class DdpBuckets:
    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        wrappers = dict.fromkeys(each for module in modules for each in replicated_modules(module))
        self._orders = {
            str(number): _Order(each, parameters)
            for number, each in enumerate(wrappers)
            if dist.get_world_size(each.process_group) > 2 and (parameters := rebucketed_parameters(each))
        }

    @property
    def extras(self) -> dict[str, "DdpBuckets"]:
        return {f"{ABOUT}-ddp-order": self} if self._orders else {}

    def state_dict(self) -> dict[str, list[int]]:
        return {name: each.numbers for name, each in self._orders.items()}

    def load_state_dict(self, saved: dict[str, list[int]] | None) -> None:
        for name, each in self._orders.items():
            each.load((saved or {}).get(name, []))

    def begin_training(self) -> None:
        """Call it on all ranks, before the first step of each plan."""
        for each in self._orders.values():
            each.apply()

    def begin_update(self) -> None:
        for each in self._orders.values():
            each.accept()


class _Order:
    """The order in which a backward pass reaches one DDP's parameters."""

    def __init__(self, wrapper: DistributedDataParallel, parameters: list[torch.Tensor]) -> None:
        # Empty before the first update, so that a redone first step has one bucket again.
        self.numbers: list[int] = []
        self._wrapper, self._parameters = wrapper, parameters
        self._seen: dict[int, None] = {}
        self._hooks = [
            each.register_post_accumulate_grad_hook(functools.partial(self._see, number))
            for number, each in enumerate(parameters)
        ]

    def load(self, numbers: list[int]) -> None:
        if sorted(numbers) == list(range(len(self._parameters))):
            self.numbers = numbers

    def apply(self) -> None:
        if self.numbers and self._hooks:
            self._stop_watching()
            if rebucketed_parameters(self._wrapper):  # The script may have added a hook since.
                rebucket(self._wrapper, self._parameters, self.numbers)

    def accept(self) -> None:
        if self._hooks and len(self._seen) == len(self._parameters):
            self._stop_watching()
            self.numbers = list(self._seen)

    def _see(self, number: int, _parameter: torch.Tensor) -> None:
        self._seen.setdefault(number)

    def _stop_watching(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
