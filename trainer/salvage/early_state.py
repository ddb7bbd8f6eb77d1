"""Keeps, at the start of each step, the small parts of the state that may change before the update.

Parameters and an optimizer's moments are not copied. Their version counters tell whether they have changed.
"""

import collections
from typing import Any

import torch

from ..common.containers import tensors_in
from ..common.tensors import copy_of, overwrite, size_of
from ..common.torch_private import version_of
from ..state.optimizers import all_parameters_of, family_of
from ..state.state import State
from ..step.forward import ForwardState
from .samples import Samples

# A larger tensor in a script's own object, such as an average of the weights, is treated as a parameter is.
_MAX_COPIED_BYTES = 4096
MAX_ITEMS = 10_000
_SCALARS = (type(None), bool, int, float, str, bytes)


class TooLarge(Exception):
    """A part of the state is too large to keep at every step. The message names it."""


class EarlyState:
    def __init__(self, state: State, device: torch.device) -> None:
        modules = torch.nn.ModuleList(part.module for part in state.modules.values())
        self.modules = ForwardState(modules, {}, swaps_parameters=True, device=device)
        self._parts = state.other_parts
        self._optimizers = [each for optimizer in state.optimizers for each in family_of(optimizer)]
        self._weights = lambda: {
            *modules.parameters(),
            *(each for optimizer in state.optimizers for each in all_parameters_of(optimizer)),
        }

    def start(self) -> None:
        """Call it before the first `keep` of each plan."""
        self.modules.start()
        self._parameters = list(self._weights())
        self._samples = Samples(self._parameters)

    def keep(self) -> bool:
        """Returns whether an attribute of a module has changed since the last call. Raises TooLarge."""
        self._watched = self._parameters.copy()
        self._kept = {name: self._copy(name, part.state_dict()) for name, part in self._parts.items()}
        self._groups = [(group, self._copy_group(group)) for group in self._all_groups()]
        # A tensor, such as a learning rate, is the script's own object, so it is put back in place.
        self._settings = [(each, copy_of(each)) for _, kept in self._groups for each in tensors_in(kept)]
        self._versions = self._read_versions()
        self._samples.keep()
        self._trains = [each.requires_grad for each in self._parameters]
        return self.modules.remember()

    def is_intact(self, thorough: bool = True) -> bool:
        """Whether all that has no copy is as it was. Being thorough waits for the device."""
        return self._read_versions() == self._versions and not (thorough and self._samples.have_changed())

    def put_back(self) -> None:
        self.modules.put_back()
        # A step with several optimizers may freeze some parameters for a while.
        for parameter, trains in zip(self._parameters, self._trains, strict=True):
            if parameter.requires_grad != trains:
                parameter.requires_grad_(trains)
        for name, part in self._parts.items():
            part.load_state_dict(self._copy(name, self._kept[name]))
        for group, settings in self._groups:
            group.update(self._copy_group(settings))
        for live, value in self._settings:
            overwrite(live, value)
        self._versions = self._read_versions()

    def _all_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _read_versions(self) -> list[int]:
        return [*map(version_of, self._watched), *(len(group["params"]) for group in self._all_groups())]

    @staticmethod
    def _copy_group(group: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in group.items() if name != "params"}

    def _copy(self, name: str, state: Any) -> Any:
        items = 0

        def copy(value: Any) -> Any:
            nonlocal items
            kind = type(value)
            if kind in _SCALARS:
                return value
            if isinstance(value, torch.Tensor):
                # A generator's state is the one small tensor that is not that small.
                if size_of(value) <= _MAX_COPIED_BYTES or value is state:
                    return copy_of(value)
                self._watched.append(value)
                return value
            if issubclass(kind, dict | list | tuple | set | collections.deque):
                items += len(value)
            items += getattr(value, "nbytes", 0) // 1024
            if items > MAX_ITEMS:
                raise TooLarge(f"{name} has over {MAX_ITEMS} items")
            if isinstance(value, dict):
                copied = value.copy()
                for key, item in value.items():
                    copied[key] = copy(item)
                return copied
            if kind in (list, tuple):
                return kind(map(copy, value))
            if kind is collections.deque:
                return collections.deque(map(copy, value), value.maxlen)
            return value.copy() if hasattr(value, "copy") else value

        return copy(state)
