"""promtool plays series to the chart's rules, one sample a minute for two and a half hours."""

import re
import subprocess

import pytest
import yaml

from rig.chart import rendered
from rig.servers import ROOT, program

MINUTES = 150
RUN = 'namespace="default", job="run"'


@pytest.fixture(scope="module")
def objects():
    return rendered(alerts={"enabled": True}, minNodes=2, nodes=2)


def healthy(minute):
    """It saves every ten minutes, and has had some faults long ago."""
    return {
        "step": 100 * minute,
        "step_timestamp_seconds": 60 * minute,
        "checkpoint_step": 1000 * (minute // 10),
        "checkpoint_timestamp_seconds": 600 * (minute // 10),
        "nodes": 2,
        "nan_weights": 0,
        "useful_seconds_total": 57 * minute,
        'lost_seconds_total cause="checkpoint"': 3 * minute,
        'faults_total cause="crash"': 9,
        'faults_total cause="oom"': 0,
        'faults_total cause="nan"': 9,
        'faults_total cause="preempted"': minute,
        'state state="waiting"': 0,
        'state state="ending"': 0,
    }


def since(start, changes):
    """`changes` gives the figures that differ, from the minutes that have passed."""
    return lambda minute: healthy(minute) | (changes(minute - start) if minute >= start else {})


def still(*names):
    return {name: healthy(120)[name] for name in names}


STILL = still("step", "step_timestamp_seconds")
# Each with the alerts that fire at the last minute.
STORIES = {
    "healthy": (healthy, []),
    "stalled": (since(120, lambda _: STILL), ["OutlastStalled"]),
    "in the code after its loop": (since(120, lambda _: STILL | {'state state="ending"': 1}), []),
    "waiting": (since(120, lambda _: STILL | {'state state="waiting"': 1}), ["OutlastTooFewNodes"]),
    "short of a node": (since(120, lambda _: {"nodes": 1}), ["OutlastTooFewNodes"]),
    "short of a node for a moment": (since(145, lambda _: {"nodes": 1}), []),
    "not saving": (
        since(70, lambda _: {"checkpoint_step": 7000, "checkpoint_timestamp_seconds": 4200}),
        ["OutlastCheckpointStale"],
    ),
    "resumed from an old checkpoint": (
        lambda minute: (
            healthy(minute) | {"checkpoint_timestamp_seconds": 0, "checkpoint_step": 1}
            if minute > 130
            else {}
        ),
        [],
    ),
    "crashing": (
        since(140, lambda late: {'faults_total cause="crash"': 10, 'faults_total cause="oom"': min(late, 2)}),
        ["OutlastCrashLoop"],
    ),
    "drifting apart": (
        since(140, lambda late: {'faults_total cause="diverged"': min(late, 3)}),
        ["OutlastCrashLoop"],
    ),
    "two crashes": (since(140, lambda _: {'faults_total cause="crash"': 11}), []),
    "NaN after NaN": (
        since(100, lambda late: {'faults_total cause="nan"': 9 + late // 10}),
        ["OutlastRepeatedNaN"],
    ),
    "one bad batch": (since(140, lambda _: {'faults_total cause="nan"': 11}), []),
    "training on NaN": (since(140, lambda _: {"nan_weights": 1}), ["OutlastNaNWeights"]),
    "wasteful": (
        lambda minute: (
            healthy(minute)
            | {"useful_seconds_total": 40 * minute, 'lost_seconds_total cause="checkpoint"': 20 * minute}
        ),
        ["OutlastLowGoodput"],
    ),
    "just started": (
        lambda minute: (
            healthy(minute) | {'lost_seconds_total cause="checkpoint"': 60 * minute} if minute > 135 else {}
        ),
        [],
    ),
    "losing its coordinator again and again": (
        lambda minute: (
            healthy(minute)
            | {"useful_seconds_total": 12 * minute, 'lost_seconds_total cause="node_lost"': 48 * minute}
            | {"checkpoint_step": 1, "checkpoint_timestamp_seconds": 0}
            if minute % 4
            else {}
        ),
        ["OutlastCheckpointStale", "OutlastLowGoodput"],
    ),
    "finished": (lambda minute: healthy(minute) if minute < 60 else {}, []),
    "without pods": (
        lambda minute: healthy(minute) if minute < 60 else {"active": 2},
        ["OutlastNoCoordinator"],
    ),
    "starting its pods": (lambda minute: {"active": 2} if minute > 140 else {}, []),
    "without a coordinator": (
        lambda minute: healthy(minute) if minute < 60 else {"up": 1},
        ["OutlastNoCoordinator"],
    ),
    "failed": (lambda minute: healthy(minute) if minute < 140 else {"failed": 1}, ["OutlastFailed"]),
}


def input_series(story, job_name):
    """The coordinator changes every seven minutes, and takes the job's series with it."""
    kube = f'namespace="default", job="kube-state-metrics", job_name="{job_name}"'
    others = {
        "up": f'up{{{RUN}, instance="pod"}}',
        "active": f"kube_job_status_active{{{kube}}}",
        "failed": f'kube_job_failed{{{kube}, condition="true"}}',
    }
    samples = {}
    for minute in range(MINUTES + 1):
        for key, value in story(minute).items():
            name, *labels = key.split()
            selector = ", ".join([RUN, f'instance="pod-{minute // 7 % 3}"', *labels])
            samples.setdefault(others.get(key, f"outlast_{name}{{{selector}}}"), {})[minute] = value
    return [
        {
            "series": series,
            "values": " ".join(str(values.get(minute, "stale")) for minute in range(MINUTES + 1)),
        }
        for series, values in samples.items()
    ]


def test_each_alert_fires_in_its_story_and_is_quiet_in_the_others(objects, tmp_path):
    (rules,), (job,) = objects["PrometheusRule"], objects["Job"]
    severities = {rule["alert"]: rule["labels"]["severity"] for rule in rules["spec"]["groups"][0]["rules"]}
    assert {alert for _, alerts in STORIES.values() for alert in alerts} == severities.keys()

    def firing(alert):
        return f'ALERTS{{alertname="{alert}", alertstate="firing", severity="{severities[alert]}", {RUN}}}'

    tests = [
        {
            "name": name,
            "interval": "1m",
            "input_series": input_series(story, job["metadata"]["name"]),
            "promql_expr_test": [
                {
                    "expr": 'ALERTS{alertstate="firing"}',
                    "eval_time": f"{MINUTES}m",
                    "exp_samples": [{"labels": firing(alert), "value": 1} for alert in alerts],
                }
            ],
        }
        for name, (story, alerts) in STORIES.items()
    ]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules["spec"]))
    (tmp_path / "tests.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": tests}))
    for command in (["check", "rules", "rules.yaml"], ["test", "rules", "tests.yaml"]):
        done = subprocess.run([program("promtool"), *command], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def test_each_alert_links_to_its_entry_in_the_runbook(objects):
    (rules,) = objects["PrometheusRule"]
    entries = re.findall("^## (Outlast.*)", (ROOT / "docs/runbook.md").read_text(), re.M)
    assert {
        rule["alert"]: rule["annotations"]["runbook_url"] for rule in rules["spec"]["groups"][0]["rules"]
    } == {entry: f"docs/runbook.md#{entry.lower()}" for entry in entries}
