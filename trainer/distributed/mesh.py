"""Tells which ranks share a batch, because they differ only along a model-parallel dimension."""

import functools
import gc
import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from msgspec.structs import replace

from ...ops.errors import UsageError
from ...ops.ipc.messages import Plan
from ...ops.schema.stored import MeshShape
from ...storage.checkpoint.shards import is_sharded
from ..common.kinds import is_a
from ..common.torch_private import fsdp_meshes
from .wrappers import replicated_modules, reshard

# The ranks along some dimensions of a mesh, as distances from the first of them.
Axis = tuple[int, ...]
_NAME_THEM = 'Name the ranks that get different batches, as in data_parallel=mesh["dp"].'


@dataclass(frozen=True)
class Mesh:
    # For each rank, the number of its share of the batch. Empty if each rank has its own.
    shares: tuple[int, ...] = ()
    shape: MeshShape = MeshShape()  # noqa: RUF009
    # The model's DDP or FSDP2 averages over other ranks than all that get different batches.
    averages_apart: bool = False

    @property
    def is_model_parallel(self) -> bool:
        return bool(self.shares)

    def data_rank(self, rank: int) -> int:
        return self.shares[rank] if self.shares else rank

    def data_size(self, world_size: int) -> int:
        return max(self.shares) + 1 if self.shares else world_size

    def data_plan(self, plan: Plan) -> Plan:
        """The plan as the data sees it, with the ranks that share a batch taken for one."""
        return replace(plan, rank=self.data_rank(plan.rank), world_size=self.data_size(plan.world_size))

    def one_per_share(self, by_rank: list[Any]) -> list[Any]:
        return [by_rank[ranks[0]] for ranks in self._ranks_by_share] if self.shares else by_rank

    def sum_over_data(self, tensor: torch.Tensor) -> None:
        if len(self._ranks_by_share) > 1:
            dist.all_reduce(tensor, group=self._data_group)

    @functools.cached_property
    def _ranks_by_share(self) -> list[list[int]]:
        ranks: list[list[int]] = [[] for _ in set(self.shares)]
        for rank, share in enumerate(self.shares):
            ranks[share].append(rank)
        return ranks

    @functools.cached_property
    def _data_group(self) -> Any:
        return dist.new_subgroups_by_enumeration(list(map(list, zip(*self._ranks_by_share, strict=True))))[0]


def mesh_of(modules: Sequence[torch.nn.Module], data_parallel: Any = None, has_data: bool = True) -> Mesh:
    """`data_parallel` is the user's DeviceMesh. Without `has_data`, nothing depends on an unclear answer."""
    if data_parallel is not None and not is_a(data_parallel, "torch", "DeviceMesh"):
        raise UsageError(
            f'data_parallel must be a DeviceMesh, such as mesh["dp"]; got {type(data_parallel).__name__}.'
        )
    if not dist.is_initialized():
        return Mesh()
    world_size, found = dist.get_world_size(), _Found(modules)
    if data_parallel is not None:
        shares = [place for _, place in _tile(_axis_of(data_parallel.mesh.flatten().tolist()), world_size)]
    else:
        shares = [number for number, _ in _tile(found.model_axis(), world_size)]
    size = max(shares) + 1
    averages_apart = any(len(axis) != size for axis in found.data_axes)
    if has_data and data_parallel is None and (doubt := found.doubt(size)):
        raise UsageError(f"cannot tell which ranks share a batch: {doubt}.\n{_NAME_THEM}")
    shape = MeshShape(world_size, world_size // size, found.replicas, bool(found.stages))
    is_plain = shape == MeshShape(world_size) and not found.has_shards
    return Mesh(
        tuple(shares) if size < world_size else (), MeshShape() if is_plain else shape, averages_apart
    )


class _Found:
    """What the modules show of the mesh."""

    def __init__(self, modules: Sequence[torch.nn.Module]) -> None:
        self.stages = _pipeline_stages_of(modules)
        self.data_axes = {
            _axis_of_group(each.process_group) for of in modules for each in replicated_modules(of)
        }
        self.replicas, self.has_shards = 0, False
        self._model_axes = {_axis_of_group(stage.group) for stage in self.stages}
        # The axes along which a parameter outside FSDP2 is a DTensor, but is not split.
        self._unsplit_axes: set[Axis] = set()
        split_axes: set[Axis] = set()
        for mesh, placements, data_mesh in _layouts_in(modules):
            self.has_shards, first = True, data_mesh.ndim if data_mesh else 0
            if data_mesh:
                self.data_axes.add(_axis_of(data_mesh.mesh.flatten().tolist()))
                self.replicas = max(self.replicas, data_mesh.size(0) if data_mesh.ndim > 1 else 0)
            for dim in range(first, mesh.ndim):
                axis = _axis_of_group(mesh.get_group(dim))
                (self._unsplit_axes if placements[dim].is_replicate() else split_axes).add(axis)
        self._model_axes |= split_axes
        self._unsplit_axes -= {*split_axes, (0,)}

    def model_axis(self) -> Axis:
        offsets = {0}
        for axis in self._model_axes:
            offsets = {one + other for one in offsets for other in axis}
        is_a_grid = len(offsets) == math.prod(map(len, self._model_axes))
        return tuple(sorted(offsets)) if is_a_grid else max(self._model_axes, key=len)

    def doubt(self, size: int) -> str:
        if self._unsplit_axes:
            return "the model has DTensors that are replicated along a dimension on which nothing is split"
        if odd := [axis for axis in self.data_axes if len(axis) != size]:
            return f"DDP or FSDP2 averages over {len(odd[0])} ranks, but the mesh has {size} replicas"
        return ""


def _layouts_in(modules: Sequence[torch.nn.Module]) -> set[tuple[Any, Any, Any]]:
    """For the sharded parameters: the mesh, the placements, and the part of the mesh that is FSDP2's."""
    layouts = set()
    for module in modules:
        reshard(module)
        data_meshes, parameters = fsdp_meshes(module), list[Any](filter(is_sharded, module.parameters()))
        layouts |= {(each.device_mesh, each.placements, data_meshes.get(each)) for each in parameters}
    return layouts


def _pipeline_stages_of(modules: Sequence[torch.nn.Module]) -> list[Any]:
    """A module does not know its stage, so the stages are looked for among all objects."""
    if not (pipelining := sys.modules.get("torch.distributed.pipelining")):
        return []
    parameters = {each for module in modules for each in module.parameters()}
    base = pipelining.PipelineStage.__mro__[1]
    stages = [each for each in gc.get_objects() if issubclass(type(each), base)]
    return [
        each for each in stages if each.group_size > 1 and not parameters.isdisjoint(each.submod.parameters())
    ]


def _axis_of_group(group: Any) -> Axis:
    return _axis_of(dist.get_process_group_ranks(group or dist.group.WORLD))


def _axis_of(ranks: Iterable[int]) -> Axis:
    first, *_ = ordered = sorted(ranks)
    return tuple(rank - first for rank in ordered)


def _tile(axis: Axis, world_size: int) -> list[tuple[int, int]]:
    """Covers the ranks with copies of the axis. Gives each rank its copy's number, and its place in it."""
    places: dict[int, tuple[int, int]] = {}
    for first in range(world_size):
        if first not in places:
            places |= {first + offset: (len(places) // len(axis), n) for n, offset in enumerate(axis)}
    if len(places) != world_size or world_size % len(axis):
        raise UsageError(
            f"the model's mesh does not cover the job's {world_size} ranks evenly.\n"
            "Build it with init_device_mesh over all ranks. --world-size-divides keeps other sizes out."
        )
    return [places[rank] for rank in range(world_size)]
