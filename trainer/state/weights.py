"""A module's state, under the names that it has without DDP or torch.compile around it."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ...storage.checkpoint.forms import check_indices, compact, is_dense
from ..common.results import does_not_fit
from ..common.tensors import outline_of, overwrite
from ..common.torch_private import COMPILED_PREFIX, RECOMPUTED_PREFIX


class Weights:
    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        wrapped = [name for name, each in module.named_modules() if isinstance(each, DistributedDataParallel)]
        self._wrappers = [f"{name}." if name else "" for name in reversed(wrapped)]

    def state_dict(self) -> dict[str, Any]:
        """The module's own parameters and buffers, not copies."""
        return {self.plain(name): value for name, value in self.module.state_dict(keep_vars=True).items()}

    def parameter_names(self, trainable: bool) -> list[str]:
        parameters = self.module.named_parameters(remove_duplicate=False)
        return [self.plain(name) for name, parameter in parameters if parameter.requires_grad == trainable]

    def buffer_names(self) -> list[str]:
        return [self.plain(name) for name, _ in self.module.named_buffers(remove_duplicate=False)]

    def modules(self) -> dict[str, torch.nn.Module]:
        """Each module but the wrappers, by the prefix of its entries in the state_dict."""
        # A wrapper has the prefix of the module in it, which comes later and takes its place.
        return {self.plain(f"{name}." if name else ""): each for name, each in self.module.named_modules()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        own = Weights.state_dict(self)
        problems = [f"it has no {name}" for name in own if name not in saved]
        problems += [f"the model has no {name}" for name in saved if name not in own]
        if problems:
            raise does_not_fit("; ".join(problems[:10]))
        self.load_some(saved)

    def load_some(self, saved: Mapping[str, Any]) -> None:
        # Update the module's own state_dict, because its metadata holds the modules' version numbers.
        weights = copy.copy(self.module.state_dict())
        weights.update({name: saved[plain] for name in weights if (plain := self.plain(name)) in saved})
        for name, live in self.module.state_dict(keep_vars=True).items():
            if _needs_help(live, weights[name]):
                check_indices(weights[name])
                overwrite(live, weights[name])
                weights[name] = live
        try:
            self.module.load_state_dict(weights)
        except RuntimeError as error:
            if "size mismatch" not in str(error):
                raise
            raise does_not_fit(" ".join(str(error).split()).rstrip(".")) from None

    def plain(self, name: str) -> str:
        for path in self._wrappers:
            if name.startswith(f"{path}module."):
                name = path + name.removeprefix(f"{path}module.")
        return name.replace(COMPILED_PREFIX, "").replace(RECOMPUTED_PREFIX, "")


def _needs_help(live: Any, value: Any) -> bool:
    """Whether the value fits, but copy_() may refuse it, as it does for an expanded or a sparse tensor."""
    if not (isinstance(live, torch.Tensor) and isinstance(value, torch.Tensor)) or live.is_quantized:
        return False
    return (not is_dense(live) or compact(live) is not live) and outline_of(live)[::2] == outline_of(value)[
        ::2
    ]
