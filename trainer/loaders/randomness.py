"""The generators that a sampler or a data set draws from, as bytes."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import torch

from ...storage.checkpoint import codec
from ..common.seeding import keeping_generators
from ..distributed.group import as_tensor
from ..state.generators import GENERATORS, GlobalGenerators, set_generator, state_of_generator

_CPU = GlobalGenerators(torch.device("cpu"))
_SCALARS = (bool, int, float, str, type(None))
# An unseeded script gives these another value in each process.
_SEEDS = ("seed", "initial_seed")
_WRAPPED = ("dataset", "transform", "data_collator")


class Randomness:
    """The generators among some objects' attributes. `with_counters` adds the numbers that have changed."""

    def __init__(self, holders: Mapping[str, Any], with_counters: bool = False) -> None:
        self._holders = {name: each for name, each in holders.items() if hasattr(each, "__dict__")}
        self._first = self._attributes(_SCALARS) if with_counters else {}

    @classmethod
    def of_reading(cls, dataset: Any, collate: Any) -> "Randomness":
        holders = {"dataset": dataset, "collate": collate}
        for name, holder in (pending := list(holders.items())):
            for key in _WRAPPED:
                inner = getattr(holder, "__dict__", {}).get(key)
                if inner is not None and not any(inner is each for each in holders.values()):
                    holders[f"{name}.{key}"] = inner
                    pending.append((f"{name}.{key}", inner))
        return cls(holders)

    def read(self, with_globals: bool = True) -> bytes:
        generators = {name: _as_bytes(each) for name, each in self._attributes(GENERATORS).items()}
        counters = {
            name: repr(value) if type(value) is int else [value]  # A seed may have more than 64 bits.
            for name, value in (self._attributes(_SCALARS) if self._first else {}).items()
            if value != self._first.get(name) or name.endswith(_SEEDS)
        }
        return msgspec.msgpack.encode((_CPU.state_dict() if with_globals else None, generators, counters))

    def write(self, data: bytes) -> None:
        globals_, generators, counters = msgspec.msgpack.decode(data)
        _CPU.load_state_dict(globals_)
        held = self._attributes(GENERATORS)
        # A generator that is made at its first use must be made again, if that use is done again.
        for name in held.keys() - generators.keys() if self._first else ():
            self._set(name, None)
        for name, value in self._first.items():
            if value is not None:
                self._set(name, value)
        for name, value in counters.items():
            self._set(name, int(value) if isinstance(value, str) else value[0])
        for name, (is_torchs, state) in generators.items():
            if is_torchs:
                self._set(name, generator := held.get(name) or torch.Generator())
                generator.set_state(as_tensor(state))
            elif name in held:
                set_generator(held[name], codec.unpack(state))

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        before = self.read()
        try:
            yield
        finally:
            self.write(before)

    def _attributes(self, kinds: tuple[type, ...]) -> dict[str, Any]:
        return {
            f"{name}/{key}": value
            for name, holder in self._holders.items()
            for key, value in vars(holder).items()
            # The loader's own numbers are settings, and its generator is all that changes.
            if type(value) in kinds and (name != "loader" or key == "generator")
            if value is not torch.default_generator
        }

    def _set(self, name: str, value: Any) -> None:
        holder, _, key = name.partition("/")
        if holder in self._holders:
            vars(self._holders[holder])[key] = value


def _as_bytes(generator: Any) -> tuple[bool, bytes]:
    if isinstance(generator, torch.Generator):
        return True, generator.get_state().numpy().tobytes()
    return False, codec.pack(state_of_generator(generator))


def keeping_globals() -> contextlib.AbstractContextManager[None]:
    return keeping_generators(torch.device("cpu"))
