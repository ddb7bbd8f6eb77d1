"""A module's whole state: its state_dict, and whatever else training has changed in it."""

import itertools
import operator
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ...ops.errors import UsageError
from ...storage.checkpoint.codec import Shared
from ..common.torch_private import buffers_of, children_of
from ..distributed.wrappers import reshard
from .attributes import IN_STATE_DICT, Change, Changes, Kind, Watch
from .generators import generators_in, set_generator, state_of_generator
from .objects import Objects
from .weights import Weights


@dataclass
class _Past:
    """What earlier loops have changed in a module. A later Trainer or Guard must know it too."""

    changed: dict[str, bool] = field(default_factory=dict)
    # The shape that each entry of the state_dict had before it changed. None if it was not there.
    shapes: dict[str, str | None] = field(default_factory=dict)


_pasts: weakref.WeakKeyDictionary[torch.nn.Module, _Past] = weakref.WeakKeyDictionary()


class ModuleState(Weights):
    def __init__(self, name: str, module: torch.nn.Module) -> None:
        super().__init__(module)
        self._name, self._past = name, _pasts.setdefault(module, _Past())
        self._objects = Objects(name, _other_than_tensors(super().state_dict()), dict, in_place=False)
        self.is_custom = any(
            type(each).get_extra_state is not torch.nn.Module.get_extra_state for each in module.modules()
        )
        # Whether the last `attributes_of_rank` held a buffer, whose value may change without a trace.
        self.has_own_buffers = False
        self._watch: Watch | None = None
        # Each with its state at the start of the loop.
        self._generators: dict[str, tuple[Any, Any]] = {}
        self._shapes: dict[str, str] = {}
        self._remember_children()

    def enter_loop(self) -> None:
        """What the script has set up to here, it sets again after a restart."""
        reshard(self.module)
        self._watch = Watch(self.modules(), lambda _: tuple(Kind), lambda _: True, with_parameter_shapes=True)
        generators = generators_in(self.modules())
        self._generators = {name: (each, state_of_generator(each)) for name, each in generators.items()}
        self._shapes = _shapes_of(super().state_dict())
        self._remember_children()

    def take_warnings(self) -> list[str]:
        return self._watch.take_warnings() if self._watch else []

    def first_shapes(self) -> dict[str, str]:
        """The shapes as the script builds them, however training has changed them since."""
        shapes = _shapes_of(super().state_dict()) | self._past.shapes
        return {name: shape for name, shape in shapes.items() if shape}

    def reshaped_names(self) -> list[str]:
        return list(self._past.shapes)

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        self._note_shapes(state)
        return state | self._objects.describe(_other_than_tensors(state))

    def attributes(self, thorough: bool = True) -> dict[str, tuple[Any, ...]]:
        """What the state_dict omits, and which of its tensors have appeared or been replaced."""
        if not (watch := self._watch):
            return {}
        changed = self._past.changed
        for name, change in watch.changes(thorough).items():
            changed[name] = changed.get(name, True) and change.is_in_place
        found = {name: change for name in sorted(changed) if (change := watch.current(name))}
        for name, change in found.items():
            value = change.value
            value = Shared(value) if change.kind in IN_STATE_DICT and value is not None else value
            found[name] = change._replace(value=value, is_in_place=change.is_in_place and changed[name])
        for name, (generator, _) in self._generators.items():
            found[name] = Change(Kind.GENERATOR.value, state_of_generator(generator), True, True)
        return {name: tuple(change) for name, change in found.items()}

    def attributes_of_rank(self, thorough: bool = True) -> dict[str, tuple[Any, ...]]:
        """Those that no wrapper keeps alike on all ranks. DDP does so for the buffers that it began with."""
        own = {
            name: change
            for name, change in self.attributes(thorough).items()
            if change[0] not in IN_STATE_DICT
            or (change[0] == Kind.BUFFER and self._is_reshaped(name, change[1]))
        }
        self.has_own_buffers = any(change[0] == Kind.BUFFER for change in own.values())
        return own

    def load(
        self, saved: Mapping[str, Any], attributes: Mapping[str, Any], of_rank: Mapping[str, Any] | None
    ) -> None:
        """`of_rank` takes the place of the attributes that differ by rank."""
        reshard(self.module)
        changes, saved = {name: Change(*change) for name, change in attributes.items()}, dict(saved)
        if of_rank is not None:
            changes = {name: change for name, change in changes.items() if change.kind in IN_STATE_DICT}
            for name, change in of_rank.items():
                changes[name] = change = Change(*change)
                if change.kind in IN_STATE_DICT and change.value is not None:
                    saved[name] = change.value
                else:
                    saved.pop(name, None)
        for name, (generator, first) in self._generators.items():
            set_generator(generator, changes[name].value if name in changes else first)
        changes = {name: change for name, change in changes.items() if change.kind != Kind.GENERATOR}
        self._rewind(changes)
        # A checkpoint of an earlier release does not say which buffers have appeared.
        late = {
            name: Change(Kind.BUFFER, saved[name], False, False)
            for prefix, module in self.modules().items()
            for own, buffer in buffers_of(module).items()
            if buffer is None and isinstance(saved.get(name := prefix + own), torch.Tensor)
        }
        self._apply(late | changes)
        self.load_state_dict({**saved, **self._objects.revive(_other_than_tensors(saved))})
        # Again, because a hook of load_state_dict may have reset them.
        self._apply({name: each for name, each in changes.items() if each.kind not in IN_STATE_DICT})
        self._past.changed |= {name: change.is_in_place for name, change in changes.items()}
        self._note_shapes(super().state_dict())

    def require_same_modules(self) -> None:
        """Refuses a submodule with state that was added or removed, since no restart could do the same."""
        children = list(itertools.chain.from_iterable(self._tables))
        if len(children) == len(self._children) and all(map(operator.is_, children, self._children)):
            return
        was, now = self._prefixes, self.modules()
        moved = {prefix for prefix in was | now if was.get(prefix) is not now.get(prefix)}
        shapes = _shapes_of(super().state_dict())
        for name in shapes | self._shapes:
            if name[: name.rfind(".") + 1] in moved and shapes.get(name) != self._shapes.get(name):
                raise UsageError(
                    f"the module {self._name}.{name.rpartition('.')[0]} was added, removed or replaced "
                    "during training, which a restarted script would not repeat.\n"
                    "Build all modules before training, and choose among them in forward()."
                )
        self._remember_children()

    def _remember_children(self) -> None:
        self._prefixes = self.modules()
        tables = (children_of(module) for module in self.module.modules())
        self._tables = [table.values() for table in tables if isinstance(table, dict)]
        self._children = list(itertools.chain.from_iterable(self._tables))

    def _rewind(self, changes: Changes) -> None:
        if watch := self._watch:
            watch.undo(watch.changes(thorough=True), overwritten=changes)

    def _apply(self, changes: Changes) -> None:
        tensors = itertools.chain(self.module.parameters(), self.module.buffers())
        if self._watch:
            self._watch.apply(changes, next(tensors, torch.empty(0)).device)

    def _is_reshaped(self, name: str, value: Shared | None) -> bool:
        """Whether the buffer has appeared, vanished or changed shape, perhaps since the last save."""
        shapes = _shapes_of({name: value and value.tensor})
        return name in self._past.shapes or shapes.get(name) != self._shapes.get(name)

    def _note_shapes(self, state: dict[str, Any]) -> None:
        shapes = _shapes_of(state) if self._watch else {}
        for name in shapes | self._shapes:
            if shapes.get(name) != self._shapes.get(name):
                self._past.shapes.setdefault(name, self._shapes.get(name))


def _other_than_tensors(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in state.items() if not isinstance(value, torch.Tensor)}


def _shapes_of(state: dict[str, Any]) -> dict[str, str]:
    def text(tensor: torch.Tensor) -> str:
        shape = "nested" if tensor.is_nested else list(tensor.shape)
        return f"{shape} {str(tensor.dtype).removeprefix('torch.')}"

    return {name: text(value) for name, value in state.items() if isinstance(value, torch.Tensor)}
