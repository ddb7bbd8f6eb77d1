"""The data of a report, read from a run's storage."""

import contextlib
import json
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ...ops.schema.events import Event
from ...ops.schema.stored import Row
from ...ops.schema.tally import PHASES
from ...storage import Store
from ...storage.run.eventlog import read_events
from ...storage.run.history import read_history, step_of
from ...storage.run.status import status_of

_IDLE_FROM = ("waiting", "finished", "stopped", "preempted", "interrupted", "gave_up")
# A long run has very many of these, and the page shows none.
_NOT_SHOWN = ("checkpoint", "validated")


class Series:
    """A value by step, in 16 bytes a point."""

    def __init__(self) -> None:
        self.steps, self.values = array("d"), array("d")

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[tuple[float, float]]:
        return zip(self.steps, self.values, strict=True)

    def add(self, step: int, value: float | None) -> None:
        if value is not None:
            self.steps.append(step)
            self.values.append(value)


@dataclass
class HistorySummary:
    """What the page needs of the history, whose rows may be too many to keep."""

    loss: Series = field(default_factory=Series)
    validation_loss: Series = field(default_factory=Series)
    phase_s: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0))
    # The newest value of each of the script's training and validation metrics.
    last_figures: dict[str, float] = field(default_factory=dict)

    def add(self, row: Row) -> None:
        self.loss.add(step_of(row), row.get("loss"))
        self.validation_loss.add(step_of(row), row.get("validation/loss"))
        for phase in PHASES:
            self.phase_s[phase] += row.get(f"seconds/{phase}") or 0
        for name, value in row.items():
            if value is not None and name.startswith(("train/", "validation/")):
                self.last_figures[name] = value


@dataclass(frozen=True)
class ReportData:
    status: dict[str, Any]
    events: list[Event]
    history: HistorySummary
    settings: dict[str, dict[str, str]]

    def of_kind(self, *kinds: str) -> list[Event]:
        return [event for event in self.events if event["kind"] in kinds]

    def world_sizes(self) -> list[tuple[float, float]]:
        """A (time, world size) pair for each change of the world size."""
        changes: list[tuple[float, float]] = []
        for event in self.events:
            kind, time = event["kind"], event["time"]
            if kind == "resized":
                changes.append((time, event.get("world_size", 0)))
            elif kind == "started" and event.get("max_nodes", 1) == 1:
                changes.append((time, event.get("ranks", 1)))
            elif kind in _IDLE_FROM:
                changes.append((time, 0))
            elif "last_seen" in event:  # A coordinator died, and training stopped at its last heartbeat.
                changes.append((event["last_seen"], 0))
        changes.sort(key=lambda change: change[0])
        if changes and self.status["status"] == "running":
            changes.append((max(changes[-1][0], self.status["heartbeat_time"] or 0), changes[-1][1]))
        return changes


def report_data_of(store: Store) -> ReportData:
    status, history = status_of(store), HistorySummary()
    with contextlib.closing(read_history(store, status["phase"] - 1)) as rows:
        for row in rows:
            if status["status"] != "running" and step_of(row) > status["step"]:
                break  # Later rows are of steps that were rolled back, or never saved.
            history.add(row)
    events = [event for event in read_events(store) if event["kind"] not in _NOT_SHOWN]
    settings = {}
    with contextlib.suppress(ValueError, TypeError, AttributeError):
        stored = json.loads(store.read("settings.json") or b"{}")
        settings = {part: dict(values) for part, values in stored.items() if values}
    return ReportData(status, events, history, settings)
