"""Everything that makes up a rank's state, and how it is captured, checked and put back."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch

from ...ops.errors import UsageError
from ...storage.checkpoint import codec
from ...storage.checkpoint.reader import Templates
from ...storage.checkpoint.shards import is_sharded, local_of
from ...storage.run.weights import ABOUT
from ..common.results import does_not_fit
from ..distributed.gradients import is_finite
from ..distributed.wrappers import refuse_unsupported, reshard
from .optimizers import OptimizerState, is_optimizer, parameters_of
from .trainable import Trainable
from .weights import Weights

_MOMENT = re.compile(r"(?P<part>[^/]+)/(?:state|wrappers/\d+/by_parameter/\w+)/(?P<number>\d+)(?:/|$)")


@dataclass(frozen=True)
class PerRank:
    """Marks state that differs by rank. If the run resumes on more ranks, the new ones load nothing."""

    item: Any


class _Flaw(IntEnum):
    NONE = 0
    INFINITY = 1
    NAN = 2


class State:
    """`parts` are the training objects. `extras` are Outlast's own, and a checkpoint may lack them."""

    def __init__(self, parts: Mapping[str, Any], extras: Mapping[str, Any]) -> None:
        self._parts: dict[str, Any] = {}
        self._own: dict[str, Any] = {}
        for name, item in parts.items():
            target, item = (self._own, item.item) if isinstance(item, PerRank) else (self._parts, item)
            target[name] = saveable(name, item)
        self._extras = dict(extras)
        self._modules = {name: part for name, part in self._parts.items() if isinstance(part, Weights)}
        self._trainable = Trainable(self.parameters)
        self._allowed_flaws: dict[str, _Flaw] = {}
        # Masks and quantization observers hold infinities on purpose.
        self._allowed_flaws |= {name: flaw for name, each in self._tensors().items() if (flaw := _flaw(each))}

    @property
    def has_own(self) -> bool:
        return bool(self._own)

    def enter_loop(self) -> None:
        self._trainable.enter_loop()

    def accept_infinities(self) -> None:
        self._allowed_flaws |= {
            name: _Flaw.INFINITY for name, each in self._tensors().items() if _flaw(each) is _Flaw.INFINITY
        }

    def identity(self) -> dict[str, str]:
        """What must be the same for a checkpoint to continue this run."""
        return {
            f"shape of {name if part == 'model' else f'{part}.{name}'}": shape
            for part, weights in self._modules.items()
            for name, shape in weights.shapes().items()
        }

    def encode(self, **more: Any) -> tuple[bytes, dict[str, torch.Tensor]]:
        for weights in self._modules.values():
            reshard(weights.module)
        about = {
            "trainable": {name: part.parameter_names(trainable=True) for name, part in self._modules.items()},
            "requires_grad": self._trainable.state_dict(),
            "allowed_flaws": {name: int(flaw) for name, flaw in self._allowed_flaws.items()},
            "has_ema": "ema" in self._extras,
        }
        states = {name: part.state_dict() for name, part in (self._parts | self._extras).items()}
        return codec.encode({**states, ABOUT: about, **more})

    def encode_own(self, rank: int) -> tuple[bytes, dict[str, torch.Tensor]]:
        return codec.encode(
            {name: part.state_dict() for name, part in self._own.items()}, f"{ABOUT}/rank-{rank}"
        )

    def frozen_names(self) -> list[str]:
        return [f"{part}/{name}" for part, of in self._modules.items() for name in of.parameter_names(False)]

    def changed_by_updates_only(self) -> Callable[[str], bool]:
        """Returns a test of a tensor's name: True if forward and backward passes do not change the tensor."""
        parameters = {
            f"{part}/{name}"
            for part, of in self._modules.items()
            for name in (*of.parameter_names(True), *of.parameter_names(False))
        }
        optimizers = [f"{name}/" for name, part in self._parts.items() if isinstance(part, OptimizerState)]
        return lambda name: name in parameters or name.startswith((*optimizers, "ema/"))

    def buffer_names(self) -> list[str]:
        return [f"{part}/{name}" for part, of in self._modules.items() for name in of.buffer_names()]

    def poisoned(self, tensors: dict[str, torch.Tensor] | None = None) -> list[str]:
        """The names of tensors that are newly non-finite."""
        return [
            name
            for name, tensor in (self._tensors() if tensors is None else tensors).items()
            if _flaw(tensor) > self._allowed_flaws.get(_without_rank(name), _Flaw.NONE)
        ]

    def templates(self) -> Templates | None:
        """Maps saved tensors to their sharding. Moments may not exist yet, so they follow their parameter."""
        tensors = self.encode()[1]
        if not any(map(is_sharded, tensors.values())):
            return None
        optimized = {
            name: parameters_of(part.optimizer)
            for name, part in self._parts.items()
            if isinstance(part, OptimizerState)
        }

        def template(name: str, _shape: tuple[int, ...]) -> torch.Tensor | None:
            moment = _MOMENT.match(name)
            if moment and int(moment["number"]) < len(parameters := optimized.get(moment["part"], ())):
                return parameters[int(moment["number"])]
            return tensors.get(name, tensors.get(name.replace("ema/averages/", "model/")))

        return template

    @torch.no_grad()
    def load(
        self, saved: dict[str, Any], own: dict[str, Any] | None = None, without: tuple[str, ...] = ()
    ) -> None:
        """Loads `saved`. Its tensors may be adopted without a copy, so nothing else may use them."""
        missing = [
            *(self._parts.keys() - saved.keys()),
            *(self._own.keys() - (self._own if own is None else own)),
        ]
        if missing:
            raise does_not_fit(f"it has no state for {', '.join(sorted(missing))}")
        about = saved[ABOUT]
        self._trainable.load_state_dict(about["requires_grad"])
        self._allowed_flaws |= {name: _Flaw(flaw) for name, flaw in about["allowed_flaws"].items()}
        for name, part in self._parts.items():
            if name not in without:
                part.load_state_dict(saved[name])
        for name, part in self._own.items() if own is not None else ():
            part.load_state_dict(own[name])  # type: ignore[index]
        for name, part in self._extras.items():
            part.load_state_dict(saved.get(name))

    def parameters(self) -> Iterator[torch.Tensor]:
        for part in self._parts.values():
            if isinstance(part, Weights):
                reshard(part.module)
                yield from part.module.parameters()
            elif isinstance(part, OptimizerState):
                yield from parameters_of(part.optimizer)

    def _tensors(self) -> dict[str, torch.Tensor]:
        return self.encode()[1] | self.encode_own(0)[1]


class Named:
    """Combines several named objects into one state_dict."""

    def __init__(self, items: Mapping[str, Any]) -> None:
        self._items = {name: saveable(name, item) for name, item in items.items()}

    def state_dict(self) -> dict[str, Any]:
        return {name: item.state_dict() for name, item in self._items.items()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if missing := sorted(self._items.keys() - saved.keys()):
            raise does_not_fit(f"it has no state for {', '.join(missing)}")
        for name, item in self._items.items():
            item.load_state_dict(saved[name])


class _Generator:
    def __init__(self, generator: torch.Generator) -> None:
        self.state_dict, self.load_state_dict = generator.get_state, generator.set_state


def saveable(name: Any, item: Any) -> Any:
    if isinstance(name, str) and isinstance(item, torch.nn.Module):
        refuse_unsupported(item)
        return Weights(item)
    if isinstance(name, str) and is_optimizer(item):
        return OptimizerState(item)
    if isinstance(name, str) and isinstance(item, torch.Generator):
        return _Generator(item)
    if not (isinstance(name, str) and hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
        raise UsageError(f"{name!r} cannot be saved: it needs state_dict() and load_state_dict().")
    return item


def _without_rank(name: str) -> str:
    return re.sub(rf"^{ABOUT}/rank-\d+/", f"{ABOUT}/rank-0/", name) if name.startswith(ABOUT) else name


def _flaw(tensor: torch.Tensor) -> _Flaw:
    tensor = local_of(tensor)
    if not tensor.is_floating_point() or is_finite(tensor.float() if tensor.element_size() == 1 else tensor):
        return _Flaw.NONE
    return _Flaw.NAN if tensor.isnan().any() else _Flaw.INFINITY
