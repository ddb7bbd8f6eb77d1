"""Finds, undoes and repeats the changes that training makes to a model's attributes and buffers."""

import enum
import itertools
import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel

from ...ops.errors import UsageError
from ...ops.quantities import format_size
from ...storage.checkpoint.forms import is_dense
from ...storage.checkpoint.shards import is_sharded
from ..common import torch_private as private
from .helpers import fields_of, helpers_in
from .objects import Objects
from .watchers import (
    MAX_COPIED_BYTES,
    MAX_ITEMS,
    CannotUndo,
    EndsWatcher,
    OutlineWatcher,
    Watcher,
    copied,
    is_named_tuple,
    is_too_long,
    parts_of,
    watchers_of,
    write_into,
)


class Kind(enum.StrEnum):
    """How a module holds a value. The values are stored in checkpoints."""

    ATTRIBUTE = "attribute"
    NON_PERSISTENT = "non-persistent buffer"
    BUFFER = "buffer"
    PARAMETER = "parameter"
    ABSENT = "absent"
    # An attribute that is a random number generator. The value is its state.
    GENERATOR = "generator"


IN_STATE_DICT = (Kind.BUFFER, Kind.PARAMETER)
_ABSENT = (Kind.ABSENT, None)
_SCALARS = (type(None), bool, int, float, str)
# What a LightningModule keeps for its trainer. Some of it holds addresses, which mean nothing elsewhere.
_OF_LIGHTNING = {"_trainer", "_current_fx_name", "_metric_attributes", "_param_requires_grad_state"}
_INTERNALS = private.MODULE_INTERNALS | _OF_LIGHTNING


class Change(NamedTuple):
    kind: str
    value: Any
    # False if the name is bound to another object than before.
    is_in_place: bool
    is_on_cpu: bool
    # Whether a parameter requires a gradient.
    trains: bool = False


# By dotted name.
Changes = dict[str, Change]


class Watch:
    """Remembers what modules hold. `modules` are named by the prefix of their entries in a state_dict.

    `kinds_of` says what to watch in each module. Of the tensors that `is_held` accepts, the caller keeps the
    values, so only their shapes and dtypes are watched.
    """

    def __init__(
        self,
        modules: dict[str, torch.nn.Module],
        kinds_of: Callable[[Any], Collection[Kind]],
        is_held: Callable[[torch.Tensor], bool],
        with_parameter_shapes: bool = False,
    ) -> None:
        self.warnings: list[str] = []
        self.is_held, self.with_parameter_shapes, self._modules = is_held, with_parameter_shapes, modules
        self._weights: set[int] | None = None
        self._records = {
            prefix: _Record(self, prefix, module, kinds)
            for prefix, module in modules.items()
            if (kinds := kinds_of(module))
        }
        for prefix, (owner, helper) in self._helpers().items():
            if Kind.ATTRIBUTE in kinds_of(helper if hasattr(helper, "state_dict") else owner):
                self._records[prefix] = _Record(self, prefix, helper, [Kind.ATTRIBUTE])
        # The tables of a scripted module, or of an object with slots, have no live views.
        self._viewless = [
            record
            for record in self._records.values()
            if not all(isinstance(table, dict) for table in record.tables())
        ]
        self._index()

    def take_warnings(self) -> list[str]:
        warnings, self.warnings = self.warnings, []
        return warnings

    def held(self) -> list[torch.Tensor]:
        """The buffers whose values the caller keeps, in the same order on every rank."""
        return [buffer for record in self._watching for _, buffer in sorted(record.held.items())]

    def refresh(self, thorough: bool = False) -> bool:
        """Takes the present for the state to compare with. False if nothing has changed."""
        if suspects := self._suspects(thorough):
            for record in suspects:
                record.remember()
            self._index()
        return bool(suspects)

    def may_have_changed(self) -> bool:
        return bool(self._suspects(thorough=False))

    def changes(self, thorough: bool = False) -> Changes:
        """The values are the live ones."""
        found = [(record, record.changed(thorough)) for record in self._suspects(thorough)]
        return {record.prefix + name: record.current(name) for record, names in found for name in names}

    def undo(self, names: Iterable[str], overwritten: Collection[str] = ()) -> None:
        """`overwritten` are about to get other values, so their old ones are not needed."""
        for name in names:
            record, own = self._find(name)
            try:
                record.undo(own)
            except CannotUndo:
                if name not in overwritten:
                    raise UsageError(
                        f"{name} was changed in place. It is not in the model's state_dict, and at over "
                        f"{format_size(MAX_COPIED_BYTES)} it is too large to keep a copy of.\n"
                        "Register it as a persistent buffer."
                    ) from None

    def apply(self, changes: Changes, device: torch.device) -> None:
        parameters: dict[int, torch.nn.Parameter] = {}
        for name, (kind, value, is_in_place, is_on_cpu, trains) in changes.items():
            if not self.covers(name):
                continue  # It is in a helper object that a forward pass has yet to build here.
            record, own = self._find(name)
            was, live = record.lookup(own)
            new = copied(value, torch.device("cpu") if is_on_cpu else device)
            if kind == Kind.ATTRIBUTE and not isinstance(new, torch.Tensor):
                new = Objects(name, None, dict).revive(new)
            if is_in_place and was == kind and write_into(live, new):
                continue
            if kind == Kind.PARAMETER and new is not None:
                new = parameters.setdefault(id(value), torch.nn.Parameter(new, requires_grad=trains))
            record.bind(own, Kind(kind), new)

    def current(self, name: str) -> Change | None:
        """None if the name's module is gone, or its value cannot be saved."""
        if not self.covers(name):
            return None
        record, own = self._find(name)
        return record.current(own) if record.is_followed(own) else None

    def covers(self, name: str) -> bool:
        return name[: name.rfind(".") + 1] in self._records

    def is_weight(self, tensor: torch.Tensor) -> bool:
        """Whether an optimizer may write to the tensor. A copy of a parameter's view would not follow it."""
        if self._weights is None:
            tables = (private.parameters_in(module).values() for module in self._modules.values())
            self._weights = {_memory_of(each) for each in itertools.chain(*tables) if each is not None} - {0}
        return (tensor.requires_grad and tensor.is_leaf) or _memory_of(tensor) in self._weights

    def _helpers(self) -> dict[str, tuple[torch.nn.Module, Any]]:
        """By prefix, each with the module that holds it."""
        found: dict[int, tuple[str, tuple[torch.nn.Module, Any]]] = {}
        for prefix, module in self._modules.items():
            for name, value in vars(module).items():
                if name in _INTERNALS or type(value) in _SCALARS or id(value) in found:
                    continue
                for path, helper in helpers_in(prefix + name, value, self.is_weight).items():
                    found.setdefault(id(helper), (path, (module, helper)))
        return dict(found.values())

    def _find(self, name: str) -> tuple["_Record", str]:
        cut = name.rfind(".") + 1
        return self._records[name[:cut]], name[cut:]

    def _index(self) -> None:
        self._watching = [record for record in self._records.values() if record.watchers]
        self._with_long = [record for record in self._records.values() if record.long]
        tables = [table for r in self._records.values() for table in r.tables() if isinstance(table, dict)]
        # `==` is several times faster than comparing identities, but would compute on tensors.
        self._plain = [table for record in self._records.values() for table in record.plain_tables]
        self._plain_copies, plain = [table.copy() for table in self._plain], set(map(id, self._plain))
        self._views = [table.values() for table in tables if id(table) not in plain]
        self._bound = list(itertools.chain.from_iterable(self._views))

    def _suspects(self, thorough: bool) -> list["_Record"]:
        """The modules in which something may have changed. A calm step spends its time here."""
        if not self._records:
            return []
        self._weights = None
        for record in self._with_long:
            record.check_long()
        candidates = self._records.values() if thorough or self._is_any_rebound() else self._viewless
        suspects = dict.fromkeys(record for record in candidates if record.is_rebound())
        return [*suspects, *(r for r in self._watching if r not in suspects and r.is_written(thorough))]

    def _is_any_rebound(self) -> bool:
        bound = list(itertools.chain.from_iterable(self._views))
        if len(bound) != len(self._bound) or not all(map(operator.is_, bound, self._bound)):
            return True
        try:
            return self._plain != self._plain_copies
        except Exception:  # A tensor or an array has taken the place of a number.
            return True


class _Record:
    """What one module, or one helper object of a module, held."""

    def __init__(self, watch: Watch, prefix: str, module: Any, kinds: Collection[Kind]) -> None:
        self.prefix, self.module = prefix, module
        self._watch, self._kinds = watch, set(kinds)
        if isinstance(module, DistributedDataParallel | torch.jit.ScriptModule):
            self._kinds.discard(Kind.ATTRIBUTE)
        self._restless: set[str] = set()
        self._ignored: set[str] = set()
        self._too_long: set[str] = set()
        self._is_left_alone = False
        self.remember()

    def tables(self) -> list[Any]:
        module, kinds = self.module, self._kinds
        return [
            *[fields_of(module)] * (Kind.ATTRIBUTE in kinds),
            private.buffers_of(module),
            *[private.parameters_in(module)] * (Kind.PARAMETER in kinds),
        ]

    def remember(self) -> None:
        self._raw = [value for table in self.tables() for value in table.values()]
        self.plain_tables = [table for table in self.tables() if isinstance(table, dict) and _is_plain(table)]
        self._entries, self._hooks = self._read(), private.hook_count(self.module)
        self.watchers: dict[str, list[Watcher]] = {}
        self.held: dict[str, torch.Tensor] = {}
        self._opaque: set[str] = set()
        self.long: dict[str, EndsWatcher] = {}
        for name, (kind, value) in self._entries.items():
            if (parts := self._parts_of(kind, value)) is None:
                self._opaque.add(name)
                if is_too_long(value) and name not in self._too_long:
                    self.long[name] = EndsWatcher(value)
            elif kind is Kind.PARAMETER:
                if parts and self._watch.with_parameter_shapes:
                    self.watchers[name] = [OutlineWatcher(value)]
            elif kind is Kind.BUFFER and parts and self._watch.is_held(value):
                self.watchers[name], self.held[name] = [OutlineWatcher(value)], value
            elif watchers := watchers_of(parts, name in self._restless):
                self.watchers[name] = watchers

    def is_rebound(self) -> bool:
        raw = [value for table in self.tables() for value in table.values()]
        return len(raw) != len(self._raw) or not all(map(operator.is_, raw, self._raw))

    def is_written(self, thorough: bool) -> bool:
        return any(each.has_changed(thorough) for watchers in self.watchers.values() for each in watchers)

    def check_long(self) -> None:
        for name in [name for name, watcher in self.long.items() if watcher.has_changed()]:
            self._warn_of_length(name)

    def changed(self, thorough: bool) -> list[str]:
        now, names, opaque = self._read(), [], []
        for name in self._entries | now:
            (was, old), (kind, new) = self._entries.get(name, _ABSENT), now.get(name, _ABSENT)
            is_same = was is kind and (old is new or _is_equal_scalar(old, new))
            if is_same and not any(each.has_changed(thorough) for each in self.watchers.get(name, ())):
                continue
            if type(new) is bool and self._has_new_hooks():
                self._ignored.add(name)  # Such a flag says that the hooks are there, which is not state.
                self._entries.pop(name, None)
            elif name in self._opaque or self._parts_of(kind, new) is None:
                opaque += [name] * (kind not in IN_STATE_DICT)
                if is_too_long(new):
                    self._warn_of_length(name)
            else:
                names.append(name)
        loose = [name for name in names if not self._is_in_state_dict(name, now)]
        if opaque and loose and not self._is_left_alone:
            # They may describe the object, as a flag that says it has been built does.
            self._is_left_alone = True
            self._watch.warnings.append(
                f"{self.prefix}{loose[0]} changes during training and is not saved, because "
                f"{self.prefix}{opaque[0]} changes too and is not made of numbers and tensors, or has over "
                f"{MAX_ITEMS} items. If the result depends on {loose[0]}, make it a persistent buffer."
            )
        self._restless.update(names)
        return [name for name in names if not (self._is_left_alone and name in loose)]

    def is_followed(self, name: str) -> bool:
        kind, value = self.lookup(name)
        return (kind in IN_STATE_DICT or not self._is_left_alone) and self._parts_of(kind, value) is not None

    def current(self, name: str) -> Change:
        kind, value = self.lookup(name)
        parts = self._parts_of(kind, value) or ()
        tensors = [part for part in parts if isinstance(part, torch.Tensor)]
        is_in_place = self._entries.get(name, _ABSENT)[1] is value
        is_on_cpu = all(each.device.type == "cpu" for each in tensors)
        trains = kind is Kind.PARAMETER and any(each.requires_grad for each in tensors)
        if any(isinstance(part, enum.Enum) or is_named_tuple(part) for part in parts):
            value = Objects(self.prefix + name, None, dict).describe(value)
        return Change(kind.value, value, is_in_place, is_on_cpu, trains)

    def undo(self, name: str) -> None:
        self.bind(name, *self._entries.get(name, _ABSENT))
        for watcher in self.watchers.get(name, ()):
            if watcher.has_changed(thorough=True):
                watcher.undo()

    def lookup(self, name: str) -> tuple[Kind, Any]:
        module = self.module
        if name in (buffers := private.buffers_of(module)):
            is_persistent = name not in private.non_persistent_names(module)
            return Kind.BUFFER if is_persistent else Kind.NON_PERSISTENT, buffers[name]
        if name in (parameters := private.parameters_in(module)):
            return Kind.PARAMETER, parameters[name]
        return (Kind.ATTRIBUTE, fields[name]) if name in (fields := fields_of(module)) else _ABSENT

    def bind(self, name: str, kind: Kind, value: Any) -> None:
        module, was = self.module, self.lookup(name)[0]
        buffers = private.buffers_of(module)
        tables = {
            Kind.ATTRIBUTE: fields_of(module),
            Kind.PARAMETER: private.parameters_in(module),
            Kind.ABSENT: {},
        }
        if was is not kind:
            tables.get(was, buffers).pop(name, None)
            non_persistent = private.non_persistent_names(module)
            non_persistent.add(name) if kind is Kind.NON_PERSISTENT else non_persistent.discard(name)
        tables.get(kind, buffers)[name] = value

    def _warn_of_length(self, name: str) -> None:
        self.long.pop(name, None)
        if name not in self._too_long:
            self._too_long.add(name)
            self._watch.warnings.append(
                f"{self.prefix}{name} changes during training and is not saved, because it has over "
                f"{MAX_ITEMS} items. If the result depends on it, make it a persistent buffer."
            )

    def _read(self) -> dict[str, tuple[Kind, Any]]:
        parameters, fields = private.parameters_in(self.module), fields_of(self.module)
        names = [name for table in self.tables() for name, _ in table.items()]
        entries = {
            name: self.lookup(name)
            for name in names
            if name not in _INTERNALS and name not in self._ignored and "." not in name
            # weight_norm, spectral_norm and pruning compute these from parameters before each forward pass.
            if not (name in fields and (f"{name}_orig" in parameters or f"{name}_v" in parameters))
        }
        return {name: entry for name, entry in entries.items() if entry[0] in self._kinds}

    def _parts_of(self, kind: Kind, value: Any) -> list[Any] | None:
        if kind not in IN_STATE_DICT:
            return parts_of(value, self._watch.is_weight)
        # FSDP2 swaps sharded tensors at will.
        return [] if value is None else None if is_sharded(value) else [value]

    def _is_in_state_dict(self, name: str, now: dict[str, tuple[Kind, Any]]) -> bool:
        return any(entries.get(name, _ABSENT)[0] in IN_STATE_DICT for entries in (self._entries, now))

    def _has_new_hooks(self) -> bool:
        records = self._watch._records.values()
        below = (record for record in records if record.prefix.startswith(self.prefix))
        return any(private.hook_count(record.module) > record._hooks for record in below)


def _is_plain(table: dict[str, Any]) -> bool:
    def is_plain(value: Any) -> bool:
        return all(map(is_plain, value)) if type(value) is tuple else type(value) in _SCALARS

    return all(name in _INTERNALS or is_plain(value) for name, value in table.items())


def _is_equal_scalar(old: Any, new: Any) -> bool:
    return type(old) is type(new) and type(old) in (int, float, str) and repr(old) == repr(new)


def _memory_of(tensor: torch.Tensor) -> int:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_dense(tensor)
    return tensor.untyped_storage().data_ptr() if is_plain else 0
