"""Where a rank's stdout and stderr go: to log files, to the console, or to both."""

import contextlib
import os
import select
import tempfile
import termios
import threading
import tty
from collections.abc import Callable, Iterator
from pathlib import Path
from string import Template
from typing import BinaryIO

from ...ops.errors import UsageError
from ...ops.telemetry.console_writer import is_file
from ...ops.telemetry.terminal import STDERR, STDOUT, Terminal
from ..settings import OutputSettings

_PREFIX_VARIABLE = "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"
_POLL_S = 0.05
_CHUNK_BYTES = 64 * 1024


class Output:
    def __init__(
        self, settings: OutputSettings, role: str, terminal: Terminal, is_stopping: Callable[[], bool]
    ) -> None:
        self._is_stopping = is_stopping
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
        stdout = self._open(STDOUT, local_rank, rank, attempt)
        if self._terminal.stdout_is_stderr and not self.folder:
            return [stdout, os.dup(stdout)]  # One relay keeps the two in order.
        return [stdout, self._open(STDERR, local_rank, rank, attempt)]

    def folder_of(self, local_rank: int, attempt: int) -> Path | None:
        if self.folder is None:
            return None
        folder = self.folder / f"attempt_{attempt}" / str(local_rank)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def drain(self, give_up: Callable[[], bool]) -> None:
        """Once the ranks are gone, waits until their remaining output has been written to the console."""
        for relay in self._relays:
            while relay.is_alive() and not give_up():
                relay.join(_POLL_S)
        for stream in (STDOUT, STDERR):
            while not self._terminal.outlet(stream).wait_until_empty(_POLL_S) and not give_up():
                pass

    def _open(self, stream: int, local_rank: int, rank: int, attempt: int) -> int:
        settings = self._settings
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
            return self._relay(os.pipe(), stream, log, os.fsencode(prefix))
        if not shown:
            return os.open(os.devnull, os.O_WRONLY)
        if is_file(stream):
            return os.dup(stream)
        # Relay a pipe or terminal: its reader may close it, and the script's next print would raise.
        if not os.isatty(stream):
            return self._relay(os.pipe(), stream)
        ours, theirs = os.openpty()  # So that the script still shows its colours.
        tty.setraw(theirs)
        with contextlib.suppress(termios.error):
            termios.tcsetwinsize(theirs, termios.tcgetwinsize(stream))
        return self._relay((ours, theirs), stream)

    def _relay(
        self, ends: tuple[int, int], stream: int, log: BinaryIO | None = None, prefix: bytes = b""
    ) -> int:
        def relay() -> None:
            at_line_start = True
            with open(ends[0], "rb", 0) as source, log or contextlib.nullcontext():
                for data in _whole_lines(source):
                    if log:
                        with contextlib.suppress(OSError):  # A full log disk must not block the rank.
                            log.write(data)
                    lines = []
                    for line in data.splitlines(keepends=True):
                        lines.append(prefix * at_line_start + line)
                        at_line_start = line.endswith(b"\n")
                    # Wait for a slow reader, except while stopping: the rank must be able to save.
                    while not self._is_stopping() and not self._terminal.outlet(stream).wait_for_room(
                        _POLL_S
                    ):
                        pass
                    self._terminal.write(b"".join(lines), stream)

        thread = threading.Thread(target=relay, name="outlast-output", daemon=True)
        thread.start()
        self._relays = [*filter(threading.Thread.is_alive, self._relays), thread]
        return ends[1]


def _whole_lines(source: BinaryIO) -> Iterator[bytes]:
    """Holds back an unfinished line for a moment, so that another rank's does not land inside it."""
    poller, held = select.poll(), b""
    poller.register(source, select.POLLIN)
    with contextlib.suppress(OSError):  # A pseudo-terminal raises OSError instead of returning EOF.
        while data := source.read(_CHUNK_BYTES):
            held += data
            end = max(held.rfind(b"\n"), held.rfind(b"\r")) + 1
            if end < len(held) and (len(held) - end > _CHUNK_BYTES or not poller.poll(1000 * _POLL_S)):
                end = len(held)
            if end:
                yield held[:end]
            held = held[end:]
    if held:
        yield held
