"""Where a rank's stdout and stderr go: straight through, to log files, or above the progress bar."""

import codecs
import contextlib
import os
import sys
import tempfile
import termios
import threading
import tty
from pathlib import Path
from string import Template
from typing import BinaryIO, TextIO

from ..ops.errors import UsageError
from ..ops.terminal import Terminal
from .settings import STDERR, STDOUT, OutputSettings

_PREFIX_VARIABLE = "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"


class Output:
    def __init__(self, settings: OutputSettings, role: str, terminal: Terminal) -> None:
        self._settings, self._role, self._terminal = settings, role, terminal
        self._relays: list[threading.Thread] = []
        self.folder: Path | None = None
        if settings.log_dir or any((*settings.redirects.values(), *settings.tee.values())):
            try:
                if settings.log_dir:
                    settings.log_dir.mkdir(parents=True, exist_ok=True)
                self.folder = Path(tempfile.mkdtemp(prefix="outlast_", dir=settings.log_dir)).resolve()
            except OSError as error:
                raise UsageError(f"cannot write to --log-dir {settings.log_dir}: {error.strerror}.") from None

    def open(self, local_rank: int, rank: int, attempt: int) -> list[int]:
        """Descriptors for the rank's stdout and stderr, which the caller closes."""
        return [self._open(stream, local_rank, rank, attempt) for stream in (STDOUT, STDERR)]

    def folder_of(self, local_rank: int, attempt: int) -> Path | None:
        if self.folder is None:
            return None
        folder = self.folder / f"attempt_{attempt}" / str(local_rank)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def drain(self) -> None:
        """Call once the ranks are gone, so that nothing of theirs is printed after our last word."""
        for relay in self._relays:
            relay.join(timeout=2)

    def _open(self, stream: int, local_rank: int, rank: int, attempt: int) -> int:
        settings = self._settings
        console = sys.stdout if stream == STDOUT else sys.stderr
        shown = settings.shown_ranks is None or local_rank in settings.shown_ranks
        teed = settings.tee.get(local_rank, 0) & stream
        if teed or settings.redirects.get(local_rank, 0) & stream:
            folder = self.folder_of(local_rank, attempt)
            assert folder
            log = (folder / ("stdout.log" if stream == STDOUT else "stderr.log")).open("ab", buffering=0)
            if not (teed and shown):
                with log:
                    return os.dup(log.fileno())
            template = Template(os.environ.get(_PREFIX_VARIABLE, "[${role_name}${local_rank}]:"))
            prefix = template.safe_substitute(role_name=self._role, rank=rank, local_rank=local_rank)
            return self._relay(os.pipe(), console, log, prefix)
        if not shown:
            return os.open(os.devnull, os.O_WRONLY)
        if not (self._terminal.interactive and console.isatty()):
            return os.dup(stream)
        # A terminal of its own, so that the script still shows its colours.
        ours, theirs = os.openpty()
        tty.setraw(theirs)
        termios.tcsetwinsize(theirs, termios.tcgetwinsize(stream))
        return self._relay((ours, theirs), console, None, "")

    def _relay(self, ends: tuple[int, int], console: TextIO, log: BinaryIO | None, prefix: str) -> int:
        def relay() -> None:
            decoder = codecs.getincrementaldecoder("utf-8")("replace")
            at_line_start = True
            # A pseudo-terminal reports its end as an error.
            with (
                open(ends[0], "rb", 0) as source,
                log or contextlib.nullcontext(),
                contextlib.suppress(OSError),
            ):
                while data := source.read(1 << 16):
                    if log:
                        with contextlib.suppress(OSError):  # A full log disk must not block the rank.
                            log.write(data)
                    text = ""
                    for line in decoder.decode(data).splitlines(keepends=True):
                        text += prefix * at_line_start + line
                        at_line_start = line.endswith("\n")
                    self._terminal.write(text, console)

        thread = threading.Thread(target=relay, name="outlast-output", daemon=True)
        thread.start()
        self._relays = [*filter(threading.Thread.is_alive, self._relays), thread]
        return ends[1]
