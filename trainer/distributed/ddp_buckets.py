"""Gives DDP the buckets that it had at the restored step, so that its sums keep their bits.

DDP puts all gradients into one bucket in its first step, and then sorts them by the order in which they
came. On three or more ranks, a gradient's place in its bucket decides the order of the ranks in its sum.
"""

import functools
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from ...storage.run.weights import ABOUT
from ..common.torch_private import has_sorted_buckets, rebucket, rebucketed_parameters, reset_buckets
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

    def accept(self) -> None:
        """Call it once a step's backward passes count."""
        for each in self._orders.values():
            each.accept()


class _Order:
    """The order in which a backward pass reaches one DDP's parameters."""

    def __init__(self, wrapper: DistributedDataParallel, parameters: list[torch.Tensor]) -> None:
        # Empty before the first update, so that a redone first step has one bucket again.
        self.numbers: list[int] = []
        self._wrapper, self._parameters = wrapper, parameters
        self._seen: dict[int, None] = {}
        self._hooks: list[RemovableHandle] = []
        # Whether the script had sorted the buckets before the loop. None until then.
        self._began_sorted: bool | None = None

    def load(self, numbers: list[int]) -> None:
        self.numbers = numbers if sorted(numbers) == list(range(len(self._parameters))) else []

    def apply(self) -> None:
        self._stop_watching()
        if not rebucketed_parameters(self._wrapper):  # The script may have added a hook since.
            return
        is_sorted = has_sorted_buckets(self._wrapper)
        if self._began_sorted is None:
            self._began_sorted = is_sorted
        if self.numbers:
            if not is_sorted:
                rebucket(self._wrapper, self._parameters, self.numbers)
            return
        if is_sorted and not self._began_sorted:
            reset_buckets(self._wrapper)
        self._hooks = [
            each.register_post_accumulate_grad_hook(functools.partial(self._see, number))
            for number, each in enumerate(self._parameters)
        ]

    def accept(self) -> None:
        if len(self._seen) == len(self._parameters):
            self.numbers = list(self._seen)
            self._stop_watching()

    def _see(self, number: int, _parameter: torch.Tensor) -> None:
        self._seen.setdefault(number)

    def _stop_watching(self) -> None:
        self._seen.clear()
        while self._hooks:
            self._hooks.pop().remove()
