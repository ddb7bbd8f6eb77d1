"""Gives each kind of object that a script asks to save an exact state_dict and load_state_dict."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ...ops.errors import UsageError
from ..distributed.wrappers import refuse_unsupported
from .groups import keeping_groups
from .objects import Objects, is_torchs
from .optimizers import family_of, is_optimizer


class Stateful:
    """Any object with the two methods. `elsewhere` are the modules and optimizers that are saved apart."""

    def __init__(self, name: str, item: Any, elsewhere: Mapping[str, Any], is_checked: bool = True) -> None:
        self.item, self.is_rewound = item, is_checked
        self.is_custom = is_checked and not is_torchs(item)
        self._objects = Objects(name, item.state_dict(), lambda: {**elsewhere, "self": item})

    @property
    def devices(self) -> dict[str, str]:
        return self._objects.devices

    def state_dict(self) -> Any:
        return self._objects.describe(self.item.state_dict())

    def load_state_dict(self, saved: Any) -> None:
        state = self._objects.revive(saved)
        with keeping_groups(family_of(self.item)):
            self.item.load_state_dict(state)


class InPlaceDict:
    """Loads into the script's own dict, so that its references to it stay valid."""

    def __init__(self, values: dict[Any, Any]) -> None:
        self._values = values

    def state_dict(self) -> dict[Any, Any]:
        return dict(self._values)

    def load_state_dict(self, saved: dict[Any, Any]) -> None:
        self._values.clear()
        self._values.update(saved)


def is_plain_dict(item: Any) -> bool:
    return isinstance(item, dict) and not hasattr(item, "load_state_dict")


class GeneratorState:
    is_rewound = True

    def __init__(self, generator: torch.Generator) -> None:
        self.state_dict: Callable[[], Any] = generator.get_state
        self.load_state_dict = generator.set_state


def saved_apart(items: Mapping[str, Any]) -> dict[str, Any]:
    """The modules and optimizers among the items, which the state of other objects may refer to."""
    found = {name: item for name, item in items.items() if isinstance(item, torch.nn.Module)}
    for name, item in items.items():
        if hasattr(item, "param_groups"):
            found |= {f"{name} {number}": each for number, each in enumerate(family_of(item))}
    return found


def require_saveable(name: Any, item: Any) -> None:
    if isinstance(item, torch.nn.Module):
        refuse_unsupported(item)
    has_methods = hasattr(item, "state_dict") and hasattr(item, "load_state_dict")
    is_known = is_optimizer(item) or is_plain_dict(item) or isinstance(item, torch.Generator)
    if not (isinstance(name, str) and (has_methods or is_known)):
        raise UsageError(
            f"{name!r} cannot be saved: it needs state_dict() and load_state_dict().\n"
            'Keep a plain value in a dict, such as {"loss": 0.3}.'
        )
