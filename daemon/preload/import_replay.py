"""Repeats a rank's imports while it makes them, with the path, arguments and environment that it had."""

import ast
import collections
import contextlib
import functools
import importlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from ..settings import Command
from .import_checks import ARGV, ImportChecker
from .import_record import Entry, ImportRecord
from .process_state import try_fork

# With this set, torch.cuda.is_available() does not initialize CUDA.
NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
_POLL_S = 0.02


def replay_imports(
    record: ImportRecord, pid: int, environment: dict[str, str], command: Command, checker: ImportChecker
) -> None:
    """Follows the rank `pid` to the record's end. Of its settings, only those that modules made are kept."""
    own_environment, own_path, own_argv = dict(os.environ), list(sys.path), list(sys.argv)
    os.environ.update(environment, **{NVML_CHECK: "1"})
    # This opens the driver's files, for which the first module to ask would be blamed.
    sys.modules["torch"].cuda.is_available()
    entries = []
    for entry in _follow(record):
        entries.append(entry)
        if entry.pid != pid:
            continue
        if entry.kind == "import":
            path = list(sys.path)
            checker.load(entry.name)
            own_path += [each for each in sys.path if each not in path and each not in own_path]
        elif entry.kind == "variable":
            _set_variables({entry.name: entry.value})
        else:
            getattr(sys, entry.kind)[:] = entry.value
    _compare_with_ranks(entries, command, checker)
    sys.path[:], sys.argv[:] = own_path, own_argv
    importlib.invalidate_caches()  # A folder that is missing now may be there at the next start.
    _set_variables(dict.fromkeys(os.environ) | own_environment | checker.values)
    if checker.is_clean and not try_fork():
        raise RuntimeError("CUDA has been started")


def _follow(record: ImportRecord) -> Iterator[Entry]:
    offset = 0
    while True:
        entries, offset = record.read(offset)
        for entry in entries:
            if entry.kind == "end":
                return
            yield entry
        if not entries:
            time.sleep(_POLL_S)


def _set_variables(values: dict[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _compare_with_ranks(entries: list[Entry], command: Command, checker: ImportChecker) -> None:
    """Leaves out each module that may turn out differently in another rank, or at another start."""
    # By rank, the variables that its script has set so far, and whether each is set to a constant.
    changed: dict[int, dict[str, bool]] = collections.defaultdict(dict)
    imported = set()
    for entry in entries:
        variables = changed[entry.pid]
        if entry.kind == "variable" and entry.module not in checker.loaded:
            variables[entry.name] = entry.line in _lines_with_constants(entry.file)
        elif entry.kind == "argv":
            variables[ARGV] = tuple(entry.value[1:]) == command.arguments
        elif entry.kind == "import":
            imported.add(entry.name)
            if read := {name for name in checker.reads[entry.name] if not variables.get(name, True)}:
                checker.leave_out(entry.name, f"reads {min(read)}, which may differ between starts")
            elif written := checker.writes[entry.name] & variables.keys():
                checker.leave_out(entry.name, f"sets {min(written)}, which the script sets too")
    for name, spec in checker.loaded.items():
        # The script may have blocked it, or put a stand-in in sys.modules.
        if spec.has_location and name not in imported:
            checker.leave_out(name, "was not imported by the ranks")


@functools.cache
def _lines_with_constants(file: str) -> set[int]:
    """The lines of statements such as `os.environ["A"] = "b"` that are under no condition."""
    lines = set()
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        for statement in ast.parse(Path(file).read_bytes()).body:
            span = set(range(statement.lineno, (statement.end_lineno or 0) + 1))
            match statement:
                case ast.Assign(
                    targets=[ast.Subscript(slice=ast.Constant())], value=ast.Constant()
                ) | ast.Expr(ast.Call(ast.Attribute(attr="setdefault"), [ast.Constant(), ast.Constant()])):
                    lines |= span
    return lines
