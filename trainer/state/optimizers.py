"""Saves and restores an optimizer's state exactly, including optimizers that wrap another."""

from typing import Any

import torch

from ...storage.checkpoint.shards import is_sharded
from ..common.results import does_not_fit

_NOT_STATE = ("param_groups", "defaults")


def is_optimizer(item: Any) -> bool:
    return isinstance(item, torch.optim.Optimizer) or _inner_of(item) is not None


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class OptimizerState:
    """Bypasses a wrapper's own state_dict, since most omit their slow weights or key them by address."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        inner = _inner_of(optimizer)
        self._inner = None if inner is None else OptimizerState(inner)

    def state_dict(self) -> dict[str, Any]:
        if not self._inner:
            return self.optimizer.state_dict() | {"kind": type(self.optimizer).__name__}
        saved, numbers = self._inner.state_dict(), {p: n for n, p in enumerate(parameters_of(self.optimizer))}
        plain, by_parameter = {}, {}
        for name, value in vars(self.optimizer).items():
            if name in _NOT_STATE or value is getattr(self._inner.optimizer, name, None):
                continue
            if isinstance(value, dict) and (
                name == "state" or (value and all(key in numbers for key in value))
            ):
                by_parameter[name] = {n: value[p] for p, n in numbers.items() if p in value}
            elif _is_plain(value):
                plain[name] = value
        return saved | {
            "wrappers": [*saved.get("wrappers", ()), {"plain": plain, "by_parameter": by_parameter}]
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if not self._inner and saved.get("kind") != (kind := type(self.optimizer).__name__):
            raise does_not_fit(f"it holds the state of {saved.get('kind')}, not of {kind}")
        try:
            if self._inner:
                self._load_wrapper(self._inner, saved)
            else:
                self._load_plain(
                    {name: value for name, value in saved.items() if name not in ("wrappers", "kind")}
                )
        except (ValueError, LookupError) as error:
            raise does_not_fit(f"its optimizer has other parameters: {error}") from None

    def _load_wrapper(self, inner: "OptimizerState", saved: dict[str, Any]) -> None:
        attributes, parameters = vars(self.optimizer), parameters_of(self.optimizer)
        aliases = [
            name
            for name in ("param_groups", "state")
            if attributes.get(name) is getattr(inner.optimizer, name)
        ]
        *others, own = saved["wrappers"]
        inner.load_state_dict(saved | {"wrappers": others})
        # Loading replaces the inner optimizer's `param_groups` and `state`, so rebind the wrapper's.
        attributes.update({name: getattr(inner.optimizer, name) for name in aliases})
        attributes.update(_moved(own["plain"], parameters[0].device))
        for name, values in own["by_parameter"].items():
            attributes[name].clear()
            attributes[name].update(
                {parameters[n]: _moved(v, parameters[n].device) for n, v in values.items()}
            )

    def _load_plain(self, saved: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(saved)
        # torch casts each moment to its parameter's dtype. Undo that, and match the parameter's strides.
        numbers = [number for group in saved["param_groups"] for number in group["params"]]
        for number, parameter in zip(numbers, parameters_of(self.optimizer), strict=True):
            for name, value in saved.get("state", {}).get(number, {}).items():
                loaded = self.optimizer.state[parameter].get(name)
                if not isinstance(value, torch.Tensor) or not isinstance(loaded, torch.Tensor):
                    continue
                if value.shape == parameter.shape and not parameter.is_contiguous() and not is_sharded(value):
                    value = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
                elif loaded.dtype == value.dtype:
                    continue
                self.optimizer.state[parameter][name] = value.to(loaded.device)


def _inner_of(item: Any) -> Any:
    if not (hasattr(item, "param_groups") and hasattr(item, "step")):
        return None
    return next((value for value in vars(item).values() if value is not item and is_optimizer(value)), None)


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, torch.Tensor):
        return not isinstance(value, torch.nn.Parameter)
    return isinstance(value, bool | int | float)


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        return {key: _moved(item, device) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_moved(item, device) for item in value)
    return value.to(device) if isinstance(value, torch.Tensor) and value.dim() else value
