"""Takes this node out of the job on a signal: it finishes the step and exits within the grace period."""

import signal
from collections.abc import Callable

from ...ops import system
from ...ops.errors import ExitCode
from ...ops.ipc.messages import Regroup
from ...ops.quantities import format_duration
from ...ops.signals import handle_signals
from ..health.reporter import Reporter
from ..net.protocol import Leaving
from ..workers.node import Node

# The part of the grace period reserved for the last writes and for closing connections.
_CLOSING_S = 3


class Signals:
    def __init__(self, numbers: tuple[signal.Signals, ...]) -> None:
        self.first: signal.Signals | None = None
        self.reason = ""
        self.is_forced = False
        self.wake: Callable[[], None] = lambda: None
        handle_signals(numbers, self._on_signal)

    def preempt(self, reason: str) -> None:
        """A cloud's notice counts as SIGTERM."""
        self._stop(signal.SIGTERM, reason)

    def sleep_or_exit(self, seconds: float) -> None:
        """For an agent that has not opened its run yet, and so has nothing to save."""
        system.sleep(0 if self.first else seconds)
        if self.first:
            raise SystemExit(ExitCode.for_signal(self.first))

    def _on_signal(self, number: int, _frame: object) -> None:
        self.is_forced |= self.first is not None and number == signal.SIGINT
        self._stop(signal.Signals(number), f"the agent got {signal.Signals(number).name}")

    def _stop(self, number: signal.Signals, reason: str) -> None:
        if not self.first:
            self.reason, self.first = reason, number
        self.wake()


class Stopping:
    def __init__(self, signals: Signals, grace_s: float, node: Node, reporter: Reporter) -> None:
        number = signals.first
        assert number
        self.exit_code = ExitCode.for_signal(number)
        self.deadline = system.now() + grace_s
        self._signals, self._grace_s, self._node, self._reporter = signals, grace_s, node, reporter
        self._step = max((rank.progress.step for rank in node.active if rank.hello), default=-1)
        self._was_done = all(rank.exit_code == 0 for rank in node.ranks.values())
        self._has_reported = False
        for rank in node.ranks.values():
            if rank.is_exit_expected:
                node.kill(rank)
            elif not rank.hello:
                rank.signal(number)
            elif not rank.ready:
                rank.send(Regroup(self._step, self.exit_code))
        reporter.note("stopping", signal=number.name, grace_seconds=grace_s)

    def leaving_message(self) -> Leaving:
        is_repeat, self._has_reported = self._has_reported, True
        return Leaving(
            exit_code=self.exit_code,
            reason=self._signals.reason,
            step=self._step,
            wait_s=self.deadline - self._grace_s / 2 - system.now(),
            was_done=self._was_done,
            is_repeat=is_repeat,
        )

    def halt(self) -> None:
        """Kills the ranks in a loop, which will get no further plan. The others keep their grace period."""
        for rank in self._node.active:
            if rank.hello:
                self._node.kill(rank)

    def is_over(self, now: float, may_leave: Callable[[], bool]) -> bool:
        if self._node.is_empty and may_leave():
            return True
        if self._signals.is_forced:
            why = "Ctrl-C came again"
        elif now >= self.deadline - min(_CLOSING_S, self._grace_s / 4):
            why = f"{format_duration(self._grace_s)} (--shutdown-timeout) is running out"
        else:
            return False
        cost = "this node no longer waits for storage" if self._node.is_empty else "the ranks are killed"
        self._reporter.warn(f"{why}, so {cost}; the last checkpoint stands")
        return True
