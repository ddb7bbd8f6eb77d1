"""Copies this rank's share of the state into shared memory, from which it is uploaded."""

import mmap
from concurrent.futures import Future
from typing import Any

import torch

from ..ops.background import in_background
from ..ops.messages import Contents, Plan, Position, Share
from ..storage import codec
from ..storage.layout import ShareLayout, box, lay_out
from ..storage.slot import reserve
from .state import State, checksum


class Poisoned(Exception):
    """Some of the state has become non-finite."""

    def __init__(self, names: list[str]) -> None:
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        super().__init__(f"non-finite values in {', '.join(names[:3])}{more}")


class Snapshotter:
    def __init__(self, state: State, slot_fd: int) -> None:
        self._state, self._slot_fd = state, slot_fd
        self._memory: mmap.mmap | None = None
        self._growing: Future[None] | None = None

    def prepare(self, plan: Plan) -> None:
        """Touching new pages is slow, so do it beside training, once the optimizer has made its state."""
        if self._growing is None:
            specs = {name: codec.spec_of(tensor) for name, tensor in self._state.encode()[1].items()}
            self._growing = in_background(lambda: self._grow(lay_out(specs, plan.rank, plan.world_size)[0]))
        elif self._growing.done():
            self._growing.result()

    def take(self, plan: Plan, position: Position, incident: Any = None) -> Share:
        tree, tensors = self._state.encode(**({"incident": incident} if incident else {}))
        own = {name: tensor for name, tensor in tensors.items() if not name.startswith("incident/")}
        if poisoned := self._state.poisoned(own):
            raise Poisoned(poisoned)
        specs = {name: codec.spec_of(tensor) for name, tensor in tensors.items()}
        share, entries = lay_out(specs, plan.rank, plan.world_size)
        if self._growing:
            self._growing.exception()
        self._grow(share)
        for start, header in share.headers:
            assert self._memory
            self._memory[start : start + len(header)] = header
        for start, cut in share.cuts:
            source = tensors[cut.name][box(cut.offset, cut.shape)]
            target = torch.frombuffer(self._memory, dtype=source.dtype, count=source.numel(), offset=start)
            target.view(cut.shape).copy_(source)
        return Share(
            position=position,
            incident=bool(incident),
            files=share.files,
            checksums={name: checksum(tensor) for name, tensor in own.items() if plan.world_size > 1},
            contents=Contents(tree, entries) if plan.rank == 0 else None,
        )

    def _grow(self, share: ShareLayout) -> None:
        if share.size > (len(self._memory) if self._memory else 0):
            reserve(self._slot_fd, share.size)
            self._memory = mmap.mmap(self._slot_fd, share.size, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
