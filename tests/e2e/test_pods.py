"""The chart's pods as local processes, each at a loopback address of its own, under a real Prometheus."""

import itertools
import json
import math
import statistics
import subprocess
import sys
import time

import pytest

from rig.chart import CHART, as_the_kubelet_would, rendered
from rig.cluster import Cluster
from rig.jobs import OUTLAST, SCRIPTS, listed, outlast
from rig.pages import Page
from rig.prometheus import Prometheus
from rig.servers import program
from rig.waiting import free_port

AWKWARD = """=1+1 "a" 'b' <script>alert(1)</script> $(OUTLAST_NNODES) {{ c }} \\n é"""
ADDRESSES = [f"127.0.0.{number}" for number in range(2, 8)]


class Pods(Cluster):
    def __init__(self, node, url):
        super().__init__(node, url, None, "")
        self.port = free_port()

    def objects(self, image):
        return rendered(
            image=image,
            runUrl=self.url,
            scriptSource=(SCRIPTS / "pod.py").read_text(),
            args=[AWKWARD, 1_000_000],
            flags={"step-timeout": "4s", "memory-limit": "64Gi", "max-restarts": 20},
            env={"PACE_S": 0.1},
            gpusPerNode=0,
            nodes=2,
            minNodes=2,
            maxNodes=2,
            metricsPort=self.port,
            alerts={"enabled": True},
        )

    def start_pod(self, objects):
        (job,), (script,) = objects["Job"], objects["ConfigMap"]
        (_, *arguments), env = as_the_kubelet_would(job, ADDRESSES[len(self.jobs)])
        for name, text in script["data"].items():
            (self.folder / name).write_text(text)
        arguments = [word.replace("/opt/script", str(self.folder)) for word in arguments]
        self.jobs.append(self._node.start([*OUTLAST, *arguments], self.url, env, incubated=True))
        return self.jobs[-1]

    def inject(self, word, cause):
        seen = self.faults.count(cause)
        (self.folder / word).touch()
        self.wait_for(lambda: self.faults.count(cause) > seen, f"the fault {cause}")
        self.wait_for_training(2)


@pytest.fixture
def pods(node, minio):
    return Pods(node, f"{minio.new_url()} {AWKWARD.replace('/', '')}")


@pytest.fixture
def prometheus(pods, tmp_path):
    (rules,) = pods.objects("train:1")["PrometheusRule"]
    targets = [f"{address}:{pods.port}" for address in ADDRESSES]
    server = Prometheus(tmp_path, targets, {"namespace": "default", "job": "run"}, rules["spec"])
    try:
        server.wait_until_scraping()
        yield server
    finally:
        server.close()


def goodput_by_the_scripts_clock(pods, until):
    """A step that came after a regroup is taken to have needed the usual time."""
    firsts = {}
    for step in sorted(pods.said("step"), key=lambda step: step["time"]):
        if step["time"] <= until:
            firsts.setdefault(step["number"], step)
    pairs = list(itertools.pairwise(firsts.values()))
    calm = [b["time"] - a["time"] for a, b in pairs if a["generation"] == b["generation"]]
    useful_s = sum(calm) + (len(pairs) - len(calm)) * statistics.median(calm)
    return useful_s / (until - pods.events("elected")[0]["time"])


def queries_without_data(prometheus, start):
    def has_data(query):
        for name, value in {"$namespace": ".*", "$job": "run", "$__rate_interval": "5s"}.items():
            query = query.replace(name, value)
        found = prometheus.get("query_range", query=query, start=start, end=time.time(), step=1)["result"]
        return any(math.isfinite(float(value)) for series in found for _, value in series["values"])

    panels = json.loads((CHART / "files/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel.get("targets", ())]
    assert len(queries) > 30
    return [query for query in queries if not has_data(query)]


def test_pods_train_through_faults_and_an_upgrade_while_prometheus_tells_the_truth(pods, prometheus, node):
    start, objects = time.time(), pods.objects("train:1")
    first, second = pods.start_pod(objects), pods.start_pod(objects)
    pods.wait_for_training(2)

    def wait_for(query, value=None):
        def holds():
            found = prometheus.number(query)
            return found is not None and value in (None, found)

        pods.wait_for(holds, f"{query} {value}")

    wait_for("sum(outlast_world_size)", 2)
    for word, cause in (("raise", "crash"), ("nan", "nan"), ("hang", "hang")):
        pods.inject(word, cause)
    (slow := pods.folder / f"slow-{ADDRESSES[1]}").touch()
    wait_for(f'outlast_straggler_slowdown_ratio{{node="{second.name}"}}')
    slow.unlink()
    for job in (first, second):
        lint = subprocess.run(
            [program("promtool"), "check", "metrics"],
            input=job.get("/metrics")[1],
            capture_output=True,
            text=True,
        )
        assert (lint.returncode, lint.stdout + lint.stderr) == (0, "")

    pods.wait_for_placement()
    pods.kill(pods.coordinator)
    wait_for('sum(outlast_state{state="waiting"})', 1)
    pods.start_pod(objects)
    pods.wait_for_training(2, on=pods.living)
    wait_for('sum(outlast_state{state="training"})', 1)
    for cause in ("crash", "nan", "hang", "node_lost"):
        assert prometheus.number(f'sum(outlast_faults_total{{cause="{cause}"}})') == 1
    wait_for("sum(outlast_recovery_seconds_count)", 4)

    # As in `helm upgrade`: the new Job's pods start before the old ones are told to go.
    old, upgraded = pods.living, pods.objects("train:2")
    new = [pods.start_pod(upgraded), pods.start_pod(upgraded)]
    for job in new:
        assert "--open-timeout" in job.wait_for_event("warning")["message"]
    for job in old:
        job.process.terminate()
    for job in old:
        job.finish(75)
    pods.wait_for_training(2, on=new)
    # A step whose validation the signal has cut short is saved, and never yielded.
    left_at = max(event["step"] for job in old for event in job.events("checkpoint"))
    assert left_at >= max(step["number"] for job in old for step in job.said("step"))
    assert min(step["number"] for job in new for step in job.said("step")) == left_at + 1
    wait_for('sum(outlast_faults_total{cause="preempted"})', 2)
    wait_for('sum(outlast_state{state="training"})', 1)

    moment = prometheus.number("timestamp(outlast_goodput_ratio)")
    shown = prometheus.number("sum(outlast_goodput_ratio)", time=moment)
    assert shown == pytest.approx(goodput_by_the_scripts_clock(pods, moment), abs=0.05)
    lost = {
        each["metric"]["cause"]: float(each["value"][1])
        for each in prometheus.query("outlast_lost_seconds_total")
    }
    assert lost["hang"] > 3 and lost["spike"] == lost["oom"] == 0
    assert all(lost[cause] > 0 for cause in ("startup", "crash", "waiting", "preempted", "checkpoint"))
    for counter in ("faults_total", "useful_seconds_total", "upload_bytes_total", "steps_total"):
        assert prometheus.number(f"resets(sum(max by (cause) (outlast_{counter}))[10m:1s])") == 0
    assert prometheus.query("outlast_train_metric")[0]["metric"]["name"] == AWKWARD
    assert prometheus.query("outlast_run_info")[0]["metric"]["url"] == pods.url
    # Only a sharded model takes snapshots in memory.
    (empty,) = queries_without_data(prometheus, start)
    assert "outlast_snapshot_age_seconds{" in empty
    assert {rule["health"] for group in prometheus.get("rules")["groups"] for rule in group["rules"]} == {
        "ok"
    }

    (pods.folder / "stop").touch()
    ((steps, weights),) = {(end["step"], end["hash"]) for job in new for end in job.finish().said("end")}
    (pods.folder / "stop").unlink()
    calm = node.start([sys.executable, "-u", SCRIPTS / "pod.py", AWKWARD, steps], incubated=True)
    assert calm.finish().weights == weights
    assert listed("status", pods.url)[0]["status"] == "finished"

    assert outlast("report", pods.url, "-o", node.folder / "report.html").code == 0
    page = Page(node.folder / "report.html")
    assert f"ValueError: {AWKWARD}" in page.text and f"train/{AWKWARD}" in page.text
    assert page.count("g", "fault") == 2 * 6 and not page.count("script")
