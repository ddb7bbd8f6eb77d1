"""The data of a report, read from a run's storage."""

import contextlib
import json
from dataclasses import dataclass
from typing import Any

from ...ops.schema.events import Event
from ...ops.schema.stored import Row
from ...storage import Store
from ...storage.run.eventlog import read_events
from ...storage.run.history import read_history, step_of
from ...storage.run.status import status_of

_IDLE_FROM = ("waiting", "finished", "stopped", "preempted", "interrupted", "gave_up")


@dataclass(frozen=True)
class ReportData:
    status: dict[str, Any]
    events: list[Event]
    rows: list[Row]
    settings: dict[str, dict[str, str]]

    def of_kind(self, *kinds: str) -> list[Event]:
        return [event for event in self.events if event["kind"] in kinds]

    def series(self, name: str) -> list[tuple[float, float]]:
        return [(step_of(row), value) for row in self.rows if (value := row.get(name)) is not None]

    def last_figures(self) -> dict[str, float]:
        """The newest value of each of the script's training and validation metrics."""
        return {
            name: value
            for row in self.rows
            for name, value in row.items()
            if value is not None and name.startswith(("train/", "validation/"))
        }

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
    status, rows = status_of(store), read_history(store)
    if status["status"] != "running":  # Later rows are of steps that were rolled back, or never saved.
        rows = [row for row in rows if step_of(row) <= status["step"]]
    settings = {}
    with contextlib.suppress(ValueError, TypeError, AttributeError):
        stored = json.loads(store.read("settings.json") or b"{}")
        settings = {part: dict(values) for part, values in stored.items() if values}
    return ReportData(status, list(read_events(store)), rows, settings)
