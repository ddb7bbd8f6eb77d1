"""Renders the report's template. Jinja escapes every value, and the page may not fetch or run anything."""

import time
from pathlib import Path
from typing import Any

import jinja2

from ...ops.quantities import format_duration
from . import charts
from .report_data import ReportData

_MOST_LISTED = 200
_MOST_MARKS = 1000
_LISTED = ("fault", "rollback", "skip", "split", "node_shut_out", "checkpoint_damaged", "storage_failed")


def page_of(report: ReportData) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"duration": _duration, "utc": _utc}
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    run, listed = report.status, report.of_kind(*_LISTED)
    lost = dict(sorted(run["lost_seconds"].items(), key=lambda loss: -loss[1]))
    return environment.from_string(template).render(
        box=charts,
        name=run["url"].rpartition("/")[2],
        run=run,
        now=time.time(),
        loss=_loss(report),
        sizes=_sizes(report),
        faults=report.of_kind("fault")[-_MOST_MARKS:],
        rollbacks=report.of_kind("rollback")[-_MOST_MARKS:],
        recoveries=sorted(event.get("seconds", 0) for event in report.of_kind("recovered")),
        spent=_shares({"useful": run["useful_seconds"], **lost}),
        phases=_shares(report.history.phase_s),
        figures=report.history.last_figures,
        listed=listed[-_MOST_LISTED:],
        unlisted=max(0, len(listed) - _MOST_LISTED),
        settings=report.settings,
    )


def _loss(report: ReportData) -> dict[str, Any] | None:
    if not (points := report.history.loss):
        return None
    validated = report.history.validation_loss
    steps = [points.steps[-1], *(event["step"] for event in report.of_kind("fault"))]
    steps += [event.get("from_step", 0) for event in report.of_kind("rollback")]
    up = charts.value_axis(points.values + validated.values)
    chart = charts.Chart(charts.count_axis(max(steps), 10), up, height=300)
    line, band = chart.curve(points)
    return {"chart": chart, "line": line, "band": band, "validation": chart.curve(validated)[0]}


def _sizes(report: ReportData) -> dict[str, Any] | None:
    if not (changes := report.world_sizes()):
        return None
    start = min(changes[0][0], report.events[0]["time"])
    across = charts.time_axis(start, changes[-1][0], format_duration)
    chart = charts.Chart(across, charts.count_axis(max(size for _, size in changes), 4), height=150)
    return {"chart": chart, "stairs": chart.stairs(changes)}


def _shares(seconds: dict[str, float]) -> list[tuple[str, float, float]]:
    total = sum(seconds.values())
    return [(name, each, each / total) for name, each in seconds.items() if each > 0]


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f}ms" if 0 < seconds < 0.9995 else format_duration(seconds)


def _utc(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(seconds))
