"""Ends the run on a signal: save if there is something to save, and be gone within the grace period."""

import signal
from collections.abc import Callable

from ..ops.errors import ExitCode
from ..ops.quantities import format_duration
from ..storage.ledger import Ledger
from .coordinator import Coordinator
from .node import Node


class Signals:
    def __init__(self, numbers: tuple[signal.Signals, ...]) -> None:
        self.first: signal.Signals | None = None
        self.reason = ""
        self.is_insistent = False
        self.wake: Callable[[], None] = lambda: None
        for number in numbers:
            if not (number == signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN):  # nohup
                signal.signal(number, self._note)

    def preempt(self, reason: str) -> None:
        """A cloud's notice counts as SIGTERM."""
        self._stop(signal.SIGTERM, reason)

    def _note(self, number: int, _frame: object) -> None:
        self.is_insistent |= self.first is not None and number == signal.SIGINT
        self._stop(signal.Signals(number), f"the agent got {signal.Signals(number).name}")

    def _stop(self, number: signal.Signals, reason: str) -> None:
        if not self.first:
            self.reason, self.first = reason, number
        self.wake()


class Stopping:
    def __init__(
        self,
        signals: Signals,
        grace_s: float,
        node: Node,
        ledger: Ledger,
        coordinator: Coordinator,
        now: float,
    ) -> None:
        number = signals.first
        assert number
        self.exit_code = ExitCode.for_signal(number)
        self.deadline = now + grace_s
        self._grace_s = grace_s
        self._node, self._ledger, self._coordinator = node, ledger, coordinator
        step = coordinator.planner.step
        if self.exit_code == ExitCode.PREEMPTED:
            ledger.preempted(step, signals.reason)
        coordinator.stop(self.exit_code)
        ledger.emit("stopping", step, signal=number.name, grace_seconds=grace_s)
        for rank in node.ranks.values():
            if rank.is_written_off:
                node.kill(rank)
            elif not coordinator.is_in_loop(rank):
                rank.signal(number)

    def is_over(self, now: float, insistent: bool) -> bool:
        if self._node.is_empty and not self._coordinator.snapshots.upload:
            return True
        if insistent or now >= self.deadline:
            why = (
                "Ctrl-C came again"
                if insistent
                else f"{format_duration(self._grace_s)} (--shutdown-timeout) passed"
            )
            message = f"{why}, so the ranks are killed; the last checkpoint stands"
            self._ledger.emit("warning", self._coordinator.planner.step, message=message)
            return True
        if now >= self.deadline - self._grace_s / 2:
            for rank in self._coordinator.holding_up_the_stop():
                self._node.kill(rank)
                self._coordinator.lose(rank)
        return False
