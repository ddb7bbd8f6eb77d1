"""Every private name of torch that a rank relies on."""

import contextlib
import importlib
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# torch.compile puts this into the names of a wrapped module's parameters.
COMPILED_PREFIX = "_orig_mod."
# Activation checkpointing puts this into them.
RECOMPUTED_PREFIX = "_checkpoint_wrapped_module."
# The attributes in which torch keeps a module's tables, hooks and mode.
MODULE_INTERNALS = frozenset(
    {*vars(torch.nn.Module()), "_compiled_call_impl", "_flat_weights", "_flat_weight_refs"}
)
_PLAIN_DDP_HOOKS = ("allreduce_hook", "fp16_compress_hook", "bf16_compress_hook")


def version_of(tensor: torch.Tensor) -> int:
    """A counter that each in-place change increments. A tensor made in inference mode has none."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


def buffers_of(module: Any) -> Any:
    """The module's live table of its own buffers. Unlike named_buffers(), it has those that are None.

    This and the next two are empty for an object that is no module.
    """
    return module._buffers if isinstance(module, torch.nn.Module) else {}


def parameters_in(module: Any) -> Any:
    return module._parameters if isinstance(module, torch.nn.Module) else {}


def non_persistent_names(module: Any) -> set[str]:
    return module._non_persistent_buffers_set if isinstance(module, torch.nn.Module) else set()


def children_of(module: torch.nn.Module) -> Any:
    return module._modules


def hook_count(module: Any) -> int:
    if not isinstance(module, torch.nn.Module):
        return 0
    return len(module._forward_hooks) + len(module._forward_pre_hooks) + len(module._backward_hooks)


def has_own_state_dict(module: Any) -> bool:
    """Whether the module's class decides what its state_dict holds."""
    names = ("get_extra_state", "state_dict", "_save_to_state_dict")
    return any(getattr(type(module), name, None) is not getattr(torch.nn.Module, name) for name in names)


def norms_of(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """This and the next five launch a few kernels for a whole list of tensors, which may be empty."""
    return list(torch._foreach_norm(tensors)) if tensors else []


def add_each(targets: list[torch.Tensor], values: Any) -> None:
    if targets:
        torch._foreach_add_(targets, values)


def multiply_each(targets: list[torch.Tensor], factor: float) -> None:
    # The call for a list would round the factor to half precision, which mul_() does not.
    wide = [each for each in targets if each.element_size() >= 4 and each.layout is torch.strided]
    if wide:
        torch._foreach_mul_(wide, factor)
    for each in targets if len(wide) < len(targets) else ():
        if each.element_size() < 4 or each.layout is not torch.strided:
            each.mul_(factor)


def copy_each(targets: list[torch.Tensor], values: list[torch.Tensor], non_blocking: bool = False) -> None:
    if targets:
        torch._foreach_copy_(targets, values, non_blocking)


def zero_each(targets: list[torch.Tensor]) -> None:
    if targets:
        torch._foreach_zero_(targets)


def lerp_each(targets: list[torch.Tensor], ends: list[torch.Tensor], weight: float) -> None:
    if targets:
        torch._foreach_lerp_(targets, ends, weight)


def set_timeout(options: Any, timeout: timedelta) -> None:
    """`options` are those of a process group."""
    options._timeout = timeout


def fsdp_meshes(model: torch.nn.Module) -> dict[torch.Tensor, Any]:
    """For each sharded parameter that FSDP2 manages, the mesh over which it averages the gradient."""
    states = [each._get_fsdp_state() for each in model.modules() if hasattr(type(each), "_get_fsdp_state")]  # type: ignore
    # A module has one group in older versions of torch.
    groups = [g for s in states for g in getattr(s, "_fsdp_param_groups", None) or [s._fsdp_param_group] if g]
    return {each.sharded_param: each.mesh_info.mesh for group in groups for each in group.fsdp_params}


def default_group_was_used() -> bool:
    if not dist.is_initialized():
        return False
    world: Any = dist.group.WORLD
    backends = [world._get_backend(device) for device in world._device_types]
    # Creating a group with a device_id, or a subgroup, already connects the ranks.
    connected = world.bound_device_id is not None or dist.get_pg_count() > 1
    return connected or any(backend._get_sequence_number_for_group() for backend in backends)


def count_collectives() -> int:
    """How many have been started in all of torch's own process groups."""
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
    backends = [group._get_backend(device) for group in groups for device in group._device_types[:1]]
    return sum(backend._get_sequence_number_for_group() for backend in backends)


def nccl_backends() -> list[Any]:
    """Those of torch's own process groups."""
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
    backends = [group._get_backend(device) for group in groups for device in group._device_types]
    return [each for each in backends if each.name() == "nccl"]


@contextlib.contextmanager
def outside_any_worker() -> Iterator[None]:
    """Hides get_worker_info(), so that a stream does not split itself among workers on top of our shards."""
    worker: Any = importlib.import_module("torch.utils.data._utils.worker")
    info, worker._worker_info = worker._worker_info, None
    try:
        yield
    finally:
        worker._worker_info = info


def show_dataset_to_worker(dataset: Any) -> None:
    """Makes get_worker_info() name this data set, and not the one that wraps it."""
    worker: Any = importlib.import_module("torch.utils.data._utils.worker")
    info = worker._worker_info
    fields = {
        name: getattr(info, name) for name in ("id", "num_workers", "seed", "rng") if hasattr(info, name)
    }
    worker._worker_info = type(info)(**fields, dataset=dataset)


def rebucketed_parameters(ddp: Any) -> list[torch.Tensor]:
    """The parameters in the order of DDP's numbers. Empty if `rebucket` is of no use, or not safe."""
    parameters, are_sparse = ddp._build_params_for_reducer()
    is_plain = not (ddp.static_graph or ddp.find_unused_parameters or ddp.mixed_precision or any(are_sparse))
    has_reducer = not (ddp._use_python_reducer or ddp._delay_all_reduce_params)
    # Any other hook may keep state, or update the weights.
    has_plain_hooks = all(getattr(hook, "__name__", "") in _PLAIN_DDP_HOOKS for hook, _ in ddp._comm_hooks)
    if not (is_plain and has_reducer and has_plain_hooks):
        return []
    # The script may have unfrozen some since it wrapped the model.
    return parameters if len(parameters) == ddp._get_ddp_logging_data()["num_parameter_tensors"] else []


def has_sorted_buckets(ddp: Any) -> bool:
    """Sorts them now if the next forward pass would, which is a collective."""
    ddp._has_rebuilt_buckets |= ddp.reducer._rebuild_buckets()
    return ddp._has_rebuilt_buckets


def reset_buckets(ddp: Any) -> None:
    """Gives DDP a new reducer, with the one bucket of a first step."""
    parameters, are_sparse = ddp._build_params_for_reducer()
    ddp.reducer._remove_autograd_hooks()
    ddp._ddp_init_helper(parameters, are_sparse, ddp._build_debug_param_to_name_mapping(parameters), False)
    ddp._has_rebuilt_buckets = False
    hooks, ddp._comm_hooks = ddp._comm_hooks, []
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)


def rebucket(ddp: Any, parameters: list[torch.Tensor], order: list[int]) -> None:
    """Has DDP sum zeros that come in this order, as if in its first step. This is a collective."""
    gradients = [each.grad for each in parameters]
    for each in parameters:
        each.grad = None

    def mark_ready(_gradient: torch.Tensor) -> None:
        for number in order:
            ddp.reducer._autograd_hook(number)

    ddp.reducer.prepare_for_forward()
    ddp.reducer.prepare_for_backward([])
    # The reducer waits for its sums at the end of a backward pass, so there has to be one.
    trigger = torch.zeros((), device=parameters[0].device, requires_grad=True)
    trigger.register_hook(mark_ready)
    trigger.backward()
    for each, gradient in zip(parameters, gradients, strict=True):
        each.grad = gradient
    has_sorted_buckets(ddp)  # Now, because the next forward pass may be on one rank only.
