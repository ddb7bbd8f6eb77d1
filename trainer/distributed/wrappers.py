"""Detects and handles models that run torch's own collectives: DDP, FSDP2, DTensor and SyncBatchNorm."""

import contextlib
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ...ops.errors import UsageError
from ...storage.checkpoint.shards import is_sharded
from ..common.torch_private import fsdp_meshes


def reduced_by_wrappers(model: torch.nn.Module) -> set[torch.Tensor]:
    """The parameters that DDP or FSDP2 reduces. Call it before training: DDP ignores any unfrozen later."""
    reshard(model)
    replicated = (
        each for module in replicated_modules(model) for each in module.parameters() if each.requires_grad
    )
    return {*replicated, *fsdp_meshes(model)}


def has_sync_batch_norm(model: torch.nn.Module) -> bool:
    return any(isinstance(module, torch.nn.SyncBatchNorm) for module in model.modules())


def has_shards(model: torch.nn.Module) -> bool:
    return any(map(is_sharded, model.parameters()))


def without_reducing(model: torch.nn.Module) -> contextlib.ExitStack:
    """Enters DDP's no_sync(). FSDP2 still reduces each micro-batch, so that it never holds full gradients."""
    stack = contextlib.ExitStack()
    for module in replicated_modules(model):
        stack.enter_context(module.no_sync())
    return stack


def reshard(model: torch.nn.Module) -> None:
    """Restores FSDP2's shards. A forward pass with no backward leaves the parameters unsharded."""
    for module in model.modules():
        if _is_a(module, "FSDPModule"):
            module.reshard()  # type: ignore[operator]


def refuse_unsupported(model: torch.nn.Module) -> None:
    for module in model.modules():
        for name, instead in (
            ("DataParallel", "DistributedDataParallel"),
            ("FullyShardedDataParallel", "fully_shard"),
        ):
            if _is_a(module, name):
                raise UsageError(
                    f"a model with {name} in it is not supported.\nUse {instead}, or the plain module."
                )
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        raise UsageError("the model has lazy parameters.\nRun one forward pass before making the optimizer.")
    if any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
        raise UsageError(
            "the model is still on the meta device.\n"
            "Shard it, call model.to_empty(device=device), and then initialise it or load weights."
        )


def replicated_modules(model: torch.nn.Module) -> list[DistributedDataParallel]:
    return [module for module in model.modules() if isinstance(module, DistributedDataParallel)]


def _is_a(module: Any, name: str) -> bool:
    # By name, because importing FSDP takes a second.
    return any(kind.__name__ == name for kind in type(module).__mro__)
