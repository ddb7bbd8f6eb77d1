"""Loggers that each keep one history of a run, through restarts, rollbacks and changes of the main rank.

A history can be too long for memory, so they only iterate over it, some of them twice.
"""

import collections
import contextlib
import csv
import importlib
import importlib.util
import io
import itertools
import json
import os
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ...ops.errors import UsageError
from ...ops.schema.stored import Row
from ...storage.run.history import step_of

# wandb cannot be flushed, and buffers 32 KiB, which is a few hundred rows at most.
_WANDB_BUFFERED_ROWS = 1000


class Csv:
    """Writes one line per step. The file is rewritten whenever a rank becomes main."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).expanduser().absolute()
        self._file: BinaryIO | None = None
        self._columns: list[str] = []
        self._last: Row = {}
        self._last_starts_at = 0

    def open(self, run_id: str, settings: dict[str, str], history: Iterable[Row]) -> None:
        self.close()
        columns: Row = {"step": None}
        for row in history:
            columns |= row
        self._rewrite(history, list(columns))

    def write(self, row: Row) -> None:
        assert self._file
        if self._last.get("step") == row["step"]:
            row = self._last | row
            self._file.truncate(self._file.seek(self._last_starts_at))
        if row.keys() <= set(self._columns):
            return self._append(row)
        self._file.seek(0)
        with io.TextIOWrapper(self._file, "utf-8", errors="replace", newline="") as narrower:
            lines, columns = itertools.islice(csv.reader(narrower), 1, None), self._columns
            rows = (dict(zip(columns, line, strict=True)) for line in lines)
            self._rewrite(itertools.chain(rows, [row]), list(dict.fromkeys([*columns, *row])))

    def flush(self) -> None:
        if self._file:
            self._file.flush()

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

    def _rewrite(self, rows: Iterable[Any], columns: list[str]) -> None:
        self._columns, self._last = columns, {}
        self._path.parent.mkdir(parents=True, exist_ok=True)
        # A new file, so that a former main rank that was frozen cannot write into it when it wakes.
        staged = self._path.with_name(f".{uuid.uuid4().hex}.partial")
        self._file = staged.open("w+b")
        try:
            self._file.write(_line(self._columns))
            for row in rows:
                self._append(row)
            self.flush()
            staged.replace(self._path)
        finally:
            staged.unlink(missing_ok=True)

    def _append(self, row: Row) -> None:
        assert self._file
        self._last, self._last_starts_at = row, self._file.tell()
        self._file.write(_line([row.get(name) for name in self._columns]))


def _line(cells: list[Any]) -> bytes:
    csv.writer(text := io.StringIO()).writerow(cells)
    return text.getvalue().encode(errors="replace")


class _Bookmark:
    """Records the last row that was logged to a folder, so that a restart logs only the later ones."""

    def __init__(self, folder: Path, run_id: str, lag: int = 0) -> None:
        """The last `lag` rows may still be in a buffer, and lost with the process."""
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / f".outlast-{run_id}.json"
        self._rows: collections.deque[Row] = collections.deque(maxlen=lag + 1)

    def unwritten(self, history: Iterable[Row]) -> tuple[int, Iterator[Row]]:
        """The step from which the folder lacks the history, and the rows from there on."""
        mark = (0, None)
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError, OverflowError):
            stored = json.loads(self._path.read_text())
            mark = (int(stored["step"]), stored["loss"])
        first_new = after_last = 0
        for row in history:
            after_last = step_of(row) + 1
            if (row["step"], row.get("loss")) == mark:
                first_new = after_last
        if mark[0] >= after_last:
            return after_last, iter(())  # The run has been rolled back since.
        rows = (row for row in history if step_of(row) >= first_new)
        first = next(rows, None)
        return (step_of(first), itertools.chain([first], rows)) if first else (after_last, rows)

    def move_to(self, row: Row) -> None:
        if "loss" in row or "total_seconds" in row:
            self._rows.append(row)

    def save(self, is_all_written: bool = False) -> None:
        if self._rows and (is_all_written or len(self._rows) == self._rows.maxlen):
            row = self._rows[-1 if is_all_written else 0]
            self._path.write_text(json.dumps({"step": row["step"], "loss": row.get("loss")}))


class TensorBoard:
    """Needs the package tensorboard. Steps that were rolled back are purged from the view."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        _require("tensorboard")
        self._folder = Path(folder).expanduser().absolute()

    def open(self, run_id: str, settings: dict[str, str], history: Iterable[Row]) -> None:
        from torch.utils.tensorboard.writer import SummaryWriter

        self._new_summary = importlib.import_module("tensorboard.compat.proto.summary_pb2").Summary
        self._bookmark = _Bookmark(self._folder, run_id)
        first_new, rows = self._bookmark.unwritten(history)
        self._writer = SummaryWriter(self._folder, purge_step=first_new)
        for row in rows:
            self.write(row)

    def write(self, row: Row) -> None:
        # One event for the row. With one for each value, a long history takes many times as long.
        summary = self._new_summary()
        for name, value in row.items():
            if name != "step" and value is not None:
                summary.value.add(tag=name, simple_value=value)
        assert self._writer.file_writer
        self._writer.file_writer.add_summary(summary, step_of(row))
        self._bookmark.move_to(row)

    def flush(self) -> None:
        self._writer.flush()
        self._bookmark.save()

    def close(self) -> None:
        self.flush()
        self._writer.close()


class Wandb:
    """Needs the package wandb. `options` go to wandb.init, and the wandb run gets Outlast's run id."""

    def __init__(self, project: str | None = None, **options: Any) -> None:
        _require("wandb")
        self._options = {"project": project, **options}

    def open(self, run_id: str, settings: dict[str, str], history: Iterable[Row]) -> None:
        wandb, options = importlib.import_module("wandb"), self._options
        config = settings | dict(options.get("config") or {})
        self._run = wandb.init(**{"id": run_id, "resume": "allow", **options, "config": config})
        # Plot against our `step`, because wandb's own step cannot go back after a rollback.
        self._run.define_metric("*", step_metric="step")
        self._bookmark = _Bookmark(Path(self._run.dir).parents[1], run_id, _WANDB_BUFFERED_ROWS)
        # After a move to another machine, only the server knows how far the run has been logged.
        logged = self._run.summary.get("step", 0) if self._run.resumed else 0
        _, rows = self._bookmark.unwritten(history)
        for row in rows:
            if step_of(row) > logged:
                self.write(row)

    def write(self, row: Row) -> None:
        self._run.log({name: value for name, value in row.items() if value is not None})
        self._bookmark.move_to(row)

    def flush(self) -> None:
        self._bookmark.save()

    def close(self) -> None:
        self._run.finish()
        self._bookmark.save(is_all_written=True)


def _require(package: str) -> None:
    if not importlib.util.find_spec(package):
        raise UsageError(f"this logger needs the package {package}.\nInstall it with: pip install {package}")
