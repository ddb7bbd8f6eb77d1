"""Installs signal handlers."""

import signal
from collections.abc import Callable, Iterable


def handle_signals(numbers: Iterable[signal.Signals], handler: Callable[[int, object], None]) -> None:
    """Leaves SIGHUP ignored under `nohup`."""
    for number in numbers:
        if not (number == signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN):
            signal.signal(number, handler)
