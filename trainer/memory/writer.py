"""Copies a rank's shard of the state into two of its agent's buffers in turn."""

import heapq
import os
import weakref
from collections.abc import Callable

import torch

from ...ops.ipc.messages import Address, Held
from ...storage.checkpoint.in_memory import BufferLayout
from ...storage.checkpoint.shards import is_first_copy, is_sharded, local_of
from ..checkpoint.staging import Staging
from ..runtime.memory_client import MemoryClient
from ..state.state import State

# Every rank keeps a replicated tensor up to this size, so that it needs no other rank's shard for it.
_SMALL_BYTES = 64 * 1024


class _Buffer:
    def __init__(self, number: int, fd: int, layout: BufferLayout, device: torch.device) -> None:
        self.number, self.staging = number, Staging(fd, device)
        weakref.finalize(self, os.close, fd)
        self.staging.grow(max(layout.size, 1))
        assert self.staging.memory
        self.views = layout.views(self.staging.memory)


class SnapshotWriter:
    def __init__(self, state: State, memory: MemoryClient, device: torch.device) -> None:
        self._state, self._memory, self._device = state, memory, device
        self._outline: list[tuple[str, torch.dtype, torch.Size]] = []
        self._layout = BufferLayout({})
        # The one to overwrite next comes first.
        self._buffers: list[_Buffer] = []
        self._most_buffers = 2
        self._has_changed_layout = False
        # The part of the last `write` that went into new buffers, and will not recur.
        self.set_up_s = 0.0

    def size(self, rank: int, world_size: int) -> int:
        self._capture(rank, world_size)
        return self._layout.size

    def write(self, held: Held, copy_to: Address | None, clock: Callable[[], float]) -> bool:
        """False if there is no room."""
        self.set_up_s = 0.0
        tree, own_tree, tensors = self._capture(held.shard, held.label.shards)
        if len(self._buffers) < self._most_buffers:
            started = clock()
            if reserved := self._memory.reserve(held, self._layout.size):
                self._buffers.insert(0, _Buffer(*reserved, self._layout, self._device))
            else:
                self._most_buffers = len(self._buffers)
            self.set_up_s = (clock() - started) * (not self._has_changed_layout)
        self._has_changed_layout = False
        if not self._buffers:
            return False
        self._buffers.append(buffer := self._buffers.pop(0))
        sources = [tensors[name] for name in self._layout.entries]
        with torch.no_grad():
            buffer.staging.copy(
                buffer.views, [local_of(each) if is_sharded(each) else each for each in sources]
            )
        self._memory.seal(
            buffer.number, held, self._layout.index(b"" if held.shard else tree, own_tree), copy_to
        )
        return True

    def _capture(self, rank: int, world_size: int) -> tuple[bytes, bytes, dict[str, torch.Tensor]]:
        (tree, shared), (own_tree, own) = self._state.encode(), self._state.encode_own(rank)
        tensors = shared | own
        if (outline := [(name, each.dtype, each.shape) for name, each in tensors.items()]) != self._outline:
            self._outline = outline
            layout = BufferLayout(self._share_of(shared, rank, world_size) | own)
            if layout.entries != self._layout.entries:
                self._has_changed_layout = bool(self._buffers)
                self._layout, self._buffers, self._most_buffers = layout, [], 2
        return tree, own_tree, tensors

    def _share_of(
        self, tensors: dict[str, torch.Tensor], rank: int, world_size: int
    ) -> dict[str, torch.Tensor]:
        of_first_rank, loads = set(self._state.buffer_names()), [(0, each) for each in range(world_size)]
        share = {}
        for name, tensor in tensors.items():
            if is_sharded(tensor):
                is_kept = is_first_copy(tensor)
            elif name in of_first_rank:
                is_kept = rank == 0
            elif not (is_kept := tensor.nbytes <= _SMALL_BYTES):
                is_kept = heapq.heapreplace(loads, (loads[0][0] + tensor.nbytes, loads[0][1]))[1] == rank
            if is_kept:
                share[name] = tensor
        return share
