"""One agent's Prometheus metrics. Only the coordinator exports the job's, so that sums count them once."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, get_args

from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from .. import system
from ..schema.events import CAUSES, clean_text
from ..schema.stored import Row
from ..schema.tally import LOSSES, PHASES, RECOVERY_BOUNDS_S, Tally
from .figures import JobFigures, NodeFigures, State

# The limit on series for each metric whose labels come from the script.
MAX_NAMED_SERIES = 100
_MAX_LABEL_CHARACTERS = 1000


class Metrics(Collector):
    def __init__(self, node: NodeFigures, used_memory_bytes: Callable[[], int]) -> None:
        self.node = node
        self.job: JobFigures | None = None
        self._used_memory_bytes = used_memory_bytes

    def collect(self) -> Iterator[Metric]:
        node, job = self.node, self.job
        yield _gauge("node_info", "This agent's name in events.", {node.name: 1}, "node")
        yield _gauge("node_coordinator", "1 if this node coordinates the job.", job is not None)
        yield _gauge("node_training", "1 if the job is training, and this node with it.", node.is_training)
        yield _gauge("node_shut_out", "1 if this node gets no work, as it is faulty.", node.is_shut_out)
        yield _counter("node_faults", "Faults that began on this node.", _all(CAUSES, node.faults), "cause")
        yield _counter(
            "node_refused_connections", "Callers that were no agents of this run.", node.refused_connections
        )
        yield _gauge("node_memory_bytes", "Memory that this node uses.", self._used_memory_bytes())
        yield _gauge("node_memory_limit_bytes", "Past this, a rank is ended.", node.memory_limit_bytes)
        if job:
            for part in (_training, _membership, _faults, _checkpoints):
                yield from part(job)
            yield from _time(job.tally)


def _training(job: JobFigures) -> Iterator[Metric]:
    row, tally = job.row, job.tally
    yield _gauge("run_info", "The run.", {(job.run_id, job.url, job.script): 1}, "run_id", "url", "script")
    yield _gauge("state", "1 for what the job is doing.", _all(get_args(State), {job.state: 1}), "state")
    yield _gauge("step", "Finished updates.", job.step)
    yield _gauge("target_step", "The step at which the loop ends.", job.target_step)
    yield _gauge("step_timestamp_seconds", "When a step was last finished.", tally.stepped_at)
    yield _gauge("loss", "The last step's loss, over the global batch.", row.get("loss"))
    yield _gauge("gradient_norm", "The last step's gradient norm, before clipping.", row.get("grad_norm"))
    yield _gauge("learning_rate", "The last step's learning rate.", _named(row, "lr/"), "group")
    yield _gauge("train_metric", "The last step's own figures.", _named(row, "train/"), "name")
    yield _gauge("validation_metric", "The last validation's figures.", _named(job.validation, ""), "name")
    yield _gauge("peak_memory_bytes", "The main rank's peak, on its device.", row.get("peak_memory_bytes"))
    yield _counter("steps", "Steps that were done, redone ones too.", tally.steps)
    yield _counter("samples", "Samples in those steps.", tally.samples)
    yield _counter(
        "step_phase_seconds", "The main rank's time in them.", _all(PHASES, tally.phase_s), "phase"
    )


def _membership(job: JobFigures) -> Iterator[Metric]:
    yield _gauge("world_size", "Ranks that train.", job.world_size)
    yield _gauge("nodes", "Nodes that train.", job.nodes)
    yield _gauge("spare_nodes", "Nodes that are fit to train, and do not.", job.spare_nodes)
    yield _gauge("min_nodes", "Nodes that the job needs.", job.min_nodes)
    yield _gauge("term", "Coordinators that the run has had.", job.term)
    yield _gauge("generation", "Generations formed in this term.", job.generation)
    text = "A straggler's compute time for a sample, over the median rank's."
    yield _gauge("straggler_slowdown_ratio", text, job.slowdowns, "node", "rank")


def _faults(job: JobFigures) -> Iterator[Metric]:
    tally = job.tally
    yield _counter("faults", "Faults in the run's life.", _all(CAUSES, job.faults), "cause")
    yield _gauge("nan_weights", "1 while an unchanged script's weights hold NaN.", job.has_nan_weights)
    bounds = map(floatToGoString, (*RECOVERY_BOUNDS_S, math.inf))
    yield HistogramMetricFamily(
        "outlast_recovery_seconds",
        "Time from noticing a fault to the next finished step.",
        buckets=list(zip(bounds, tally.recoveries, strict=False)),
        sum_value=tally.recovery_s,
    )
    yield _counter("redone_steps", "Steps that had been done before.", tally.steps_redone)
    yield _gauge("skipped_samples", "Samples that are left out after a NaN or a spike.", job.skipped_samples)
    yield _gauge("micro_batch_samples", "The size of a micro-batch, after any split.", job.micro_size)


def _checkpoints(job: JobFigures) -> Iterator[Metric]:
    newest, tally = job.checkpoint, job.tally
    step, taken_at = job.snapshot_step, job.snapshot_time
    yield _gauge("snapshot_step", "The step of the newest snapshot that all ranks have in memory.", step)
    yield _gauge(
        "snapshot_age_seconds", "The time since it was taken.", taken_at and system.wall_time() - taken_at
    )
    yield _gauge("checkpoint_step", "The step of the newest checkpoint.", newest and newest.step)
    yield _gauge("checkpoint_timestamp_seconds", "When it was committed.", newest and newest.time)
    yield _gauge(
        "checkpoint_stall_seconds", "How long the last snapshot held training up.", tally.last_stall_s
    )
    yield SummaryMetricFamily(
        "outlast_upload_seconds", "Time from a snapshot to its commit.", tally.uploads, tally.upload_s
    )
    yield _counter("upload_bytes", "Bytes in those uploads.", tally.upload_bytes)
    yield _counter("storage_failures", "Writes that failed, and were tried again.", tally.storage_failures)


def _time(tally: Tally) -> Iterator[Metric]:
    yield _counter("useful_seconds", "Time in new steps and their validation.", tally.useful_s)
    yield _counter("lost_seconds", "All other time.", _all(LOSSES, tally.lost_s), "cause")
    yield _gauge("goodput_ratio", "The useful share of the run's life.", tally.goodput)


def _all(names: tuple[str, ...], values: Mapping[str, float]) -> dict[str, float]:
    # Every series starts at 0, because increase() misses the event that creates a series.
    return {name: values.get(name, 0) for name in names}


def _named(row: Row, prefix: str) -> dict[str, float | None]:
    names = [name for name in row if name.startswith(prefix)][:MAX_NAMED_SERIES]
    return {name.removeprefix(prefix): row[name] for name in names}


def _gauge(name: str, text: str, values: Any, *labels: str) -> Metric:
    return _filled(GaugeMetricFamily(f"outlast_{name}", text, labels=labels), values)


def _counter(name: str, text: str, values: Any, *labels: str) -> Metric:
    return _filled(CounterMetricFamily(f"outlast_{name}", text, labels=labels), values)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, values: Any) -> Metric:
    """`values` is one number, or a dict of numbers by label. A value of None exports no series."""
    series = {
        tuple(
            clean_text(str(each), _MAX_LABEL_CHARACTERS) for each in (key if type(key) is tuple else [key])
        ): value
        for key, value in (values if isinstance(values, dict) else {(): values}).items()
    }
    for labels, value in series.items():
        if value is not None:
            family.add_metric(labels, value)
    return family
