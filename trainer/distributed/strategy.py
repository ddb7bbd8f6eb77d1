"""How a job's ranks share the work and the state, and so what recovery may do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

from ...ops.ipc.messages import Shard
from .group import Group
from .reducers import AllReducer, Reducer, TreeReducer, WrapperReducer
from .wrappers import has_sync_batch_norm, reduced_by_wrappers, reshard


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

    def shard(self, rank: int, world_size: int) -> Shard:
        return Shard.of(rank, world_size, self.shards)


class ModelStrategy(Strategy, ABC):
    """For a model whose steps Outlast runs."""

    def __init__(self, model: torch.nn.Module, exact: bool) -> None:
        self._model = model
        self._own_reducer = TreeReducer if exact else AllReducer

    @abstractmethod
    def reducer(self, parameters: Sequence[torch.Tensor], group: Group) -> Reducer:
        """Makes the reducer for one attempt at a step."""

    def before_step(self) -> None:
        pass


class PlainStrategy(ModelStrategy):
    """Every rank holds the whole state, and all collectives are Outlast's own."""

    can_abandon_step = can_start_alone = can_overlap_snapshot = can_time_compute = True
    needs_equal_passes = may_write_parameters = False
    shards = 1

    def __init__(self, model: torch.nn.Module, exact: bool) -> None:
        super().__init__(model, exact)
        self.is_resize_exact = exact

    def reducer(self, parameters: Sequence[torch.Tensor], group: Group) -> Reducer:
        return self._own_reducer(self._model, parameters, group)


class WrappedStrategy(ModelStrategy):
    """The model runs torch's own collectives, through DDP, FSDP2 or SyncBatchNorm."""

    def __init__(self, model: torch.nn.Module, exact: bool, reduced: set[torch.Tensor]) -> None:
        super().__init__(model, exact)
        self._reduced = reduced

    def reducer(self, parameters: Sequence[torch.Tensor], group: Group) -> Reducer:
        if self._reduced:
            return WrapperReducer(self._reduced, self._model, parameters, group)
        return self._own_reducer(self._model, parameters, group)

    def before_step(self) -> None:
        reshard(self._model)  # The loop's body may have run a forward pass.


def strategy_of(model: torch.nn.Module, exact: bool = True) -> ModelStrategy:
    reduced = reduced_by_wrappers(model)
    if reduced or has_sync_batch_norm(model):
        return WrappedStrategy(model, exact, reduced)
    return PlainStrategy(model, exact)
