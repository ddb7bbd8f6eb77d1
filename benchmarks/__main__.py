"""Runs the benchmarks in turn against one MinIO, and prints their figures as Markdown."""

import argparse
import os
import random
import signal
import tempfile
import time
from pathlib import Path

from rig.isolation import isolate
from rig.servers import Minio

from . import (
    chart,
    checkpoints,
    exchange,
    frameworks,
    goodput,
    host_work,
    memory,
    recovery,
    scale,
    sharded,
    steps,
)
from .figures import table

SUITES = {
    suite.__name__: suite
    for suite in (
        recovery.rank_kills,
        recovery.node_kills,
        recovery.node_freezes,
        goodput.goodput,
        goodput.hugging_face_goodput,
        goodput.fsdp_goodput,
        steps.steps,
        host_work.host_work,
        exchange.slow_link,
        exchange.exchange_traffic,
        sharded.sharded_kills,
        sharded.snapshot_costs,
        frameworks.framework_kills,
        frameworks.framework_steps,
        checkpoints.stalls,
        checkpoints.transfers,
        memory.sizes,
        memory.saves,
        memory.gradients,
        scale.scale,
    )
}
SLOW = ("stalls", "transfers", "snapshot_costs", "scale")

parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)} (default: all)")
parser.add_argument(
    "--rounds", type=int, default=5, help="samples for a figure, halved in slow suites (default: 5)"
)
parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the times of recovery into this file")
options = parser.parse_args()
if unknown := [name for name in options.suites if name not in SUITES]:
    parser.error(f"there is no suite named {unknown[0]}")
if options.rounds < 1:
    parser.error("--rounds must be 1 or more")
if options.chart and options.suites and not {"rank_kills", "node_kills"} <= set(options.suites):
    parser.error("--chart needs rank_kills and node_kills")

isolate()
signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the jobs are ended too.
random.seed(0)
with tempfile.TemporaryDirectory(prefix="outlast-bench-") as folder:
    minio = Minio(Path(folder))
    os.environ["AWS_ENDPOINT_URL"] = minio.endpoint
    try:
        figures = {}
        for name in options.suites or SUITES:
            rounds = -(-options.rounds // 2) if name in SLOW else options.rounds
            started, figures[name] = time.monotonic(), list(SUITES[name](rounds))
            print(f"{name}, in {time.monotonic() - started:.0f} s\n\n{table(figures[name])}\n", flush=True)
            if options.chart and name.endswith("_kills") and {"rank_kills", "node_kills"} <= figures.keys():
                chart.draw([*figures["rank_kills"], *figures["node_kills"]], options.chart)
    finally:
        minio.close()
