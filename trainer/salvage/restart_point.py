"""The last position to which a rank can turn its state back without reading anything.

A rank is intact from the end of one step to the next update. In doubt, it is not.
"""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ...ops.ipc.messages import Position
from ..checkpoint.staging import on_stream
from ..common.devices import copy_stream
from ..distributed.group import Group
from ..state.state import State
from .early_state import EarlyState, TooLarge
from .own_state import Entries, OwnState
from .peers import Peers


@dataclass
class Point:
    position: Position
    own: Entries | None
    extras: Entries
    # Every rank's own state at this position. None while some of it is not known.
    by_rank: list[Entries] | None = None


class RestartPoint:
    """With `is_shared`, the ranks also keep each other's own state, so that any one can restore them all."""

    def __init__(
        self, state: State, device: torch.device, is_shared: bool, warn: Callable[[str], None]
    ) -> None:
        self.point: Point | None = None
        # When the last update began, and how long it took until the rank was intact again.
        self.dropped_at, self.update_s = 0.0, 1.0
        self._early, self._own, self._warn = EarlyState(state, device), OwnState(state), warn
        self._is_sent = is_shared and state.differs_by_rank
        self._device, self._is_on_cpu = device, device.type != "cuda"
        # On a GPU, it comes after all the work that has made the point.
        self._kept_event: Any = None
        self._is_kept = True
        self._wants_extra: bool | None = None

    def start(self, position: Position, group: Group) -> None:
        """Call it on all ranks before the first step of each plan."""
        self._early.start()
        self._own.start()
        self._peers = Peers(group)
        self._at_last_exchange: Entries | None = None
        self.keep(position)
        self.exchange_extra()

    def drop(self) -> None:
        if self.point:
            self.point, self.dropped_at = None, time.monotonic()

    def keep(self, position: Position) -> None:
        """Call it when a step has changed all that it will."""
        self.point = None
        try:
            has_changed = self._is_kept and self._early.keep()
        except TooLarge as error:
            has_changed = self._is_kept = False
            self._warn(str(error))
        own = self._read_own(has_changed)
        if self._at_last_exchange is not None:
            self._wants_extra = self._wants_extra or own != self._at_last_exchange
        self._at_last_exchange = self._at_last_exchange or own
        point = Point(position, own, own or self._own.read_extras())
        # If this rank's state has not changed since the last exchange, then neither has its peers'.
        if not self._is_sent or own == self._peers.sent:
            self._complete(point)
        if self.dropped_at:
            self.update_s, self.dropped_at = time.monotonic() - self.dropped_at, 0.0
        if not self._is_on_cpu:
            self._kept_event = torch.cuda.current_stream(self._device).record_event()
        self.point = point if self._is_kept else None

    def before_update(self) -> None:
        """Keeps the host from queuing an update behind a stuck pass, where an abort would feed it garbage."""
        if not self._is_on_cpu:
            torch.cuda.current_stream(self._device).synchronize()

    def beside_training(self) -> contextlib.AbstractContextManager[Any]:
        """For copying the point's state while the training stream is stuck in a collective."""
        if not self._kept_event:
            return contextlib.nullcontext()
        stream = copy_stream(self._device)
        stream.wait_event(self._kept_event)
        return on_stream(stream)

    def exchange(self, value: Any, kind: Any, is_after_keep: bool) -> list[Any]:
        """All-gathers `value`, once in each step."""
        point = self.point if is_after_keep else None
        own = point.own if point else self._read_own(self._early.modules.may_have_changed())
        # On a GPU, the extra exchange also proves that no peer has aborted the step's collectives.
        wants_extra = self._is_sent and (
            self._wants_extra is not False or (is_after_keep and not self._is_on_cpu)
        )
        values = self._peers.exchange(own, value, kind, wants_extra)
        self._at_last_exchange = own
        if point:
            self._complete(point)
        return values

    def exchange_extra(self, is_after_keep: bool = True) -> None:
        """Call it on the other side of the update from `exchange`. Most jobs then exchange nothing."""
        if not (self._is_sent and self._peers.has_extra_exchange):
            return
        point = self.point if is_after_keep else None
        self._peers.exchange_extra(
            point.own if point else self._read_own(self._early.modules.may_have_changed())
        )
        if point:
            self._complete(point)

    def is_intact(self, thorough: bool = True) -> bool:
        return self.point is not None and self._early.is_intact(thorough)

    def is_put_back(self) -> bool:
        return self.is_intact() and self._early.modules.has_remembered_buffers()

    def put_back(self) -> Point | None:
        """Turns the state back to the point. None if the rank is not intact."""
        if not (self.is_intact() and (point := self.point)):
            return None
        self._early.put_back()
        self._own.put_back_extras(point.extras)
        return point

    def _read_own(self, attributes_changed: bool) -> Entries | None:
        if not self._is_sent:
            return {}
        try:
            return self._own.read(attributes_changed) if self._own.is_small else None
        except TooLarge as error:
            self._warn(str(error))
            return None

    def _complete(self, point: Point) -> None:
        by_rank = self._peers.by_rank
        if None not in by_rank:
            point.by_rank = [each for each in by_rank if each is not None]
