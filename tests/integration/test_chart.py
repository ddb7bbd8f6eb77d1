import argparse
import json
import subprocess
import sys

import pytest
import yaml

from outlast.cli.common.parsing import Parser
from outlast.cli.launch.run_flags import OWN, TORCHRUN, parse_flags
from rig.chart import CHART, REQUIRED, as_the_kubelet_would, rendered, template
from rig.kubernetes import ControlPlane

AWKWARD = """a "b" 'c' {{ .Release.Name }} $(OUTLAST_NNODES) $$ #d: [e] <i>&\\n \t=1+1 é"""


@pytest.fixture
def kubernetes(tmp_path):
    plane = ControlPlane(tmp_path)
    try:
        plane.start()
        yield plane
    finally:
        plane.close()


def uids(objects):
    return [each["metadata"]["uid"] for each in objects]


def test_on_a_real_control_plane_it_scales_upgrades_and_handles_each_exit_code(kubernetes):
    values = {"scriptSource": "print(1)", "backoffLimitPerIndex": 2, "dashboard": {"enabled": True}}
    kubernetes.install("run", nodes=2, **values)
    two, (job,) = kubernetes.wait_for_pods("run", 2), kubernetes.get("jobs", "run")
    kubernetes.install("run", nodes=4, **values)
    assert uids(kubernetes.wait_for_pods("run", 4)[:2]) == uids(two)
    kubernetes.install("run", nodes=3, **values)
    pods = kubernetes.wait_for_pods("run", 3)
    assert uids(pods[:2]) == uids(two) and uids(kubernetes.get("jobs", "run")) == uids([job])

    def failures_counted_after(exit_code, **how):
        old = kubernetes.wait_for_pods("run", 3)[0]
        kubernetes.end(old, exit_code, **how)
        new = kubernetes.wait_for_pods("run", 3, but=[old])[0]
        return int(new["metadata"]["annotations"]["batch.kubernetes.io/job-index-failure-count"])

    assert [failures_counted_after(75), failures_counted_after(75)] == [0, 0]
    assert failures_counted_after(137, evicted=True) == 0
    assert failures_counted_after(137) == 1
    assert failures_counted_after(int(as_the_kubelet_would(job, "::1")[1]["OUTLAST_NODE_ERROR_CODE"])) == 2

    kubernetes.install("run", nodes=3, suspend=True, **values)
    kubernetes.wait_for_pods("run", 0)
    kubernetes.install("run", nodes=3, **values)
    pods = kubernetes.wait_for_pods("run", 3)
    assert uids(kubernetes.get("jobs", "run")) == uids([job])

    kubernetes.install("run", nodes=3, image="example.invalid/train:2", **values)
    pods, (heir,) = kubernetes.wait_for_pods("run", 3, but=pods), kubernetes.get("jobs", "run")
    assert {pod["spec"]["containers"][0]["image"] for pod in pods} == {"example.invalid/train:2"}
    before, after = (as_the_kubelet_would(each, "::1")[1] for each in (job, heir))
    assert [name for name in before if before[name] != after[name]] == ["OUTLAST_RDZV_ID"]
    kubernetes.end(pods[1], 0)
    assert kubernetes.wait_for_job("run", "Complete") == "SuccessPolicy", "although two pods never started"

    # Each with one of the examples, which must pass admission too.
    for release, exit_code in (("eks", 70), ("gke", 2), ("aks", 0)):
        example = CHART / f"examples/{release}.yaml"
        filled_in = yaml.safe_load(example.read_text())["runUrl"].lower()
        kubernetes.install(release, f"--values={example}", runUrl=filled_in)
        kubernetes.end(kubernetes.wait_for_pods(release, 4)[3], exit_code)
        reason = kubernetes.wait_for_job(release, "Failed" if exit_code else "Complete")
        assert reason == ("PodFailurePolicy" if exit_code else "SuccessPolicy")
        kubernetes.wait_for_pods(release, 0)


def test_a_users_text_reaches_the_pod_as_it_was_typed(monkeypatch):
    objects = rendered(
        runUrl=f"s3://runs/{AWKWARD}",
        scriptSource=f"  # {AWKWARD}\r\nprint(1)\n\n",
        args=["--steps", 1_000_000, 3e-4, True, "", "no", "line\nbreak", AWKWARD],
        flags={"role": AWKWARD, "--keep-last": 2_000_000, "accept_changes": "true", "module": False},
        env={"NOTE": AWKWARD, "COUNT": 10**7, "EMPTY": ""},
        podAnnotations={"note": AWKWARD, "attempt": 2},
        gracePeriod="1m30s",
        gpusPerNode=8,
    )
    (job,), (script,) = objects["Job"], objects["ConfigMap"]
    pod = job["spec"]["template"]
    assert script["data"] == {"train.py": f"  # {AWKWARD}\r\nprint(1)\n\n"}
    assert pod["metadata"]["annotations"] == {"note": AWKWARD, "attempt": "2"}
    assert pod["spec"]["containers"][0]["resources"] == {"limits": {"nvidia.com/gpu": 8}}

    command, env = as_the_kubelet_would(job, "fd00::7")
    assert (env["NOTE"], env["COUNT"], env["EMPTY"]) == (AWKWARD, "10000000", "")
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    options = parse_flags(Parser(), command[2:])
    arguments = ["--steps", "1000000", "0.0003", "true", "", "no", "line\nbreak", AWKWARD]
    assert options.command == ["/opt/script/train.py", *arguments]
    assert (options.run_url, options.role) == (f"s3://runs/{AWKWARD}", AWKWARD)
    assert (options.keep_last, options.accept_changes, options.module) == (2_000_000, True, False)
    assert (options.nproc_per_node, options.local_addr) == (8, "fd00::7")
    assert options.shutdown_timeout == pod["spec"]["terminationGracePeriodSeconds"] == 90


@pytest.mark.parametrize(
    "url",
    [
        "gs://my_runs.eu/a",
        "gcs://runs",
        "az://runs/a",
        "abfs://runs/a",
        "abfss://runs@acct.dfs.core.windows.net",
    ],
)
def test_a_buckets_url_needs_no_volume(url):
    (job,) = rendered(runUrl=url)["Job"]
    assert as_the_kubelet_would(job, "::1")[1]["OUTLAST_RUN_URL"] == url


def test_every_missing_value_is_named_at_once():
    error = template().stderr
    assert all(f"--set {name}=" in error for name in REQUIRED), error


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"node": 3}, "'node' not allowed"),
        ({"nodes": 0}, "/nodes"),
        ({"gracePeriod": "soon"}, "/gracePeriod"),
        ({"sharedMemory": "8"}, "/sharedMemory"),
        ({"minNodes": 2}, "nodes is less than minNodes"),
        ({"minNodes": 9, "maxNodes": 8, "nodes": 9}, "minNodes is more than maxNodes"),
        ({"serviceAccount": {"create": False, "annotations": {"a": "b"}}}, "needs serviceAccount.create"),
        ({"maxNodes": 1, "nodes": 2}, "takes no spare"),
        ({"runUrl": "ftp://bucket/run"}, "runUrl must be s3://"),
        ({"runUrl": "s3://my bucket/run"}, '"my bucket" is not a bucket name'),
        ({"runUrl": "gs://b/run"}, '"b" is not a bucket name'),
        ({"runUrl": "az://Runs/a"}, '"Runs" is not a container name'),
        ({"runUrl": "abfss://my_runs@acct.dfs.core.windows.net"}, '"my_runs" is not a container name'),
        ({"runUrl": "az://runs/a?sig=hush-hush"}, "must not hold credentials"),
        ({"runUrl": "abfss://runs:hush-hush@acct.dfs.core.windows.net/a"}, "must not hold credentials"),
        ({"runUrl": "s3://key:hush-hush@bucket/run"}, "must not hold credentials"),
        ({"runUrl": "/runs-2/a", "volumeMounts": [{"mountPath": "/runs"}]}, "would be lost with the pod"),
        ({"flags": {"nproc_per_node": 2}}, "use ranksPerNode"),
        ({"env": {"OUTLAST_RUN_URL": "s3://other"}}, "use runUrl"),
        ({"flags": {"nproc": 2}}, "flags.nproc is not a flag"),
        ({"script": "train.py --lr 3"}, "go in args"),
        ({"resources": {"limits": {"nvidia.com/gpu": 8}}}, "set only gpusPerNode"),
        ({"resources": {"limits": {"memory": "48GB"}}}, "/resources/limits/memory"),
        ({"volumeMounts": [{"name": "data", "mountPath": "/data"}]}, "not in volumes"),
        ({"volumeMounts": [{"name": "shm", "mountPath": "/dev/shm/"}]}, "use sharedMemory"),
        ({"scriptSource": "x", "scriptConfigMap": "mine"}, "not both"),
    ],
)
def test_a_bad_value_is_named(values, complaint):
    done = template(**REQUIRED | values)
    assert done.returncode and complaint in done.stderr and "hush-hush" not in done.stderr, done.stderr


def test_the_chart_knows_the_flags_of_outlast_run():
    flags = sorted(flag.name for flag in (*OWN, *TORCHRUN) if flag.help != argparse.SUPPRESS)
    assert (CHART / "files/flags.txt").read_text().split() == flags


def test_only_the_jobs_own_pods_reach_more_than_its_metrics():
    objects = rendered(existingSecret="keys", podMonitor={"enabled": True}, release=f"a.{'b' * 51}")
    (job,), (policy,), (monitor,) = (objects[kind] for kind in ("Job", "NetworkPolicy", "PodMonitor"))
    pod = job["spec"]["template"]
    labels, (container,) = pod["metadata"]["labels"], pod["spec"]["containers"]
    own, (port,) = {"matchLabels": labels}, container["ports"]
    assert policy["spec"]["podSelector"] == monitor["spec"]["selector"] == own
    metrics = {"ports": [{"port": port["containerPort"], "protocol": "TCP"}]}
    assert policy["spec"]["ingress"] == [{"from": [{"podSelector": own}]}, metrics]
    assert monitor["spec"]["podMetricsEndpoints"][0]["port"] == port["name"]
    assert labels[monitor["spec"]["jobLabel"]] == f"a.{'b' * 51}"
    assert container["envFrom"] == [{"secretRef": {"name": "keys"}}]
    assert len(f"{job['metadata']['name']}-1023") <= 63 and "." not in job["metadata"]["name"]


def test_the_dashboard_in_the_chart_is_the_one_that_its_code_makes():
    (shipped,) = rendered(dashboard={"enabled": True})["ConfigMap"]
    made = subprocess.check_output([sys.executable, CHART / "dashboard.py"])
    assert json.loads(shipped["data"]["outlast.json"]) == json.loads(made), "run: make dashboard"
