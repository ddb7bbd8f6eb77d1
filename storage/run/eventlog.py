"""A run's events."""

from collections.abc import Iterator

import msgspec

from ...ops.schema.bounds import Count, Seconds
from ...ops.schema.events import Event
from ..backends.store import Store
from .segments import Segments, append_line, read_lines


class EventLog(Segments):
    def __init__(self, store: Store, term: int) -> None:
        super().__init__(store, "events", term, max_pending=10_000)


def append_event(store: Store, term: int, event: Event) -> None:
    """Adds one event to a run that has no live coordinator."""
    append_line(store, "events", term, event)


class _Required(msgspec.Struct):
    time: Seconds
    kind: str
    step: Count
    # Optional fields that `outlast report` does arithmetic on, so their types are checked too.
    seconds: Seconds = 0
    last_seen: Seconds = 0
    from_step: Count = 0
    world_size: Count = 0
    ranks: Count = 0


def read_events(store: Store) -> Iterator[Event]:
    """Yields the events, oldest first. A damaged line is replaced by a warning event."""
    last = _Required(0, "", 0)
    for key, number, line in read_lines(store, "events"):
        try:
            last = msgspec.json.decode(line, type=_Required)
            yield msgspec.json.decode(line)
        except (ValueError, RecursionError):
            message = f"line {number} of {store.url_of(key)} is damaged"
            yield {"time": last.time, "kind": "warning", "step": last.step, "message": message}
