"""Keeps what forward passes change in a model independent of which rank computes what, and of faults."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ...storage.checkpoint import codec
from ...storage.checkpoint.forms import compact, is_dense
from ..common.tensors import have_same_bits
from ..common.torch_private import has_own_state_dict
from ..state.attributes import IN_STATE_DICT, Change, Changes, Kind, Watch
from ..state.generators import generators_in, set_generator, state_of_generator
from ..state.objects import Objects
from ..state.watchers import copied
from ..state.weights import Weights

_LOOSE = (Kind.ATTRIBUTE, Kind.NON_PERSISTENT)
# The attempts, from each restore on, in which even large tensors are compared with their copies.
_THOROUGH_ATTEMPTS = 2


@dataclass
class Effects:
    """What a step's forward passes have changed. It takes effect with the update."""

    # The values of the dense persistent buffers, changed or not, since BatchNorm's change without a trace.
    buffers: list[torch.Tensor]
    first: Changes = field(default_factory=dict)
    carried: Changes = field(default_factory=dict)
    # The packed results of get_extra_state(), by the module's prefix.
    extra: dict[str, bytes] = field(default_factory=dict)
    # The states of the generators that modules have as attributes. Each rank keeps its own.
    generators: list[Any] = field(default_factory=list)

    def packed(self) -> bytes:
        """All but the buffers and the generators. It is empty for most models."""
        if not (self.first or self.carried or self.extra):
            return b""
        first, carried = (
            {name: tuple(each) for name, each in of.items()} for of in (self.first, self.carried)
        )
        return codec.pack({"model": first, "carried": carried, "extra": self.extra})

    def as_on_first_rank(self, buffers: list[torch.Tensor], packed: bytes) -> "Effects":
        *changes, extra = codec.unpack(packed).values() if packed else ({}, {}, {})
        first, carried = ({name: Change(*each) for name, each in of.items()} for of in changes)
        return Effects(buffers, first, carried, extra, self.generators)


class ForwardState:
    """Every micro-batch starts from the same buffers and attributes, and the step keeps the first one's.

    A module that makes its own state_dict, or is one of `others`, is not turned back between micro-batches.
    The step keeps what rank 0's last one leaves in it.
    """

    def __init__(
        self, model: torch.nn.Module, others: Mapping[str, Any], swaps_parameters: bool, device: torch.device
    ) -> None:
        self._model, self._device = model, device
        self._others = {name: each for name, each in others.items() if isinstance(each, torch.nn.Module)}
        self._saved_kinds = (Kind.BUFFER,) if swaps_parameters else IN_STATE_DICT
        self._modules: dict[str, torch.nn.Module] = {}

    def start(self) -> None:
        """Call it before the first step or validation of each plan."""
        self._attempts, inside = 0, Weights(self._model).modules()
        known = set(map(id, inside.values()))
        modules = inside | {
            f"state.{name}.{prefix}": module
            for name, other in self._others.items()
            for prefix, module in Weights(other).modules().items()
            if id(module) not in known
        }
        if modules == self._modules:
            return
        self._modules, saved = modules, self._saved_kinds

        def carried_kinds(module: Any) -> tuple[Kind, ...]:
            return _LOOSE * has_own_state_dict(module) if id(module) in known else (*_LOOSE, Kind.BUFFER)

        self._first = Watch(inside, lambda each: (*saved, *_LOOSE * (not has_own_state_dict(each))), is_dense)
        self._carried = Watch(modules, carried_kinds, lambda _: False)
        self._extra = {
            prefix: Objects(prefix + "_extra_state", module.get_extra_state(), dict, in_place=False)
            for prefix, module in modules.items()
            if type(module).get_extra_state is not torch.nn.Module.get_extra_state
        }
        self._buffers, self._generators = self._first.held(), list(generators_in(modules).values())

    def take_warnings(self) -> list[str]:
        return self._first.take_warnings() + self._carried.take_warnings()

    @contextlib.contextmanager
    def attempt(self) -> Iterator[Effects]:
        """Fills in the effects of the passes inside it, and leaves the model as it found it."""
        self.remember()
        self._effects = effects = Effects(self._before)
        try:
            yield effects
            effects.generators = self._generator_states()
            effects.extra = {
                prefix: now
                for prefix, was in self._extra_before.items()
                if (now := self._extra_state(prefix)) != was
            }
        finally:
            effects.carried = _frozen(self._carried.changes(self._is_thorough))
            self._put_back_carried(effects.carried)

    def remember(self) -> bool:
        """Takes the present as the state to turn back to. False if no attribute has changed meanwhile."""
        self._attempts += 1
        has_changed = self._refresh()
        self._before, self._generators_before = self._copy_buffers(), self._generator_states()
        self._extra_before = {prefix: self._extra_state(prefix) for prefix in self._extra}
        return has_changed or bool(self._generators)

    def may_have_changed(self) -> bool:
        """Whether an attribute may differ from what was remembered."""
        return bool(self._generators) or self._first.may_have_changed() or self._carried.may_have_changed()

    def put_back(self) -> None:
        self._first.undo(self._first.changes(thorough=True))
        self._assign_buffers(self._before)
        self._put_back_carried(self._carried.changes(thorough=True))

    def has_remembered_buffers(self) -> bool:
        return all(map(have_same_bits, map(compact, self._buffers), self._before))

    def end_pass(self, keep: bool) -> None:
        """Turns the model back to the step's start. With `keep`, this pass's changes become the step's."""
        changes = self._first.changes(self._is_thorough)
        try:
            if keep:
                self._effects.first, self._effects.buffers = _frozen(changes), self._copy_buffers()
                # All ranks expect the old shapes. A buffer with a new one is among the changes.
                for number, was in enumerate(self._before if changes else ()):
                    if (now := self._effects.buffers[number]).shape != was.shape or now.dtype != was.dtype:
                        self._effects.buffers[number] = was
        finally:
            self._first.undo(changes)
            self._assign_buffers(self._before)

    def apply(self, effects: Effects) -> None:
        self._assign_buffers(effects.buffers)
        self._first.apply(effects.first, self._device)
        self._carried.apply(effects.carried, self._device)
        self._set_extra_states(effects.extra)
        self._set_generators(effects.generators)

    @contextlib.contextmanager
    def validating(self, is_alone: bool) -> Iterator[None]:
        """Undoes changes, which follow from a rank's share of the data. A lone rank keeps its buffers."""
        self._refresh()
        buffers = None if is_alone else self._copy_buffers()
        try:
            yield
        finally:
            changes = self._first.changes(thorough=True)
            self._first.undo(
                n for n, each in changes.items() if not (is_alone and each.kind in IN_STATE_DICT)
            )
            self._assign_buffers(buffers or [])

    @property
    def _is_thorough(self) -> bool:
        return self._attempts <= _THOROUGH_ATTEMPTS

    def _refresh(self) -> bool:
        if has_changed := self._first.refresh(self._is_thorough):
            self._buffers = self._first.held()
        return self._carried.refresh(self._is_thorough) or has_changed

    def _put_back_carried(self, changes: Changes) -> None:
        self._carried.undo(changes)
        self._set_extra_states(self._extra_before)
        self._set_generators(self._generators_before)

    def _copy_buffers(self) -> list[torch.Tensor]:
        return [compact(buffer).detach().clone() for buffer in self._buffers]

    def _assign_buffers(self, values: list[torch.Tensor]) -> None:
        if values:
            with torch.no_grad():
                for buffer, value in zip(self._buffers, values, strict=True):
                    compact(buffer).copy_(value)

    def _generator_states(self) -> list[Any]:
        return [state_of_generator(each) for each in self._generators]

    def _set_generators(self, states: list[Any]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            set_generator(generator, state)

    def _extra_state(self, prefix: str) -> bytes:
        state = self._extra[prefix].describe(self._modules[prefix].get_extra_state())
        return codec.pack({prefix + "_extra_state": state})

    def _set_extra_states(self, states: dict[str, bytes]) -> None:
        for prefix, state in states.items():
            if self._extra_state(prefix) != state:
                (saved,) = codec.unpack(state).values()
                self._modules[prefix].set_extra_state(self._extra[prefix].revive(saved))


def _frozen(changes: Changes) -> Changes:
    return {name: change._replace(value=copied(change.value)) for name, change in changes.items()}
