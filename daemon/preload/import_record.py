"""What the ranks import until their first step, and what their script changes in between."""

import fcntl
import json
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, Literal, NamedTuple

from ...ops import memfd
from ...ops.ipc.rank_progress import Phase, RankProgress


class Entry(NamedTuple):
    pid: int
    kind: Literal["import", "path", "argv", "variable", "end"]
    # The module or the environment variable.
    name: str = ""
    # The new sys.path or sys.argv, or the variable's value, which is None if it was deleted.
    value: Any = None
    # For a variable: the module whose top level was running, and the line that made the change.
    module: str = ""
    file: str = ""
    line: int = 0


def has_stepped(progress: RankProgress) -> bool:
    return progress.is_warm or progress.phase is Phase.SCRIPT


class ImportRecord:
    """A file in memory, which processes share by forking."""

    def __init__(self) -> None:
        self._fd = memfd.create("outlast-imports")
        fcntl.fcntl(self._fd, fcntl.F_SETFL, os.O_APPEND)

    def append(self, entry: Entry) -> None:
        os.write(self._fd, json.dumps(entry, default=str).encode() + b"\n")

    def read(self, offset: int = 0) -> tuple[list[Entry], int]:
        """The entries from `offset` on, and the offset after them."""
        data = os.pread(self._fd, os.fstat(self._fd).st_size - offset, offset)
        whole = data[: data.rfind(b"\n") + 1]
        return [Entry(*json.loads(line)) for line in whole.splitlines()], offset + len(whole)

    def close(self) -> None:
        os.close(self._fd)


class ImportRecorder:
    """Runs in a rank, as an import finder that finds nothing."""

    def __init__(self, record: ImportRecord, progress: RankProgress) -> None:
        self._record, self._progress, self._pid = record, progress, os.getpid()
        self._last: dict[str, list[str]] = {}
        self._has_ended = False

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        # os.environ calls these two for each change.
        os.putenv, os.unsetenv = self._recording(os.putenv), self._recording(os.unsetenv)

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> None:
        if not (self._is_recording() and _is_importing(sys._getframe())):
            return
        for kind in ("path", "argv"):
            if (value := list(getattr(sys, kind))) != self._last.get(kind):
                self._last[kind] = value
                self._append(Entry(self._pid, kind, value=value))
        self._append(Entry(self._pid, "import", fullname))

    def _recording(self, change: Callable[..., None]) -> Callable[..., None]:
        def record_and_change(name: Any, *value: Any) -> None:
            change(name, *value)
            if self._is_recording():
                text = os.fsdecode(value[0]) if value else None
                self._append(Entry(self._pid, "variable", os.fsdecode(name), text, *_origin(sys._getframe())))

        return record_and_change

    def _is_recording(self) -> bool:
        self._has_ended = self._has_ended or has_stepped(self._progress) or os.getpid() != self._pid
        return not self._has_ended

    def _append(self, entry: Entry) -> None:
        try:
            self._record.append(entry)
        except OSError:
            self._has_ended = True


def _is_importing(frame: FrameType | None) -> bool:
    """False for `importlib.util.find_spec`, which asks the finders too."""
    while frame and frame.f_code.co_name != "_find_spec":
        frame = frame.f_back
    return bool(frame and frame.f_back and frame.f_back.f_globals is frame.f_globals)


def _origin(frame: FrameType) -> tuple[str, str, int]:
    while frame.f_back and frame.f_globals.get("__name__") in (__name__, "os", "collections.abc"):
        frame = frame.f_back
    file, line = frame.f_code.co_filename, frame.f_lineno
    while frame.f_back and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame.f_globals.get("__name__", ""), file, line
