"""Carries out the control core's effects for the coordinator. Only a Remove blocks its loop."""

import collections
from collections.abc import Callable

from ..control.committer import Committer
from ..control.core import ControlCore
from ..control.effects import Commit, Effect, FlushJournal, Send, Upload
from ..net.protocol import SendToRank
from .members import Member


class EffectRunner:
    def __init__(self, committer: Committer, wake: Callable[[], None]) -> None:
        self._committer, self._wake = committer, wake
        self._completed: collections.deque[tuple[Commit | FlushJournal, BaseException | None]]
        self._completed = collections.deque()

    def perform(self, effect: Effect[Member]) -> None:
        if isinstance(effect, Send):
            effect.rank.node.send(SendToRank(effect.rank.number, effect.message))
        elif isinstance(effect, Upload):
            effect.node.send(effect.order)
        else:
            self._committer.perform(effect, self._on_completed)

    def report_completed(self, core: ControlCore[Member]) -> None:
        while self._completed:
            core.completed(*self._completed.popleft())

    def _on_completed(self, effect: Commit | FlushJournal, error: BaseException | None) -> None:
        self._completed.append((effect, error))
        self._wake()
