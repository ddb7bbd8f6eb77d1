import shutil
import signal

import pytest

from outlast.daemon.coordinator.quarantine import FailureTracker
from rig.jobs import SCRIPTS, fault, outlast


def test_a_node_that_differs_or_computes_wrongly_is_kept_out_and_the_job_goes_on(cluster, tmp_path):
    job = cluster("1:3", "--rdzv-conf=last_call_timeout=0")
    job.add()
    job.wait_for_training(1)

    edited = shutil.copytree(SCRIPTS, tmp_path / "edited") / "train.py"
    edited.write_text(f"{edited.read_text()}# edited\n")
    error = job.add("--keep-last=7", script=edited).error(2)
    assert "script's checksum: the job has" in error and "--keep-last: the job has 3, this node 7" in error

    error = job.add(lr=0.5).error(2)
    assert "lr" in error and "0.5" in error

    (tmp_path / "bad_device.py").write_text("import torch\ntorch.matmul = lambda a, b: a @ b + 1\n")
    broken = job.add("--preload=bad_device", env={"PYTHONPATH": str(tmp_path)}, cold=True)
    assert "failed its device check" in broken.error(70)

    staying = job.add("--min-gpus=99", "--on-bad-device=stay")
    assert "GPUs, and --min-gpus is 99" in staying.wait_for_event("node_shut_out")["message"]
    assert job.wait_for_event("node_joined", 3)["node"] == staying.name
    assert staying.metric("outlast_node_shut_out") == 1

    job.wait_for_training(1)
    job.finish()
    assert not staying.events("rank_started")
    assert [event["node"] for event in job.events("node_refused")] == [each.name for each in job.jobs[1:3]]
    assert broken.name not in [event["node"] for event in job.events("node_joined")]
    assert not job.faults and len(job.events("resized")) == 1


def test_a_straggler_is_named_and_a_node_that_keeps_failing_is_shut_out(cluster):
    faults = [
        fault("lag", None, rank=None, node=1, times=10**6),
        fault("raise", None, None, "told", 99, node=2),
    ]
    job = cluster("2:3", "--rdzv-conf=last_call_timeout=60", faults=faults)
    waiting, slow, bad = (job.add(f"--node-rank={number}") for number in range(3))
    named = job.wait_for_event("straggler")
    assert (named["node"], named["rank"]) == (slow.name, 1)
    series = f'outlast_straggler_slowdown_ratio{{node="{slow.name}",rank="1"}}'
    job.wait_for(lambda: job.coordinator.metric(series), "the metric")

    (job.folder / "told").touch()
    assert job.wait_for_event("node_shut_out")["node"] == bad.name
    job.wait_for_training(2, on=[waiting, slow])
    job.finish()
    assert [(event["cause"], event["node"]) for event in job.events("fault")] == [("crash", bad.name)] * 3
    assert {event["node"] for event in job.events("straggler")} == {slow.name}
    assert not bad.said("end")


def test_a_fault_on_every_node_ends_the_job_on_every_node(cluster):
    faults = [fault("raise", 7, rank=None, times=99)]
    job = cluster("1:2", "--max-restarts=3", "--rdzv-conf=last_call_timeout=60", faults=faults)
    for each in job.start(2):
        assert each.error(70).splitlines()[-1].startswith("ValueError: the script's own bug")
    assert not job.events("node_shut_out")


def test_an_agent_on_a_copy_of_a_live_run_is_refused_until_the_copy_is_stopped(cluster, node):
    flags = ["--rdzv-conf=last_call_timeout=0", "--heartbeat-timeout=4s"]
    job = cluster("1:2", *flags, url=node.url)
    original = job.add()
    job.wait_for_checkpoint()
    original.process.send_signal(signal.SIGSTOP)
    copy = shutil.copytree(node.url, node.folder / "copy")
    original.process.send_signal(signal.SIGCONT)

    def start_on_copy():
        return node.run("--nnodes=1:2", "--local-addr=127.0.0.1", *flags, ranks=1, url=copy, steps=1)

    assert "is a copy of" in start_on_copy().error(2)
    assert "certificate is not published" in job.wait_for_event("warning")["message"]
    assert outlast("stop", copy).code == 0
    start_on_copy().finish()
    job.finish()
    assert not job.faults and not job.events("node_joined")[1:] and outlast("verify", job.url).code == 0


def test_a_rank_that_hangs_on_another_node_is_the_one_named(cluster):
    faults = [
        fault("hang", 7, rank=1),
        fault("raise", 13, rank=0, where="body"),
        fault("hang", 0, 0, "handler"),
    ]
    job = cluster("2", "--step-timeout=4s", steps=40, faults=faults)
    job.start(2)
    job.finish()
    assert [(event["cause"], event["rank"]) for event in job.events("fault")] == [("hang", 1), ("hang", 0)]


@pytest.mark.parametrize(
    ("saved_step", "steps", "repeats"),
    [(0, (90, 80, 70), 2), (0, (70, 80, 90), 0), (None, (90, 80, 70), 0), (None, (90, 3, 3), 2)],
    ids=["Trainer, stuck", "Trainer, going on", "unchanged script, going on", "unchanged script, stuck"],
)
def test_only_faults_without_progress_lengthen_the_back_off(saved_step, steps, repeats):
    tracker = FailureTracker(saved_step)
    for step in steps:
        tracker.add("node", step, saved_step)
    assert tracker.repeats == repeats


def test_a_node_that_loses_a_gpu_is_shut_out_and_does_not_train_on_its_cpu(cluster):
    job = cluster(
        "1:2", "--rdzv-conf=last_call_timeout=60", gpus=1, faults=[fault("kill", 9, rank=None, node=1)]
    )
    _, broken = job.add(), job.add()
    assert "has lost a GPU" in job.wait_for_event("node_shut_out")["message"]
    job.wait_for_training(1)
    assert job.events("node_shut_out")[0]["node"] == broken.name
    job.finish()


@pytest.mark.soak
def test_a_lone_node_that_loses_a_gpu_gives_up(node):
    assert "torch sees 0, and saw 1" in node.run(ranks=1, gpus=1, faults=[fault("kill", 10)]).error(70)
