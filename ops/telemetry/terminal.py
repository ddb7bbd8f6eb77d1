"""Shares the console between the ranks' output, the log, and a progress bar that stays below them."""

import collections
import contextlib
import io
import os
import shutil
import sys
import threading
import time

from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ..quantities import format_duration
from .console_writer import ConsoleWriter, is_file, is_mid_line

STDOUT, STDERR = 1, 2
_ERASE_LINE = b"\r\x1b[2K"
_REDRAW_S = 0.1


class Terminal:
    def __init__(self, never_block: bool = False) -> None:
        self._writers = {
            fd: ConsoleWriter(fd, queued=never_block and not is_file(fd)) for fd in (STDOUT, STDERR)
        }
        self.interactive = os.isatty(STDERR)
        self.stdout_is_stderr = False
        with contextlib.suppress(OSError):
            self.stdout_is_stderr = os.path.sameopenfile(STDOUT, STDERR)
        self._lock = threading.Lock()
        self._bar = b""
        self._bar_is_shown = False
        self._mid_line = False
        self._recent: collections.deque[tuple[float, int]] = collections.deque(maxlen=100)

    def outlet(self, stream: int) -> ConsoleWriter:
        return self._writers[STDERR if self.stdout_is_stderr else stream]

    def say(self, line: str, stream: int = STDERR) -> None:
        """Prints on a new line, even if a rank has left one unfinished."""
        self.write(f"{line}\n".encode(errors="replace"), stream, fresh_line=True)

    def write(self, data: bytes, stream: int = STDERR, fresh_line: bool = False) -> None:
        outlet = self.outlet(stream)
        if outlet is not self._writers[STDERR]:
            return outlet.put(data)
        with self._lock:
            if fresh_line and is_file(STDERR):  # Ranks write to a file directly.
                self._mid_line = is_mid_line(STDERR)
            before = _ERASE_LINE if self._bar_is_shown else b"\n" if fresh_line and self._mid_line else b""
            if data:
                self._mid_line = not data.endswith(b"\n")
            self._bar_is_shown = bool(self._bar) and not self._mid_line
            outlet.put(before + data + (self._bar if self._bar_is_shown else b""))

    def show_progress(self, step: int, total: int, loss: float) -> None:
        now = time.monotonic()
        if not self.interactive or os.environ.get("TERM") == "dumb":
            return
        if self._recent and now - self._recent[-1][0] < _REDRAW_S:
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
        drawn = io.StringIO()
        Console(file=drawn, force_terminal=True, width=shutil.get_terminal_size().columns - 1).print(row)
        self._bar = drawn.getvalue().partition("\n")[0].encode(sys.stderr.encoding, errors="replace")
        self.write(b"")

    def hide_progress(self) -> None:
        self._bar = b""
        self.write(b"")
