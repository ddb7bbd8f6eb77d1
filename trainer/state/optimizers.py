"""Recognises optimizers, including those that wrap others, and joins several into one."""

from collections.abc import Sequence
from typing import Any

import torch


class Optimizers:
    """Steps several optimizers in turn."""

    def __init__(self, members: Sequence[Any]) -> None:
        self.members = list(members)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for member in self.members for group in member.param_groups]

    def step(self) -> None:
        for member in self.members:
            member.step()


def joined(given: Any) -> Any:
    """One optimizer for a Trainer's argument, which may be a list."""
    if not isinstance(given, list | tuple):
        return given
    return given[0] if len(given) == 1 else Optimizers(given)


def members_of(optimizer: Any) -> list[Any]:
    return optimizer.members if isinstance(optimizer, Optimizers) else [optimizer]


def can_step(item: Any) -> bool:
    return hasattr(item, "param_groups") and hasattr(item, "step") and not isinstance(item, type)


def is_optimizer(item: Any) -> bool:
    return isinstance(item, torch.optim.Optimizer) or first_inner_of(item) is not None


def is_sharding(optimizer: Any) -> bool:
    """Whether each rank has the state of only some of the parameters."""
    # By name, because importing it takes a second.
    return any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__)


def first_inner_of(item: Any) -> Any:
    """The first optimizer among the item's attributes."""
    attributes = getattr(item, "__dict__", {}) if can_step(item) else {}
    return next((value for value in attributes.values() if value is not item and is_optimizer(value)), None)


def inners_of(item: Any) -> dict[str, Any]:
    """The optimizers among the item's attributes, and in its lists and dicts, by their place."""
    found: dict[int, tuple[str, Any]] = {}
    for name, value in getattr(item, "__dict__", {}).items():
        held: Any = enumerate(value) if isinstance(value, list | tuple) else ()
        held = value.items() if isinstance(value, dict) and name != "state" else held
        for key, each in (("", value), *held):
            if each is not item and can_step(each):
                found.setdefault(id(each), (f"{name}.{key}".rstrip("."), each))
    return dict(found.values())


def family_of(item: Any) -> list[Any]:
    """The item if it is an optimizer, and all optimizers inside it."""
    family, pending = {}, [item]
    while pending:
        if id(each := pending.pop(0)) not in family:
            family[id(each)] = each
            pending += inners_of(each).values()
    return [each for each in family.values() if can_step(each)]


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def all_parameters_of(optimizer: Any) -> list[torch.Tensor]:
    """Also those that only an optimizer inside it has. Each appears once."""
    return list(dict.fromkeys(each for member in family_of(optimizer) for each in parameters_of(member)))
