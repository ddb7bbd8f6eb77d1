"""Prints the Grafana dashboard. `make dashboard` writes it to files/dashboard.json."""

import itertools
import json
from typing import Any

from grafana_foundation_sdk.builders import bargauge, common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as models

SOURCE = options.DataSourceRef(type_val="prometheus", uid="$datasource")
RUN = 'namespace=~"$namespace", job="$job"'
RECENTLY = "$__rate_interval"


def series(name: str, match: str = "") -> str:
    return f"outlast_{name}{{{', '.join(filter(None, [RUN, match]))}}}"


def now(name: str, by: str = "") -> str:
    """A figure of the job. For a moment after an election, two nodes may show it."""
    return f"max {_by(by)}({series(name)})"


def latest(name: str) -> str:
    """For a moment in time, which is still true when no pod is left to say it."""
    return f"max(last_over_time({series(name)}[1d]))"


def rate(name: str, by: str = "") -> str:
    return f"sum {_by(by)}(rate({series(name)}[{RECENTLY}]))"


def growth(name: str, by: str = "") -> str:
    """For rare events. increase() would miss those that come as a counter moves to a new coordinator."""
    return f"({now(name, by)} - min {_by(by)}(min_over_time({series(name)}[{RECENTLY}])))"


def _by(labels: str) -> str:
    return f"by ({labels}) " if labels else ""


def of_node(query: str) -> str:
    return f"sum by (instance) ({query}) * on (instance) group_right () {series('node_info')}"


def described(panel: Any, title: str, text: str, queries: dict[str, str], instant: bool = False) -> Any:
    """`queries` are by legend."""
    for letter, (legend, query) in zip("ABCDEFGH", queries.items(), strict=False):
        target = prometheus.Dataquery().expr(query).legend_format(legend).ref_id(letter).datasource(SOURCE)
        panel.with_target(target.instant() if instant else target.range())
    return panel.title(title).description(text).datasource(SOURCE)


def colours(first: str, *later: tuple[float, str]) -> dashboard.ThresholdsConfig:
    steps = [models.Threshold(value, colour) for value, colour in [(None, first), *later]]
    return dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps)


def last_value() -> common.ReduceDataOptions:
    return common.ReduceDataOptions().calcs(["lastNotNull"])


def number(title: str, text: str, query: str, unit: str = "locale", instant: bool = False) -> stat.Panel:
    panel = stat.Panel().span(4).height(4).unit(unit).reduce_options(last_value()).thresholds(colours("text"))
    return described(panel.graph_mode(options.BigValueGraphMode.NONE), title, text, {title: query}, instant)


def graph(title: str, text: str, queries: dict[str, str], unit: str = "short") -> timeseries.Panel:
    legend = common.VizLegendOptions().show_legend(True).display_mode(options.LegendDisplayMode.LIST)
    tooltip = common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI)
    panel = timeseries.Panel().span(8).height(7).unit(unit).tooltip(tooltip)
    return described(panel.legend(legend.placement(options.LegendPlacement.BOTTOM)), title, text, queries)


def stacked(panel: timeseries.Panel) -> timeseries.Panel:
    return panel.stacking(common.StackingConfig().mode(options.StackingMode.NORMAL)).fill_opacity(50).min(0)


def stairs(panel: timeseries.Panel) -> timeseries.Panel:
    return panel.line_interpolation(options.LineInterpolation.STEP_AFTER).min(0).decimals(0)


def bars(title: str, text: str, legend: str, query: str, unit: str = "short") -> bargauge.Panel:
    panel = (
        bargauge.Panel().span(8).height(7).unit(unit).min(0).orientation(options.VizOrientation.HORIZONTAL)
    )
    panel.reduce_options(last_value()).thresholds(colours("orange")).no_value("none")
    return described(panel, title, text, {legend: query})


def is_it_training() -> list[Any]:
    state = stat.Panel().span(4).height(4).text_mode(options.BigValueTextMode.NAME).no_value("not running")
    state.reduce_options(last_value()).thresholds(colours("orange", (2, "green")))
    # Its value picks the colour.
    is_training = series("state", 'state="training"')
    is_in = f"({now('state', 'state')} == 1) + on () group_left () max({is_training})"
    by_phase = f"{rate('step_phase_seconds_total', 'phase')} / on () group_left () {rate('steps_total')}"
    return [
        described(state, "State", "What the job is doing now.", {"{{state}}": is_in}, instant=True),
        number("Step", "Finished updates.", now("step")),
        number("Done", "Of the loop's steps.", f"{now('step')} / {now('target_step')}", "percentunit"),
        number(
            "Since the last step", "", f"time() - {latest('step_timestamp_seconds')}", "s", instant=True
        ).thresholds(colours("green", (120, "orange"), (900, "red"))),
        number("World size", "Ranks that train.", now("world_size"), instant=True),
        number("Samples a second", "Redone ones too.", rate("samples_total"), instant=True),
        graph("Loss", "Of the last step before each scrape.", {"loss": now("loss")}),
        stacked(
            graph(
                "Step time, by phase",
                "On the main rank. Exchange includes waiting for the slowest.",
                {"{{phase}}": by_phase},
                "s",
            )
        ),
        stairs(
            graph(
                "Nodes",
                "Below the minimum, the job saves and waits.",
                {"training": now("nodes"), "spare": now("spare_nodes"), "minimum": now("min_nodes")},
            )
        ),
        graph("Gradient norm", "Before clipping.", {"norm": now("gradient_norm")}),
        graph("Learning rate", "By parameter group.", {"{{group}}": now("learning_rate", "group")}, "sci"),
        graph(
            "The script's own figures",
            "A Loss's metrics, a Guard's checked values, and the last validation.",
            {
                "{{name}}": now("train_metric", "name"),
                "validation {{name}}": now("validation_metric", "name"),
            },
        ),
    ]


def is_it_safe() -> list[Any]:
    age, unsaved = (
        f"time() - {latest('checkpoint_timestamp_seconds')}",
        f"{now('step')} - {now('checkpoint_step')}",
    )
    return [
        number("Checkpoint age", "", age, "s", instant=True).thresholds(
            colours("green", (1800, "orange"), (3600, "red"))
        ),
        number("Steps at risk", "They are redone if the whole pool is lost now.", unsaved),
        number("Stall of a save", "How long it held training up.", now("checkpoint_stall_seconds"), "s"),
        number("Failed writes", "In the run's life.", now("storage_failures_total")),
        number("Samples skipped", "After NaNs and loss spikes.", now("skipped_samples")).thresholds(
            colours("text", (1, "orange"))
        ),
        number("Micro-batch", "It is halved when memory runs out.", now("micro_batch_samples")),
        graph("Checkpoint age", "It keeps rising while saves fail.", {"age": age}, "s").min(0),
        graph(
            "Time to commit",
            "From a snapshot to its journal entry.",
            {"seconds": f"{growth('upload_seconds_sum')} / ({growth('upload_seconds_count')} > 0)"},
            "s",
        ).show_points(options.VisibilityMode.ALWAYS),
        graph("Uploads", "", {"uploaded": rate("upload_bytes_total")}, "binBps"),
        graph(
            "Age of the snapshot in memory",
            "What a killed rank or a lost node costs a sharded model. Other models take no such snapshots.",
            {"age": now("snapshot_age_seconds")},
            "s",
        ).min(0),
    ]


def what_did_faults_cost() -> list[Any]:
    useful, lost = rate("useful_seconds_total"), now("lost_seconds_total", "cause")
    mean_recovery = f"{now('recovery_seconds_sum')} / ({now('recovery_seconds_count')} > 0)"
    return [
        number(
            "Goodput", "The useful share of the run's life.", now("goodput_ratio"), "percentunit"
        ).thresholds(colours("red", (0.8, "orange"), (0.95, "green"))),
        number("Time lost", "In the run's life.", f"sum({lost})", "s"),
        number("Faults", "In the run's life.", f"sum({now('faults_total', 'cause')})"),
        number("Mean recovery", "From noticing a fault to the next step.", mean_recovery, "s").no_value(
            "none"
        ),
        number("Steps redone", "In the run's life.", now("redone_steps_total")),
        number(
            "Generation",
            "It rises with each regroup, and starts again with each coordinator.",
            now("generation"),
        ),
        bars("Time lost, by cause", "In the run's life.", "{{cause}}", f"{lost} > 0", "s"),
        graph(
            "Goodput",
            "The useful share of each moment.",
            {"goodput": f"{useful} / ({useful} + {rate('lost_seconds_total')})"},
            "percentunit",
        )
        .min(0)
        .max(1),
        stacked(graph("Faults", "", {"{{cause}}": f"{growth('faults_total', 'cause')} > 0"})).draw_style(
            options.GraphDrawStyle.BARS
        ),
    ]


def which_node_is_at_fault() -> list[Any]:
    node = "{{node}} {{machine}}"
    faults = f"{of_node(series('node_faults_total'))} > 0"
    role = f"{series('node_training')} - {series('node_shut_out')}"
    return [
        bars("Faults, by node", "Those that began on it, in its agent's life.", node, faults),
        stairs(
            graph(
                "Nodes that train",
                "1 trains, 0 does not, -1 is shut out. A lost node's line ends.",
                {node: of_node(role)},
            )
        ).min(-1),
        graph(
            "Stragglers",
            "A slow rank's compute time, over the median rank's.",
            {"{{node}} rank {{rank}}": now("straggler_slowdown_ratio", "node, rank")},
        ).no_value("none"),
        graph(
            "Memory, by node",
            "Past the limit, a node's largest rank is ended.",
            {
                node: of_node(series("node_memory_bytes")),
                "limit": f"min({series('node_memory_limit_bytes')})",
            },
            "bytes",
        ),
        graph("Peak memory", "The main rank's, on its device.", {"peak": now("peak_memory_bytes")}, "bytes"),
        stairs(graph("Coordinator", "", {node: of_node(f"{series('node_coordinator')} == 1")})),
    ]


def label_variable(label: str, title: str, match: str) -> dashboard.QueryVariable:
    variable = dashboard.QueryVariable(label).label(title).datasource(SOURCE)
    variable.query(f"label_values(outlast_node_info{{{match}}}, {label})")
    return variable.refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)


def build() -> dict[str, Any]:
    board = (
        dashboard.Dashboard("Outlast").uid("outlast").tags(["outlast"]).refresh("30s").time("now-6h", "now")
    )
    board.tooltip(models.DashboardCursorSync.CROSSHAIR)
    board.with_variable(dashboard.DatasourceVariable("datasource").label("Prometheus").type("prometheus"))
    # Outside Kubernetes there is no such label, and "All" matches that too.
    board.with_variable(label_variable("namespace", "Namespace", "").include_all(True).all_value(".*"))
    board.with_variable(label_variable("job", "Run", 'namespace=~"$namespace"'))
    ids = itertools.count(1)
    for title, panels in {
        "Is it training?": is_it_training(),
        "Is it safe?": is_it_safe(),
        "What did faults cost?": what_did_faults_cost(),
        "Which node is at fault?": which_node_is_at_fault(),
    }.items():
        board.with_row(dashboard.Row(title).id(next(ids)))
        for panel in panels:
            board.with_panel(panel.id(next(ids)))
    return json.loads(JSONEncoder().encode(board.build()))


if __name__ == "__main__":
    print(json.dumps(build(), indent=1, sort_keys=True))
