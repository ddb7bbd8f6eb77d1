"""Logs on stderr: readable on a terminal, one JSON object a line otherwise."""

import logging
import os
import time
from typing import Any

import structlog

from ..schema.events import Event
from .terminal import Terminal

_PROGRESS_LINE_EVERY_S = 10
_LEVELS = {
    **dict.fromkeys(("gave_up", "refused", "storage_failed"), logging.ERROR),
    **dict.fromkeys(
        ("fault", "rollback", "skip", "split", "checkpoint_damaged", "save_delayed", "warning"),
        logging.WARNING,
    ),
    **dict.fromkeys(("node_refused", "node_shut_out", "straggler"), logging.WARNING),
}
# Fields that would clutter a terminal. `outlast events --json` shows them.
_NOT_ON_A_TERMINAL = ("time", "traceback", "stack")


class _TerminalLogger:
    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal

    def msg(self, line: str) -> None:
        self._terminal.say(line)

    info = warning = error = msg


class Log:
    """Leaves structlog's global configuration alone, because the user's script may have its own."""

    def __init__(self, never_block: bool = False) -> None:
        self.terminal = Terminal(never_block)
        self._last_progress_line = time.monotonic()
        processors: list[Any] = [structlog.processors.add_log_level]
        if self.terminal.interactive:
            colors = "NO_COLOR" not in os.environ
            processors += [
                structlog.processors.TimeStamper(fmt="%H:%M:%S", utc=False),
                structlog.dev.ConsoleRenderer(colors=colors, sort_keys=False, pad_event_to=12),
            ]
        else:
            processors += [structlog.processors.TimeStamper(fmt="iso"), structlog.processors.JSONRenderer()]
        self._logger = structlog.wrap_logger(
            _TerminalLogger(self.terminal),
            processors=processors,
            wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        )

    def event(self, event: Event) -> None:
        hidden = ("kind", *_NOT_ON_A_TERMINAL) if self.terminal.interactive else ()
        fields = {name: value for name, value in event.items() if name not in hidden}
        self._logger.log(_LEVELS.get(event["kind"], logging.INFO), event["kind"], **fields)

    def progress(self, step: int, total: int, loss: float) -> None:
        if self.terminal.interactive:
            self.terminal.show_progress(step, total, loss)
        elif time.monotonic() - self._last_progress_line >= _PROGRESS_LINE_EVERY_S:
            self._last_progress_line = time.monotonic()
            self._logger.info("progress", step=step, total_steps=total, loss=loss)
