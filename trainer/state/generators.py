"""The random number generators of torch, numpy and Python, read and set in one way."""

import random
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import torch

from ..distributed.group import as_tensor

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def state_of_generator(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def generators_in(modules: Mapping[str, torch.nn.Module]) -> dict[str, Any]:
    """Those that the modules have as attributes, by dotted name. The global ones are seeded instead."""
    return {
        prefix + name: value
        for prefix, module in modules.items()
        for name, value in vars(module).items()
        if type(value) in GENERATORS and value is not torch.default_generator
    }


class GlobalGenerators:
    """Those that a script draws from if it names none. Reading them is quick enough for each step."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module = None if device.type == "cpu" else torch.get_device_module(device)

    def state_dict(self) -> dict[str, bytes]:
        numpy: Any = np.random.get_state()
        states = {
            "torch": torch.default_generator.get_state().numpy().tobytes(),
            "python": msgspec.msgpack.encode(random.getstate()),
            "numpy": msgspec.msgpack.encode((numpy[0], numpy[1].tobytes(), *numpy[2:])),
        }
        if self._module:
            states[self._device.type] = self._module.get_rng_state(self._device).numpy().tobytes()
        return states

    def load_state_dict(self, saved: Mapping[str, bytes] | None) -> None:
        """A rank that a resize has added gets nothing, and keeps what its script has seeded."""
        if not saved:
            return
        torch.default_generator.set_state(as_tensor(saved["torch"]))
        version, words, gauss = msgspec.msgpack.decode(saved["python"])
        random.setstate((version, tuple(words), gauss))
        kind, keys, *rest = msgspec.msgpack.decode(saved["numpy"])
        np.random.set_state((kind, np.frombuffer(keys, np.uint32), *rest))
        if self._module and self._device.type in saved:
            self._module.set_rng_state(as_tensor(saved[self._device.type]), self._device)
