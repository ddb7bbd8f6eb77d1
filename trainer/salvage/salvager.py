"""Copies an intact rank's state to its agent's memory before a restart, and loads it after one."""

import _thread
import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from ...ops.ipc.messages import Plan, RankEvent, Restored, Salvaged, SalvageDone
from ...storage.checkpoint import codec
from ...storage.checkpoint.manifest import Damaged
from ...storage.checkpoint.salvage import SalvageFile
from ...storage.run.weights import ABOUT
from ..checkpoint.transfer import receive_state, send_state
from ..distributed.group import Group
from ..runtime.link import Link
from ..state.state import State
from .own_state import Entries, state_of_rank, with_buffers_of
from .restart_point import RestartPoint

_HOLD_SIGNAL = signal.SIGRTMIN + 10
_BY_RANK = f"{ABOUT}-ranks"
# An update that takes this many times as long as the last one is stuck.
_UPDATE_MARGIN = 3
_LEAST_UPDATE_WAIT_S = 0.25


class SalvageLost(Exception):
    """No rank could read the salvaged state. Every rank raises this."""


class Salvager:
    def __init__(self, state: State, points: RestartPoint, link: Link, fd: int) -> None:
        # The plan under which the restart point was made.
        self.plan: Plan | None = None
        self._state, self._points, self._link = state, points, link
        self._file = SalvageFile(fd, link.progress.show_alive)
        self._lock = threading.Lock()
        self._is_wanted = self._is_done = False
        label = self._file.label()
        self.offer = label if label and label.phase == link.phase else None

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
        if self._is_wanted and self._points.point:
            threading.Event().wait()

    def salvage(self) -> None:
        with self._lock:
            self._salvage_once()

    def release(self) -> None:
        """Frees the memory, once a step has been done from it or from another source."""
        if self.offer:
            self.offer = None
            with self._file.locked():
                if (
                    (label := self._file.label())
                    and self.plan
                    and label.position.made_in < _made_in(self.plan)
                ):
                    self._file.clear()

    def load(self, plan: Plan, group: Group) -> None:
        """Each rank reads its node's copy. The first that has one sends it to those that have none."""
        stored, problem = None, ""
        if self.offer and self.offer.position == plan.position:
            try:
                stored = self._file.read()
            except Damaged as error:
                self.offer, problem = None, str(error)
        has_copy, problems = zip(*group.gather((stored is not None, problem), tuple[bool, str]), strict=True)
        if max(problems) and plan.rank == 0:
            message = f"passing over a damaged copy of step {plan.position.step} in memory: {max(problems)}"
            self._link.send(RankEvent("warning", plan.position.step, {"message": message}))
        if True not in has_copy:
            raise SalvageLost
        saved: Any = None
        if stored and not all(has_copy) and plan.rank == has_copy.index(True):
            send_state(group, *stored)
        elif not all(has_copy):
            saved = receive_state(group, has_copy.index(True), keep=not stored)
        if stored:
            saved = codec.decode(stored[0], stored[1].__getitem__)
        by_rank = msgspec.msgpack.decode(saved.pop(_BY_RANK), type=list[Entries])
        with_buffers_of(by_rank[0], saved)
        own = state_of_rank(self._state, by_rank[plan.rank]) if plan.rank < len(by_rank) else None
        self._state.load(saved, own)
        if plan.rank == 0:
            self._link.send(Restored(plan.position.step, 0))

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
            self._salvage_once()

    def _salvage_once(self) -> None:
        problem = ""
        try:
            if not self._is_done:
                self._is_done = True
                with self._file.locked():
                    self._copy()
        except Exception as error:  # A checkpoint is still there, so nothing may fail for this.
            problem = str(error) if isinstance(error, MemoryError) else repr(error)
        self._link.send(SalvageDone(problem))

    def _copy(self) -> None:
        points, plan, there = self._points, self.plan, self._file.label()
        if not (plan and (point := points.point) and point.by_rank is not None):
            return
        position = point.position
        if there and (there.position.made_in, there.position.step) >= (position.made_in, position.step):
            return
        if not points.put_back():
            return
        self._before_copy(position.step)
        tree, tensors = self._state.encode(**{_BY_RANK: msgspec.msgpack.encode(point.by_rank)})
        if not self._state.poisoned(tensors):
            label = Salvaged(position=position, phase=self._link.phase, skips=plan.skips, splits=plan.splits)
            self._file.write(label, tree, tensors, lambda: points.point is point and points.is_put_back())


def _made_in(plan: Plan) -> tuple[int, int]:
    return plan.term, plan.generation
