"""`outlast status`"""

import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from ...ops.quantities import format_duration, parse_duration
from ...storage import StorageError, Store, open_store
from ...storage.run.status import status_of
from ..common.parsing import Parser, one_line, print_json, typed

_ENDED = ("finished", "stopped", "failed", "interrupted")


def main(parser: Parser, argv: list[str]) -> int:
    parser.add_url(json_flag=True)
    parser.add_argument("-w", "--watch", action="store_true", help="keep it up to date until the run ends")
    parser.add_argument(
        "--interval",
        metavar="TIME",
        type=typed(parse_duration),
        default="2s",
        help="the time between two looks of --watch (default: 2s)",
    )
    options = parser.parse_args(argv)
    store = open_store(options.url)
    status = status_of(store)
    if not options.watch:
        print_json(status) if options.json else print(_text(status))
    elif options.json or not sys.stdout.isatty():
        show = print_json if options.json else lambda status: print(f"{_text(status)}\n")
        _print_changes(_watched(store, status, options.interval), show)
    else:
        _redraw(_watched(store, status, options.interval))
    return 0


def _watched(store: Store, status: dict[str, Any], interval_s: float) -> Iterator[dict[str, Any]]:
    """Yields the status until the run ends. It keeps polling through preemptions and storage errors."""
    yield status
    while status["status"] not in _ENDED:
        time.sleep(interval_s)
        try:
            status = status_of(store)
        except StorageError as error:
            status = status | {"error": str(error)}
        yield status


def _print_changes(statuses: Iterator[dict[str, Any]], show: Callable[[dict[str, Any]], None]) -> None:
    shown = None
    for status in statuses:
        if status != shown:
            shown = status
            show(status)
            sys.stdout.flush()


def _redraw(statuses: Iterator[dict[str, Any]]) -> None:
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False) as live:
        for status in statuses:
            live.update(Text(_text(status)), refresh=True)


def _text(status: dict[str, Any]) -> str:
    def indented(text: str) -> str:
        return f"\n{'':<12}".join(filter(None, map(one_line, text.split("\n"))))

    return "\n".join(f"{name:<12}{indented(text)}" for name, text in _rows(status))


def _rows(status: dict[str, Any]) -> list[tuple[str, str]]:
    def ago(moment: float) -> str:
        return format_duration(max(0, round(time.time() - moment)))

    state, beat = status["status"], status["heartbeat_time"]
    if status["silent"]:
        state = f"running, but its agent has been silent for {ago(beat)}"
    elif status["waiting"]:
        state = "running, but waiting for nodes"
    nodes = status["coordinator"] and (
        f"{status['nodes']} {'training' if state == 'running' else 'active'}, {status['spare_nodes']} spare; "
        f"coordinator {status['coordinator']}"
    )
    step = f"{status['step']}" + (f" of {status['total_steps']}" if status["total_steps"] else "")
    checkpoint = status["checkpoints_kept"] and (
        f"step {status['checkpoint_step']}, {ago(status['checkpoint_time'])} ago "
        f"({status['checkpoints_kept']} kept)"
    )
    split = status["splits"] and min(status["splits"], key=lambda split: split["micro_size"])
    rows = [
        ("run", f"{status['url']} ({status['run_id']})"),
        ("script", status["script"]),
        ("status", state),
        ("reason", status["reason"]),
        ("step", step + (f", loss {status['loss']:.4g}" if status["loss"] is not None else "")),
        ("weights", status["nan_step"] and f"NaN, first seen after step {status['nan_step']}"),
        ("ranks", status["world_size"]),
        ("nodes", nodes),
        ("checkpoint", checkpoint or "none"),
        ("faults", ", ".join(f"{count} {cause}" for cause, count in status["faults"].items()) or "none"),
        ("goodput", status["goodput"] is not None and _goodput(status)),
        ("skipped", status["skips"] and f"{len(status['skips'])} ranges of data"),
        ("micro-batch", split and f"cut to {split['micro_size']} from step {split['step']}"),
        ("out of date", status.get("error")),
    ]
    return [(name, str(text)) for name, text in rows if text]


def _goodput(status: dict[str, Any]) -> str:
    losses = sorted(status["lost_seconds"].items(), key=lambda loss: -loss[1])[:3]
    lost = ", ".join(f"{format_duration(seconds)} to {cause}" for cause, seconds in losses if seconds >= 0.05)
    return f"{status['goodput']:.1%}" + (f"; lost {lost}" if lost else "")
