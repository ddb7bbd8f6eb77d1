"""What an optimizer that wraps others keeps in its own attributes, such as slow weights and a count."""

from typing import Any

import torch

from .optimizers import parameters_of
from .watchers import parts_of, write_into

_NOT_STATE = ("param_groups", "defaults")


class WrapperAttributes:
    def __init__(self, wrapper: Any, inner: Any) -> None:
        self._wrapper, self._inner = wrapper, inner
        self._first_names = set(vars(wrapper))

    def state_dict(self) -> dict[str, Any]:
        parameters = parameters_of(self._wrapper)
        keys = {"by_parameter": parameters, "by_address": list(map(id, parameters))}
        addresses = set(keys["by_address"])
        saved: dict[str, dict[str, Any]] = {"plain": {}, "by_parameter": {}, "by_address": {}, "more": {}}
        for name, value in vars(self._wrapper).items():
            is_inners = isinstance(value, dict | list | torch.Tensor) and value is getattr(
                self._inner, name, None
            )
            if name in _NOT_STATE or is_inners or name.startswith("_optimizer_"):
                continue
            if isinstance(value, dict) and (entry := _keyed_by(value, addresses, name == "state")):
                saved[entry][name] = {n: value[key] for n, key in enumerate(keys[entry]) if key in value}
            elif _is_plain(value):
                saved["plain"][name] = value
            elif not isinstance(value, str | torch.device) and parts_of(value, lambda _: False) is not None:
                saved["more"][name] = value
        return {entry: items for entry, items in saved.items() if items or entry in ("plain", "by_parameter")}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        attributes, parameters = vars(self._wrapper), parameters_of(self._wrapper)
        values = saved["plain"] | saved.get("more", {})
        for name in {name for of in self.state_dict().values() for name in of} - self._first_names:
            if all(name not in saved.get(entry, ()) for entry in ("by_parameter", "by_address")):
                del attributes[name]  # It appeared during training, and may be newer than the checkpoint.
        for name, value in values.items():
            live = attributes.get(name)
            value = _moved(value, live, parameters[0].device)
            if not (isinstance(live, dict) and write_into(live, value)):
                attributes[name] = value
        for entry, key_of in (("by_parameter", lambda each: each), ("by_address", id)):
            for name, by_number in saved.get(entry, {}).items():
                table = attributes[name] = attributes[name] if isinstance(attributes.get(name), dict) else {}
                loaded = {
                    key_of(each): _moved(by_number[number], table.get(key_of(each)), each.device)
                    for number, each in enumerate(parameters)
                    if number in by_number
                }
                table.clear()
                table.update(loaded)


def _keyed_by(table: dict[Any, Any], addresses: set[int], is_state: bool) -> str | None:
    if table and all(type(key) is int and key in addresses for key in table):
        return "by_address"
    return "by_parameter" if is_state or (table and addresses.issuperset(map(id, table))) else None


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    if isinstance(value, torch.Tensor):
        return not isinstance(value, torch.nn.Parameter)
    return isinstance(value, bool | int | float)


def _moved(value: Any, live: Any, device: torch.device) -> Any:
    """Moves tensors to the parameters' device, but for scalars and those that were loaded in place."""
    if isinstance(value, dict):
        live = live if isinstance(live, dict) else {}
        for key, item in value.items():
            value[key] = _moved(item, live.get(key), device)
        return value
    if type(value) in (list, tuple):
        live = live if type(live) is type(value) and len(live) == len(value) else [None] * len(value)
        return type(value)(_moved(item, was, device) for item, was in zip(value, live, strict=True))
    return (
        value.to(device) if isinstance(value, torch.Tensor) and value.dim() and value is not live else value
    )
