"""How a job's ranks share the work and the state, and so what recovery may do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from ...ops.errors import UsageError
from ...ops.ipc.messages import Shard
from .buckets import GradientSum
from .group import Group
from .mesh import Mesh, mesh_of
from .overlap import BucketOrder
from .reducers import AllReducer, Reducer, TreeReducer, WrapperReducer
from .wrappers import has_shards, has_sync_batch_norm, reduced_by_wrappers, reshard


class Strategy:
    """The defaults are safe for a loop that Outlast cannot see into, such as a Guard's."""

    # A rank may leave a step midway. False if its peers may be inside one of torch's own collectives.
    can_abandon_step = False
    # A rank may be replaced while the others keep running.
    can_start_alone = False
    # All ranks must run the same number of forward and backward passes.
    needs_equal_passes = True
    # A snapshot may be copied while the next step computes.
    can_overlap_snapshot = False
    # The result has the same bits on any number of ranks.
    is_resize_exact = False
    # The time of a forward and backward pass includes no waiting for peers.
    can_time_compute = False
    # A forward pass may write to parameters, as FSDP2 does when it gathers them.
    may_write_parameters = True
    # The tensors that `State.buffer_names` lists may differ by rank. Rank 0's are saved.
    buffers_differ = True
    # The model may have DDP or FSDP2 in it.
    has_wrappers = True
    # The number of distinct shards of the state: 1 if it is replicated, None if each rank has its own.
    shards: int | None = None
    mesh = Mesh()

    def shard(self, rank: int, world_size: int) -> Shard:
        return Shard.of(rank, world_size, self.shards)


class ModelStrategy(Strategy, ABC):
    """For a model whose steps Outlast runs."""

    def __init__(self, model: torch.nn.Module, exact: bool) -> None:
        self._model, self._exact = model, exact
        self.begin_plan()

    @abstractmethod
    def reducer(self, parameters: Sequence[torch.Tensor], group: Group, leaves: int) -> Reducer:
        """Makes the reducer for one attempt at a step of `leaves` micro-batches."""

    def begin_plan(self) -> None:
        self._bucket_order = BucketOrder()
        self._places: dict[torch.Tensor, int] = {each: n for n, each in enumerate(self._model.parameters())}

    def before_step(self) -> None:
        pass

    def _own_reducer(
        self, parameters: Sequence[torch.Tensor], group: Group, leaves: int, order: BucketOrder | None
    ) -> Reducer:
        gradients = self._sum_of(parameters, group, self._exact)
        return (TreeReducer if self._exact else AllReducer)(gradients, group, leaves, order)

    def _sum_of(self, parameters: Sequence[torch.Tensor], group: Group, exact: bool) -> GradientSum:
        # An optimizer's groups say nothing of the backward pass, which mostly follows the model in reverse.
        places = [self._places.get(each, -1) for each in parameters]
        order = tuple(sorted(range(len(places)), key=places.__getitem__, reverse=True))
        return GradientSum(parameters, order, group, exact)


class PlainStrategy(ModelStrategy):
    """Every rank holds the whole state, and all collectives are Outlast's own."""

    can_abandon_step = can_start_alone = can_overlap_snapshot = can_time_compute = True
    needs_equal_passes = may_write_parameters = False
    shards = 1

    def __init__(self, model: torch.nn.Module, exact: bool) -> None:
        super().__init__(model, exact)
        self.is_resize_exact = exact

    def reducer(self, parameters: Sequence[torch.Tensor], group: Group, leaves: int) -> Reducer:
        return self._own_reducer(parameters, group, leaves, self._bucket_order)


class WrappedStrategy(ModelStrategy):
    """The model runs torch's own collectives, through DDP, FSDP2, DTensor or SyncBatchNorm."""

    def __init__(self, model: torch.nn.Module, exact: bool, mesh: Mesh) -> None:
        super().__init__(model, exact)
        self.mesh, self._reduced = mesh, reduced_by_wrappers(model)
        self._has_shards = has_shards(model)

    def reducer(self, parameters: Sequence[torch.Tensor], group: Group, leaves: int) -> Reducer:
        if not (self._reduced or self._has_shards or self.mesh.is_model_parallel):
            # Collectives of two communicators must not overlap, so the buckets wait for the pass to end.
            return self._own_reducer(parameters, group, leaves, None)
        loose = self._sum_of([each for each in parameters if each not in self._reduced], group, exact=False)
        wrapped = [each for each in parameters if each in self._reduced]
        return WrapperReducer(self._model, wrapped, loose, group, self.mesh)

    def before_step(self) -> None:
        reshard(self._model)  # The loop's body may have run a forward pass.


def strategy_of(model: torch.nn.Module, exact: bool = True, data_parallel: Any = None) -> ModelStrategy:
    mesh = mesh_of([model], data_parallel)
    if mesh.shape.is_pipeline:
        raise UsageError("a Trainer cannot run a stage of a pipeline.\nStep the schedule under a Guard.")
    if mesh.averages_apart:
        raise UsageError(
            "the model's DDP or FSDP2 averages over other ranks than those of data_parallel, as with context "
            "or expert parallelism. A Trainer cannot scale such gradients.\nUse a Guard."
        )
    if (
        reduced_by_wrappers(model)
        or has_shards(model)
        or has_sync_batch_norm(model)
        or mesh.is_model_parallel
    ):
        return WrappedStrategy(model, exact, mesh)
    return PlainStrategy(model, exact)
