"""Copies this rank's share of the state into shared memory, from which it is uploaded."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import torch

from ...ops.background import in_background
from ...ops.ipc.messages import Contents, Plan, Position, Share
from ...ops.schema.stored import TensorEntry
from ...storage.checkpoint import codec
from ...storage.checkpoint.hashes import checksum, digest_of
from ...storage.checkpoint.layout import Box, ShareLayout, lay_out
from ...storage.checkpoint.manifest import FROZEN_PREFIX
from ...storage.checkpoint.shards import box_of, copies_of, is_first_copy, is_sharded, local_of
from ..distributed.group import Group
from ..runtime.link import Link
from ..state.state import State
from .frozen import FrozenHashes
from .limits import check_plain_state
from .staging import Staging

# Frozen parameters that total less than this are saved with the rest, not in a separate folder.
_LEAST_FROZEN_BYTES = 1024**2


class Poisoned(Exception):
    """Some of the state has become non-finite."""

    def __init__(self, names: list[str]) -> None:
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        super().__init__(f"non-finite values in {', '.join(names[:3])}{more}")


@dataclass(kw_only=True)
class _Capture:
    """The encoded state for one snapshot. Its tensors are the live ones, unless `begin` has cloned them."""

    plan: Plan
    position: Position
    is_incident: bool
    tree: bytes
    tensors: dict[str, torch.Tensor]
    own_tree: bytes
    own: dict[str, torch.Tensor]
    frozen_names: list[str]


class Snapshotter:
    def __init__(self, state: State, link: Link, device: torch.device, buffers_differ: bool) -> None:
        """If `buffers_differ` by rank, as under DDP, rank 0's are saved."""
        self._state, self._link, self._buffers_differ = state, link, buffers_differ
        self._staging = Staging(link.slot_fd, device)
        self._frozen_hashes = FrozenHashes()
        self._growing: Future[None] | None = None
        self._copying: Future[Share] | None = None

    @property
    def is_copying(self) -> bool:
        return self._copying is not None

    def prepare(self, plan: Plan) -> None:
        """Allocates the slot in the background, since that is slow. Call it once the optimizer has state."""
        if self._growing is None:
            tensors, share = self._state.encode()[1], ShareLayout()
            frozen = set(self._state.frozen_names() if self._link.frozen_digest else ())
            self._lay_out(
                share, {name: each for name, each in tensors.items() if name not in frozen}, {}, plan
            )
            self._growing = in_background(lambda: self._staging.grow(share.size))
        elif self._growing.done():
            self._growing.result()

    def take(self, plan: Plan, position: Position, shard_group: Group | None, incident: Any = None) -> Share:
        """`shard_group` is given if the ranks hold different shards, and so must share their checks."""
        capture = self._capture(plan, position, incident)
        with self._staging.beside_training():
            return self._share_of(capture, shard_group)

    def begin(self, plan: Plan, position: Position) -> None:
        """Starts a copy that overlaps the next forward and backward. Call `finish` before the update."""
        capture, steady = self._capture(plan, position), self._state.changed_by_updates_only()
        for name, tensor in capture.tensors.items():
            if not steady(name):
                capture.tensors[name] = tensor.clone()
        beside_training = self._staging.beside_training()

        def copy() -> Share:
            with beside_training:
                return self._share_of(capture, None)

        self._copying = in_background(copy)

    def finish(self) -> Share:
        assert self._copying
        copying, self._copying = self._copying, None
        return copying.result()

    def abandon(self) -> None:
        if self._copying:
            self._copying.exception()
            self._copying = None

    def _capture(self, plan: Plan, position: Position, incident: Any = None) -> _Capture:
        tree, tensors = self._state.encode(**({"incident": incident} if incident else {}))
        own_tree, own = self._state.encode_own(plan.rank)
        return _Capture(
            plan=plan,
            position=position,
            is_incident=bool(incident),
            tree=tree,
            tensors=tensors,
            own_tree=own_tree,
            own=own,
            frozen_names=[] if incident else self._state.frozen_names(),
        )

    def _share_of(self, capture: _Capture, shard_group: Group | None) -> Share:
        state, plan, tensors, own = self._state, capture.plan, capture.tensors, capture.own
        checked = {name: tensor for name, tensor in tensors.items() if not name.startswith("incident/")}
        frozen = {name: tensors[name] for name in capture.frozen_names if name in tensors}
        if _bytes_in(frozen) < _LEAST_FROZEN_BYTES:
            frozen = {}
        contents = [
            (name, codec.spec_of(each), self._frozen_hashes.of(name, each)) for name, each in frozen.items()
        ]
        report = (state.poisoned(checked | own), digest_of(contents), len(capture.own_tree))
        reports = shard_group.gather(report, tuple[list[str], int, int]) if shard_group else [report]
        if poisoned := list(dict.fromkeys(name for names, _, _ in reports for name in names)):
            raise Poisoned(poisoned)
        check_plain_state(capture.tree, capture.own_tree, [size for _, _, size in reports])

        by_rank = list(dict.fromkeys(digest for _, digest, _ in reports))
        digest, share = f"{digest_of(by_rank):x}" if frozen else "", ShareLayout()
        entries = self._lay_out(share, {n: t for n, t in tensors.items() if n not in frozen}, own, plan)
        is_new = digest != self._link.frozen_digest
        frozen_entries = self._lay_out(share, frozen, {}, plan, FROZEN_PREFIX) if is_new else {}
        if self._growing:
            self._growing.exception()
        self._staging.fill(share, tensors | own)
        per_rank_buffers = set(state.buffer_names() if self._buffers_differ else ())
        replicated = {
            name: each
            for name, each in checked.items()
            if not is_sharded(each) and name not in per_rank_buffers
        }
        checksums = {name: checksum(tensor) for name, tensor in replicated.items() if plan.world_size > 1}
        # Ranks that disagree on this would lay out their files differently, and corrupt the checkpoint.
        checksums["which parameters are frozen"] = digest_of((list(frozen), is_new))
        shard_checksums = {
            f"{name} at {list(box_of(each).offset)}": checksum(each)
            for name, each in checked.items()
            if is_sharded(each) and copies_of(each, plan.world_size) > 1 and local_of(each).numel()
        }
        tree = capture.tree if plan.rank == 0 else b""
        return Share(
            position=capture.position,
            incident=capture.is_incident,
            files=share.files,
            checksums=checksums,
            shard_checksums=shard_checksums,
            contents=Contents(tree, entries, (capture.own_tree,) * state.has_own, digest, frozen_entries),
        )

    def _lay_out(
        self,
        share: ShareLayout,
        tensors: dict[str, torch.Tensor],
        own: dict[str, torch.Tensor],
        plan: Plan,
        prefix: str = "",
    ) -> dict[str, TensorEntry]:
        per_rank_buffers = set(self._state.buffer_names() if self._buffers_differ else ())
        boxes: dict[str, Box | None] = {
            name: box_of(tensor) if _is_stored_by(tensor, plan.rank) else None
            for name, tensor in tensors.items()
            if is_sharded(tensor) or name in per_rank_buffers
        }
        boxes |= {name: box_of(tensor) for name, tensor in own.items()}
        specs = {name: codec.spec_of(tensor) for name, tensor in (tensors | own).items()}
        return lay_out(share, specs, boxes, plan.rank, plan.world_size, prefix)


def _bytes_in(tensors: dict[str, torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())


def _is_stored_by(tensor: torch.Tensor, rank: int) -> bool:
    return is_first_copy(tensor) if is_sharded(tensor) else rank == 0
