"""Finds out whether a snapshot may be copied while the next step computes."""

import torch

from ...storage.checkpoint.hashes import checksum
from ..state.state import State

# Overlap needs the parameters, optimizer state and EMA to total at least this, since less is copied in
# a few milliseconds. The other tensors must total less, since they are cloned on the device.
_SMALL_BYTES = 32 * 1024**2


class Overlap:
    """Compares checksums across one step, because nothing else reveals a write through `.data`."""

    def __init__(self, state: State) -> None:
        self.is_safe_and_useful = False
        self._state, self._steps_seen = state, 0
        self._watched: list[tuple[torch.Tensor, int]] = []

    def before_step(self) -> None:
        self._steps_seen += 1
        if self._steps_seen != 2:  # By then, the optimizer has made its state.
            return
        tensors, is_steady = self._state.encode()[1], self._state.changed_by_updates_only()
        steady = [tensor for name, tensor in tensors.items() if is_steady(name)]
        steady_bytes = sum(tensor.nbytes for tensor in steady)
        if steady_bytes >= _SMALL_BYTES > sum(tensor.nbytes for tensor in tensors.values()) - steady_bytes:
            self._watched = [(tensor, checksum(tensor)) for tensor in steady]

    def before_update(self) -> None:
        if watched := self._watched:
            self._watched = []
            self.is_safe_and_useful = all(checksum(tensor) == was for tensor, was in watched)

    def abandon_step(self) -> None:
        if self._watched:
            self._watched, self._steps_seen = [], 0
