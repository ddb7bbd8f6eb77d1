"""The random number generators of torch, numpy and Python, read and set in one way."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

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
