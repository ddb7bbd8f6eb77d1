"""Copies an intact rank's state to its agent's memory before a restart, and loads it after one."""

import _thread
import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from ...ops.background import in_background
from ...ops.ipc.messages import Held, Plan, SalvageDone, Shard
from ...storage.checkpoint.hashes import bytes_of, digest_of
from ...storage.checkpoint.in_memory import BufferLayout
from ...storage.checkpoint.shards import box_of, local_of
from ...storage.run.weights import ABOUT
from ..checkpoint.restoring import load_together, report_restored
from ..common.torch_private import nccl_backends
from ..distributed.group import Group
from ..memory.labels import label_of, reader_of
from ..runtime.link import Link
from ..state.state import State
from .own_state import Entries, state_of_rank, with_buffers_of
from .restart_point import RestartPoint

_HOLD_SIGNAL = signal.SIGRTMIN + 10
_BY_RANK = f"{ABOUT}-ranks"
# An update that takes this many times as long as the last one is stuck.
_UPDATE_MARGIN = 3
_LEAST_UPDATE_WAIT_S = 0.25
_CHUNK_BYTES = 32 * 1024**2


class Salvager:
    def __init__(self, state: State, points: RestartPoint, link: Link) -> None:
        assert link.memory
        # The plan under which the restart point was made.
        self.plan: Plan | None = None
        self._state, self._points, self._link, self._memory = state, points, link, link.memory
        self._shard = Shard()
        self._lock = threading.Lock()
        self._is_wanted = self._is_done = False

    def follow(self, plan: Plan, group: Group) -> None:
        self.plan, boxes = plan, [box_of(each) for each in self._state.sharded_parameters()]
        if boxes:
            digests = group.gather(digest_of(boxes), int)
            distinct = list(dict.fromkeys(digests))
            self._shard = Shard(distinct.index(digests[plan.rank]), len(distinct))

    @contextlib.contextmanager
    def listening(self, before_copy: Callable[[int], None]) -> Iterator[None]:
        """`before_copy` gets the step that is salvaged."""
        self._before_copy = before_copy
        self._is_on_main = threading.current_thread() is threading.main_thread()
        earlier = self._is_on_main and signal.signal(_HOLD_SIGNAL, lambda *_: self.hold_if_wanted())
        self._link.on_salvage = self._salvage_beside_training
        try:
            yield
        finally:
            self._link.on_salvage = None
            if self._is_on_main and threading.current_thread() is threading.main_thread():
                signal.signal(_HOLD_SIGNAL, earlier or signal.SIG_IGN)

    def hold_if_wanted(self) -> None:
        """Stops the training thread for good, if it is intact and another thread is to salvage its state."""
        if self._is_wanted and self._points.point and not self._memory.is_in_call:
            threading.Event().wait()

    def salvage(self) -> None:
        with self._lock:
            self._salvage_once()

    def _salvage_beside_training(self) -> None:
        """The training thread may be stuck in a collective. If it is not, it is held at its next line."""
        points = self._points
        with self._lock:
            self._is_wanted = not self._is_done
            if self._is_wanted and self._is_on_main:
                _thread.interrupt_main(_HOLD_SIGNAL)  # pyright: ignore[reportArgumentType]
            # An update under way needs no peer, so it leads to the next point.
            wait_s = max(_LEAST_UPDATE_WAIT_S, _UPDATE_MARGIN * points.update_s)
            while self._is_wanted and not points.point and time.monotonic() < points.dropped_at + wait_s:
                self._link.progress.show_alive()
                time.sleep(0.002)
            # CUDA loads a kernel at its first use, and for that waits for a stuck collective to end.
            for backend in nccl_backends() if self._is_wanted and points.point else ():
                in_background(backend.abort)
            self._salvage_once()

    def _salvage_once(self) -> None:
        problem = ""
        try:
            if not self._is_done:
                self._is_done = True
                with self._points.beside_training():
                    self._copy()
        except Exception as error:  # A checkpoint is still there, so nothing may fail for this.
            problem = repr(error)
        self._link.send(SalvageDone(problem))

    def _copy(self) -> None:
        points, plan = self._points, self.plan
        if not (plan and (point := points.point) and point.by_rank is not None and points.put_back()):
            return
        self._before_copy(point.position.step)
        tree, tensors = self._state.encode(**{_BY_RANK: msgspec.msgpack.encode(point.by_rank)})
        layout = BufferLayout(tensors)
        held = Held(
            label_of("salvage", point.position, plan, self._link, self._shard.count), self._shard.index
        )
        if not (reserved := self._memory.reserve(held, layout.size)) or self._state.poisoned(tensors):
            return
        number, fd = reserved
        for name, tensor in tensors.items():
            offset = layout.entries[name].start
            for chunk in bytes_of(local_of(tensor)).split(_CHUNK_BYTES) if tensor.numel() else ():
                offset += os.pwrite(fd, chunk.cpu().numpy().data, offset)
                self._link.progress.show_alive()
        os.close(fd)
        if points.point is point and points.is_put_back():
            self._memory.seal(number, held, layout.index(tree, b""))
            self._memory.await_seals()


def load_salvage(state: State, plan: Plan, link: Link, group: Group) -> None:
    assert plan.memory
    reader, by_rank = reader_of(plan.memory, plan, link), list[Entries]()

    def read() -> tuple[Any, Any]:
        saved = reader.read(templates=state.templates())
        by_rank.extend(msgspec.msgpack.decode(saved.pop(_BY_RANK), type=list[Entries]))
        with_buffers_of(by_rank[0], saved)
        return saved, state_of_rank(state, by_rank[plan.rank]) if plan.rank < len(by_rank) else None

    load_together(state, read, group)
    if plan.rank == 0:
        report_restored(state, plan, link, len(by_rank))
