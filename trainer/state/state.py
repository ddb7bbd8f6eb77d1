"""Everything that makes up a rank's state, and how it is captured, checked and put back."""

import re
from collections.abc import Callable, Iterator, Mapping
from enum import IntEnum
from typing import Any

import torch
import torch.distributed as dist

from ...ops.errors import UsageError
from ...storage.checkpoint import codec
from ...storage.checkpoint.forms import is_dense
from ...storage.checkpoint.shards import is_sharded, local_of
from ...storage.checkpoint.state_reader import StateReader, Templates
from ...storage.run.weights import ABOUT
from ..common.results import does_not_fit
from ..common.tensors import outline_of, overwrite
from ..distributed.gradients import is_finite
from ..distributed.wrappers import reshard
from .marks import Builtin, Named, OfFirstRank, OfStage, PerRank, Stepped
from .modules import ModuleState
from .optimizer_state import OptimizerState
from .optimizers import all_parameters_of, is_optimizer, is_sharding, parameters_of
from .parts import GeneratorState, InPlaceDict, Stateful, is_plain_dict, require_saveable, saved_apart
from .trainable import Trainable
from .weights import Weights
from .zero import ZeroState

# The entries for what training has changed in modules beyond their state_dicts, and for the parameters that
# an optimizer trains and no other part holds.
_ATTRIBUTES = f"{ABOUT}-attributes"
_PARAMETERS = f"{ABOUT}-parameters"
# A script's own state_dict is tried after each step. For every such amount in it, one step more is let pass.
_CHECKED_TREE_BYTES = 4096
_CHECKED_TENSOR_BYTES = 4 * 1024**2


class _Flaw(IntEnum):
    NONE = 0
    INFINITY = 1
    NAN = 2


class State:
    """`parts` are the training objects. `extras` are Outlast's own, and a checkpoint may lack them.

    If `modules_differ`, the ranks do not keep their modules' buffers and attributes alike. `own_extras` are
    extras that differ by rank. Their state_dict is quick to make, and maps names to bytes.
    """

    def __init__(
        self,
        parts: Mapping[str, Any],
        extras: Mapping[str, Any],
        modules_differ: bool = True,
        own_extras: Mapping[str, Any] | None = None,
    ) -> None:
        self._extras, self._modules_differ = dict(extras), modules_differ
        self.own_extras = dict(own_extras or {})
        self._of_first_rank = tuple(f"{n}/" for n, item in parts.items() if isinstance(item, OfFirstRank))
        self._may_have_own_attributes = modules_differ
        self.is_staged = any(isinstance(item, OfStage) for item in parts.values())
        # By path. That of an object in a Named has a slash.
        self._parts: dict[str, Any] = {}
        self._own: dict[str, Any] = {}
        self._named = {name: list(item.items) for name, item in parts.items() if isinstance(item, Named)}
        self._add(parts)
        self._modules = {
            name: part
            for name, part in self._parts.items()
            if isinstance(part, ModuleState) and name in parts
        }
        self._all_modules = {n: part for n, part in self._all().items() if isinstance(part, ModuleState)}
        self._optimizers = {n: part for n, part in self._all().items() if isinstance(part, OptimizerState)}
        self._divided = {n: part for n, part in self._optimizers.items() if isinstance(part, ZeroState)}
        self._optimized = {name: parameters_of(part.optimizer) for name, part in self._optimizers.items()}
        self._trainable = Trainable(self.parameters)
        # The number of steps from one trial of a part to the next.
        self._intervals = {name: 1 for name, part in self._all().items() if getattr(part, "is_custom", False)}
        self._allowed_flaws: dict[str, _Flaw] = {}
        self._unchecked: list[str] = []
        self._loose: dict[str, list[torch.Tensor]] = {}
        self._loose = self._parameters_outside(self._tensors())
        # Masks and quantization observers hold infinities on purpose.
        self._allowed_flaws |= {name: flaw for name, each in self._tensors().items() if (flaw := _flaw(each))}

    @property
    def has_own(self) -> bool:
        """Whether each rank may have state of its own to save or to load."""
        return bool(self._own or self.own_extras or self._divided) or self._may_have_own_attributes

    @property
    def has_per_rank(self) -> bool:
        """Whether the script has marked any of its state as PerRank."""
        return bool(self._own)

    @property
    def has_own_buffers(self) -> bool:
        """Whether the last `own_states` held a buffer that has appeared or changed shape in training."""
        return any(module.has_own_buffers for module in self._modules.values())

    @property
    def is_sharded(self) -> bool:
        """Whether some rank holds a large part of the state that another does not."""
        return self.is_divided or bool(self.sharded_parameters())

    @property
    def is_divided(self) -> bool:
        """Whether the ranks hold different keys."""
        return bool(self._divided) or self.is_staged or any(map(is_sharded, self._own_parameters()))

    @property
    def differs_by_rank(self) -> bool:
        return bool(self._own or self.own_extras) or self._modules_differ

    @property
    def modules(self) -> dict[str, ModuleState]:
        return self._all_modules

    @property
    def optimizers(self) -> list[Any]:
        return [part.optimizer for part in self._optimizers.values()]

    @property
    def other_parts(self) -> dict[str, Any]:
        """The script's objects other than modules and optimizers. A step may change them at any time."""
        return {name: part for name, part in self._all().items() if getattr(part, "is_rewound", False)}

    def sharded_parameters(self) -> list[torch.Tensor]:
        return list(filter(is_sharded, self.parameters()))

    def enter_loop(self) -> None:
        for part in (*self._all_modules.values(), *self._optimizers.values()):
            part.enter_loop()
        self._trainable.enter_loop()

    def check(self, step: int) -> list[str]:
        """Call it after each step. Refuses state that could not come back, and returns any new warnings."""
        self._may_have_own_attributes = self._modules_differ
        for module in self._all_modules.values():
            module.require_same_modules()
        for optimizer in self._optimizers.values():
            optimizer.check()
        for name, interval in self._intervals.items():
            if step % interval == 0:
                tree, tensors = codec.encode(self._all()[name].state_dict(), name)
                size = sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())
                self._intervals[name] = 1 + len(tree) // _CHECKED_TREE_BYTES + size // _CHECKED_TENSOR_BYTES
        return [warning for module in self._all_modules.values() for warning in module.take_warnings()]

    def accept_infinities(self) -> None:
        self._allowed_flaws |= {
            name: _Flaw.INFINITY for name, each in self._tensors().items() if _flaw(each) is _Flaw.INFINITY
        }

    def identity(self) -> dict[str, str]:
        """What must be the same for a checkpoint to continue this run."""
        return {
            f"shape of {name if part == 'model' else f'{part}.{name}'}": shape
            for part, module in self._modules.items()
            for name, shape in module.first_shapes().items()
        }

    def encode(self, **more: Any) -> tuple[bytes, dict[str, torch.Tensor]]:
        for weights in self._all_modules.values():
            reshard(weights.module)
        states = {name: part.state_dict() for name, part in (self._parts | self._extras).items()}
        for name, keys in self._named.items():
            states[name] = {key: states.pop(f"{name}/{key}") for key in keys}
        self._allow_new_infinities()
        about = {
            "trainable": {name: part.parameter_names(trainable=True) for name, part in self._modules.items()},
            "requires_grad": self._trainable.state_dict(),
            "allowed_flaws": {name: int(flaw) for name, flaw in self._allowed_flaws.items()},
            "has_ema": "ema" in self._extras,
        }
        about |= {"divided": list(self._divided)} if self._divided else {}
        about |= {"is_staged": True} if self.is_staged else {}
        about |= {"devices": devices} if (devices := self._devices()) else {}
        tree, tensors = codec.encode({**states, **self._beyond(self._parts), ABOUT: about, **more})
        modules = self._modules.items() if self._modules_differ else ()
        buffers = {f"{part}/{name}" for part, of in modules for name in of.buffer_names()}
        self._unchecked = [
            name
            for name in tensors
            if name.startswith((f"{_ATTRIBUTES}/", *self._of_first_rank))
            or name in buffers
            or name.rpartition("/")[0] in buffers
        ]
        return tree, tensors

    def encode_own(self, rank: int) -> tuple[bytes, dict[str, torch.Tensor]]:
        extras = {name: part.state_dict() for name, part in self.own_extras.items()}
        moments = {
            f"{name}/state/{number}": each
            for name, part in self._divided.items()
            for number, each in part.moments().items()
        }
        states = self.own_states(with_attributes=rank > 0) | extras | moments
        tree, tensors = codec.encode(states, f"{ABOUT}/rank-{rank}")
        return tree, {name: local_of(each) if is_sharded(each) else each for name, each in tensors.items()}

    def read(self, reader: StateReader, rank: int) -> tuple[dict[str, Any], dict[str, Any] | None]:
        """Returns the arguments of `load`."""
        templates = self.templates()
        saved = reader.read(templates=templates)
        if self.is_staged and reader.rank_count != dist.get_world_size():
            raise UsageError(
                f"the run's pipeline was saved by {reader.rank_count} ranks, and cannot be loaded by "
                f"{dist.get_world_size()}.\nResume on {reader.rank_count} ranks."
            )
        divided = tuple(f"{name}/state/" for name in saved[ABOUT].get("divided", ()))
        for holder in range(reader.rank_count) if divided else ():
            for key, moments in reader.read_of_rank(holder, self._is_own_moment(divided), templates).items():
                name, _, number = key.rsplit("/", 2)
                saved[name]["state"][int(number)] = moments
        if not (self.has_own and rank < reader.rank_count):
            return saved, None
        return saved, reader.read_of_rank(rank, lambda key: not key.startswith(divided), templates)

    def own_states(self, with_attributes: bool, thorough: bool = True) -> dict[str, Any]:
        """This rank's PerRank state, and the attributes of its modules that no wrapper keeps alike."""
        states = {name: part.state_dict() for name, part in self._own.items()} | self._beyond(self._own)
        if with_attributes and self._modules_differ:
            shared = {name: part.attributes_of_rank(thorough) for name, part in self._modules.items()}
            states[_ATTRIBUTES] = states.get(_ATTRIBUTES, {}) | shared
        return states

    def frozen_names(self) -> list[str]:
        return [f"{part}/{name}" for part, of in self._modules.items() for name in of.parameter_names(False)]

    def changed_by_updates_only(self) -> Callable[[str], bool]:
        """Returns a test of a tensor's name: True if forward and backward passes do not change the tensor."""
        parameters = {
            f"{part}/{name}"
            for part, of in self._modules.items()
            for name in (*of.parameter_names(True), *of.parameter_names(False))
        }
        optimizers = [f"{name}/" for name in self._optimizers if "/" not in name]
        return lambda name: name in parameters or name.startswith((*optimizers, "ema/"))

    def buffer_names(self) -> list[str]:
        """The last `encode`'s tensors that may differ by rank, or be missing on one. Rank 0's are saved."""
        return self._unchecked

    def poisoned(self, tensors: dict[str, torch.Tensor] | None = None) -> list[str]:
        """The names of tensors that are newly non-finite. Attributes may be, as a cached mask is."""
        return [
            name
            for name, tensor in (self._tensors() if tensors is None else tensors).items()
            if f"{_ATTRIBUTES}/" not in name
            and not name.startswith(self._of_first_rank)
            and _flaw(tensor) > self._allowed_flaws.get(_without_rank(name), _Flaw.NONE)
        ]

    def templates(self) -> Templates | None:
        """Maps saved tensors to their sharding. Moments may not exist yet, so they follow their parameter."""
        tensors = self.encode()[1] | codec.encode(self.own_states(with_attributes=False))[1]
        if not any(map(is_sharded, tensors.values())):
            return None

        def template(name: str, _shape: tuple[int, ...]) -> torch.Tensor | None:
            name = _without_rank(name).removeprefix(f"{ABOUT}/rank-0/")
            for path, part in self._optimizers.items():
                if (
                    name.startswith(f"{path}/")
                    and (found := part.parameter_at(name[len(path) + 1 :])) is not None
                ):
                    return found
            return tensors.get(name, tensors.get(name.replace("ema/averages/", "model/")))

        return template

    @torch.no_grad()
    def load(
        self, saved: dict[str, Any], own: dict[str, Any] | None = None, without: tuple[str, ...] = ()
    ) -> None:
        """Loads `saved`. Its tensors may be adopted without a copy, so nothing else may use them."""
        states = saved | {f"{n}/{key}": item for n in self._named for key, item in saved.get(n, {}).items()}
        parts = {name: part for name, part in self._parts.items() if name not in without}
        attributes = saved.get(_ATTRIBUTES, {})
        # Only a checkpoint with attributes says anything about other ranks. The next step may change that.
        self._may_have_own_attributes = self._modules_differ and bool(attributes)
        of_rank = (own or {}).get(_ATTRIBUTES, {})
        if own and own.keys() - {_ATTRIBUTES, *self.own_extras}:
            states, parts = states | own, parts | self._own
        if missing := parts.keys() - states.keys():
            names = sorted(name.rpartition("/")[2] for name in missing)
            raise does_not_fit(f"it has no state for {', '.join(names)}")
        about = saved[ABOUT]
        self._allowed_flaws |= {name: _Flaw(flaw) for name, flaw in about["allowed_flaws"].items()}
        for name, devices in about.get("devices", {}).items():
            if isinstance(part := parts.get(name), Stateful):
                part.devices.update(devices)
        # Modules go first, because an optimizer may hold parameters that they have yet to get.
        for name, part in parts.items():
            if isinstance(part, ModuleState):
                part.load(states[name], attributes.get(name, {}), of_rank.get(name))
        self._trainable.load_state_dict(about["requires_grad"])
        for name, part in parts.items():
            if not isinstance(part, ModuleState):
                part.load_state_dict(states[name])
        for tree in (saved, own or {}):
            self._load_parameters(tree.get(_PARAMETERS, {}))
        for name, part in self._extras.items():
            part.load_state_dict(saved.get(name))
        for name, part in self.own_extras.items():
            part.load_state_dict((own or {}).get(name))

    def _add(self, parts: Mapping[str, Any]) -> None:
        items = {}
        for name, item in parts.items():
            items |= (
                {f"{name}/{k}": each for k, each in item.items.items()}
                if name in self._named
                else {name: item}
            )
        bare = {
            name: item.item if isinstance(item, PerRank | Stepped | OfFirstRank) else item
            for name, item in items.items()
        }
        elsewhere = saved_apart(bare)
        for name, given in items.items():
            item = bare[name]
            if not isinstance(given, Builtin | Stepped):
                require_saveable(name, item)
            if isinstance(given, Builtin):
                part = given.item
            elif isinstance(item, torch.nn.Module):
                part = ModuleState(name, item)
            elif isinstance(given, Stepped) or is_optimizer(item):
                kind = ZeroState if is_sharding(item) else OptimizerState
                part = kind(name, item, lambda: _named_parameters(bare))
            elif isinstance(item, torch.Generator):
                part = GeneratorState(item)
            else:
                is_checked = not isinstance(given, OfFirstRank) or given.is_checked
                part = Stateful(
                    name, InPlaceDict(item) if is_plain_dict(item) else item, elsewhere, is_checked
                )
            if isinstance(given, OfStage) and is_sharding(item):
                raise UsageError(
                    f"{name} is a ZeroRedundancyOptimizer in a pipeline, which cannot be saved.\n"
                    "Shard the stage with FSDP2 instead."
                )
            (self._own if isinstance(given, PerRank) and not is_sharding(item) else self._parts)[name] = part

    def _is_own_moment(self, prefixes: tuple[str, ...]) -> Callable[[str], bool]:
        others = tuple(f"{name}/state/" for name in self._parts.keys() - self._divided.keys())
        own = {f"{name}/state/{number}" for name, part in self._divided.items() for number in part.numbers}
        return lambda key: key in own or (key.startswith(prefixes) and key.startswith(others))

    def _devices(self) -> dict[str, dict[str, str]]:
        """A restarted script may have yet to make these tensors, so it cannot show their device."""
        parts = self._all().items()
        return {name: part.devices for name, part in parts if isinstance(part, Stateful) and part.devices}

    def _own_parameters(self) -> Iterator[torch.Tensor]:
        for part in self._own.values():
            if isinstance(part, ModuleState):
                yield from part.module.parameters()

    def _all(self) -> dict[str, Any]:
        return self._parts | self._own

    def _beyond(self, parts: dict[str, Any]) -> dict[str, Any]:
        """What the state_dicts of these parts leave out."""
        attributes = {name: part.attributes() for name, part in self._all_modules.items() if name in parts}
        entries = {
            _ATTRIBUTES: {name: changes for name, changes in attributes.items() if changes},
            _PARAMETERS: {name: loose for name, loose in self._loose.items() if name in parts},
        }
        return {key: entry for key, entry in entries.items() if entry}

    def _parameters_outside(self, tensors: dict[str, torch.Tensor]) -> dict[str, list[torch.Tensor]]:
        """Each optimizer's parameters that are none of `tensors`, such as a learned temperature."""
        held = {local_of(tensor).data_ptr() for tensor in tensors.values()}
        in_modules = {each for part in self._all_modules.values() for each in part.module.parameters()}
        outside = {
            name: [
                each
                for each in all_parameters_of(part.optimizer)
                if each not in in_modules and not (is_dense(each) and local_of(each).data_ptr() in held)
            ]
            for name, part in self._optimizers.items()
        }
        return {name: parameters for name, parameters in outside.items() if parameters}

    def _load_parameters(self, saved: dict[str, list[torch.Tensor]]) -> None:
        for name in saved.keys() & self._loose.keys():
            if list(map(outline_of, saved[name])) != list(map(outline_of, self._loose[name])):
                raise does_not_fit(f"its {name} has other parameters")
            for parameter, value in zip(self._loose[name], saved[name], strict=True):
                overwrite(parameter, value)

    def _allow_new_infinities(self) -> None:
        """A buffer that has appeared or grown had no chance to show at the start that it is a mask."""
        for part, module in self._all_modules.items():
            root = part if part in self._parts else f"{ABOUT}/rank-0/{part}"
            for name in module.reshaped_names():
                self._allowed_flaws.setdefault(f"{root}/{name}", _Flaw.INFINITY)
                if "ema" in self._extras:
                    self._allowed_flaws.setdefault(f"ema/averages/{name}", _Flaw.INFINITY)

    def parameters(self) -> Iterator[torch.Tensor]:
        for name, part in self._parts.items():
            if name in self._modules:
                reshard(part.module)
                yield from part.module.parameters()
            elif "/" not in name:
                yield from self._optimized.get(name, ())

    def _tensors(self) -> dict[str, torch.Tensor]:
        return self.encode()[1] | self.encode_own(0)[1]


def _named_parameters(items: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    modules = {name: Weights(item) for name, item in items.items() if isinstance(item, torch.nn.Module)}
    return {
        f"{part}/{weights.plain(name)}": parameter
        for part, weights in modules.items()
        for name, parameter in weights.module.named_parameters()
    }


def _without_rank(name: str) -> str:
    return re.sub(rf"^{ABOUT}/rank-\d+/", f"{ABOUT}/rank-0/", name) if name.startswith(ABOUT) else name


def _flaw(tensor: torch.Tensor) -> _Flaw:
    tensor = local_of(tensor)
    if not tensor.is_floating_point() or is_finite(tensor.float() if tensor.element_size() == 1 else tensor):
        return _Flaw.NONE
    return _Flaw.NAN if tensor.isnan().any() else _Flaw.INFINITY
