"""Shares a terminal between passing lines and a progress bar that stays below them."""

import collections
import sys
import threading
import time
from typing import TextIO, cast

from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from .quantities import format_duration

_ERASE_LINE = "\r\x1b[2K"
_REDRAW_S = 0.1


class Terminal:
    def __init__(self) -> None:
        self._console = Console(stderr=True)
        self.interactive = sys.stderr.isatty()
        self._lock = threading.RLock()
        self._bar = ""
        self._bar_is_shown = False
        self._mid_line = False
        self._recent: collections.deque[tuple[float, int]] = collections.deque(maxlen=100)

    def write(self, text: str, to: TextIO | None = None) -> None:
        stream = cast(TextIO, to or sys.stderr)
        with self._lock:
            try:
                self._erase_bar()
                stream.write(text)
                stream.flush()
                if text and stream.isatty():
                    self._mid_line = not text.endswith("\n")
                self._draw_bar()
            except OSError:
                pass  # A closed terminal or pipe must not keep the run from saving.

    def show_progress(self, step: int, total: int, loss: float) -> None:
        now = time.monotonic()
        if not self._console.is_interactive or (self._recent and now - self._recent[-1][0] < _REDRAW_S):
            return
        if self._recent and step < self._recent[-1][1]:
            self._recent.clear()
        self._recent.append((now, step))
        label = f"step {step}/{total}  loss {loss:.4f}"
        since, first_step = self._recent[0]
        if step > first_step:
            rate = (step - first_step) / (now - since)
            label += f"  {rate:.3g} steps/s  ETA {format_duration(round(max(total - step, 0) / rate))}"
        row = Table.grid(padding=(0, 1))
        row.add_row(ProgressBar(total, step, width=20), Text(label, no_wrap=True, overflow="crop"))
        with self._lock, self._console.capture() as capture:
            self._console.print(row, width=self._console.width - 1)
        self._bar = capture.get().partition("\n")[0]
        self.write("")

    def hide_progress(self) -> None:
        self._bar = ""
        self.write("")

    def _erase_bar(self) -> None:
        if self._bar_is_shown:
            sys.stderr.write(_ERASE_LINE)
            sys.stderr.flush()
            self._bar_is_shown = False

    def _draw_bar(self) -> None:
        if self._bar and not self._mid_line:
            sys.stderr.write(self._bar)
            sys.stderr.flush()
            self._bar_is_shown = True
