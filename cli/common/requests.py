"""Sends a `save`, `stop` or `rollback` request to the coordinator, or edits the journal if there is none."""

import argparse
import contextlib
import sys
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from ...ops import system
from ...ops.errors import OutlastError, UsageError
from ...ops.quantities import format_duration, parse_duration
from ...ops.schema.events import Event
from ...storage import Journal, StorageError, Store
from ...storage.run.eventlog import append_event
from ...storage.run.heartbeat import EXPIRY_S, HeartbeatMonitor
from ...storage.run.journal import Deposed
from ...storage.run.record import Answer, RunRecord, with_answer
from ...storage.run.requests import Request, post, withdraw
from .parsing import Parser, typed

_POLL_EVERY_S = 0.25

# The new record and its events, for a request applied without a coordinator. None if nothing changes.
Edit = tuple[RunRecord, list[Event]] | None


class Liveness(Enum):
    """What is known of a run's coordinator."""

    ALIVE = auto()
    GONE = auto()
    # Its heartbeat has stopped: it is dead, frozen, or still training but unable to write to storage.
    SILENT = auto()


def parse(parser: Parser, argv: list[str]) -> argparse.Namespace:
    parser.add_url(json_flag=True)
    parser.add_argument(
        "--timeout",
        metavar="TIME",
        type=typed(parse_duration),
        default="10m",
        help="how long to wait for the run (default: 10m)",
    )
    return parser.parse_args(argv)


def ask(
    store: Store, request: Request, edit: Callable[[RunRecord], Edit], timeout_s: float
) -> tuple[RunRecord, Liveness]:
    """Returns the record once the request is carried out, by the run's coordinator or else by `edit`."""
    deadline, monitor = system.now() + timeout_s, HeartbeatMonitor(store)
    asked_term: int | None = None
    try:
        while system.now() < deadline:
            journal = Journal(store)
            record = journal.read_existing()
            if answer := record.answers.get(request.id):
                if answer.refusal:
                    raise UsageError(answer.refusal)
                return record, Liveness.ALIVE
            if (liveness := _liveness_of(record, monitor)) is not Liveness.ALIVE:
                with contextlib.suppress(Deposed):
                    return _edited(store, journal, record, request, edit), liveness
            elif asked_term != record.term:
                post(store, asked_term := record.term, request)
            system.sleep(_POLL_EVERY_S)
    finally:
        if asked_term is not None:
            with contextlib.suppress(StorageError):
                withdraw(store, asked_term, request)
    raise OutlastError(
        f"the run at {store.url} has not answered within {format_duration(timeout_s)} (--timeout).\n"
        "If it has read the request, it may still carry it out. Follow it with: outlast status --watch"
    )


def warn_if_silent(liveness: Liveness) -> None:
    if liveness is Liveness.SILENT:
        print(
            "warning: the run's agents were silent, so this was written to its journal without them. "
            "If any are alive, their unsaved steps are lost.",
            file=sys.stderr,
        )


def new_request(action: Any, step: int = 0) -> Request:
    return Request(system.unique_id()[:12], action, step)


def saved_step(record: RunRecord) -> int | None:
    return record.checkpoints[-1].step if record.checkpoints else None


def _edited(
    store: Store, journal: Journal, record: RunRecord, request: Request, edit: Callable[[RunRecord], Edit]
) -> RunRecord:
    if not (result := edit(record)):
        return record
    record, events = result
    # Like any entry, this one fences off a coordinator that was only frozen.
    journal.append(record := with_answer(record, request.id, Answer(events[-1]["step"])))
    for event in events:
        append_event(store, record.term, event)
    return record


def _liveness_of(record: RunRecord, monitor: HeartbeatMonitor) -> Liveness:
    if record.status != "running":
        return Liveness.GONE
    monitor.read(record.term)
    if record.is_alone and monitor.has_exited:
        return Liveness.GONE
    # Allow time for an election, because other nodes may be alive and have unsaved steps.
    election_s = 0 if record.is_alone else monitor.heartbeat.timeout_s if monitor.heartbeat else EXPIRY_S
    return Liveness.SILENT if monitor.silent_s > EXPIRY_S + election_s else Liveness.ALIVE
