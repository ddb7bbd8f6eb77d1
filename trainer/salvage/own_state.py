"""The state that differs by rank, as named bytes, so that every rank can keep a copy of all ranks'."""

from collections.abc import Mapping
from typing import Any

import msgspec
import torch

from ...ops.quantities import format_size
from ...storage.checkpoint import codec
from ...storage.checkpoint.forms import compact, is_dense
from ...storage.checkpoint.hashes import bytes_of
from ..common.torch_private import buffers_of, non_persistent_names, version_of
from ..distributed.group import as_tensor
from ..state.state import State
from .early_state import TooLarge

Entries = dict[str, bytes]
# Only rank 0's buffers count, as in a checkpoint: DDP sends them to all ranks before each forward pass.
BUFFERS, BUFFER_NAMES = "buffers", "buffer names"
_PARTS = "parts"
MAX_PARTS_BYTES = 1024**2
# BatchNorm changes its statistics without a trace, so small buffers are always read.
_ALWAYS_READ_BYTES = 64 * 1024


class OwnState:
    def __init__(self, state: State) -> None:
        self._state = state
        self._parts: bytes | None = None
        self.is_small = True

    def start(self) -> None:
        """Call it before the first `read` of each plan."""
        self._parts = None
        # By name: the module's table, the buffer's key in it, and the buffer with its version at the start.
        self._buffers = {
            f"{part}/{prefix}{key}": (table, key, buffer, version_of(buffer))
            for part, of in self._state.modules.items()
            for prefix, module in of.modules().items()
            for table in [buffers_of(module)]
            for key, buffer in table.items()
            if buffer is not None and is_dense(buffer) and key not in non_persistent_names(module)
        }

    def read(self, attributes_changed: bool) -> Entries:
        """Raises TooLarge."""
        state = self._state
        if self._parts is None or attributes_changed or state.has_per_rank or state.has_own_buffers:
            self._parts = codec.pack(state.own_states(with_attributes=True, thorough=False))
        if len(self._parts) > MAX_PARTS_BYTES:
            self.is_small = False
            raise TooLarge(f"each rank has over {format_size(MAX_PARTS_BYTES)} of state of its own")
        return {_PARTS: self._parts, **self._read_buffers(), **self.read_extras()}

    def read_extras(self) -> Entries:
        extras = self._state.own_extras.items()
        return {f"{name}/{key}": data for name, part in extras for key, data in part.state_dict().items()}

    def put_back_extras(self, entries: Entries) -> None:
        for name, part in self._state.own_extras.items():
            part.load_state_dict(_extra_in(entries, name))

    def _read_buffers(self) -> Entries:
        live = {
            name: compact(now.detach())
            for name, (table, key, first, version) in self._buffers.items()
            if (now := table.get(key)) is not None and now.numel()
            if now.nbytes <= _ALWAYS_READ_BYTES or now is not first or version_of(now) != version
        }
        if not live:
            return {}
        device = next(iter(live.values())).device
        data = torch.cat([bytes_of(each).to(device) for each in live.values()]).cpu().numpy().tobytes()
        sizes = {name: each.nbytes for name, each in live.items()}
        return {BUFFER_NAMES: msgspec.msgpack.encode(sizes), BUFFERS: data}


def state_of_rank(state: State, entries: Entries) -> dict[str, Any]:
    """What `State.load` takes as the rank's own."""
    parts = codec.unpack(entries[_PARTS]) if _PARTS in entries else {}
    return parts | {name: _extra_in(entries, name) for name in state.own_extras}


def with_buffers_of(entries: Entries, saved: Mapping[str, Any]) -> None:
    """Gives the buffers in a decoded state the values that they had on the rank of these entries."""
    if BUFFERS not in entries:
        return
    sizes = msgspec.msgpack.decode(entries[BUFFER_NAMES], type=dict[str, int])
    for name, data in zip(sizes, as_tensor(entries[BUFFERS]).split(list(sizes.values())), strict=True):
        part, _, key = name.partition("/")
        buffer = saved.get(part, {}).get(key)
        if isinstance(buffer, torch.Tensor) and (target := compact(buffer)).nbytes == len(data):
            target.copy_(data.clone().view(target.dtype).view(target.shape))


def _extra_in(entries: Entries, name: str) -> Entries:
    return {key.removeprefix(f"{name}/"): data for key, data in entries.items() if key.startswith(f"{name}/")}
