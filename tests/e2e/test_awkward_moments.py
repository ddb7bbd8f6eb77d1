"""Nodes that go while the job is starting, electing, committing or ending."""

import contextlib
import os
import signal
import threading
from pathlib import Path

import pytest

from rig.jobs import fault, listed

FULL_START = "--rdzv-conf=last_call_timeout=60"


def is_in_its_loop(job):
    """Its signals are the Trainer's only from then on."""
    with open(f"/proc/{job.events('rank_started')[-1]['pid']}/status") as status:
        caught = next(line for line in status if line.startswith("SigCgt")).split()[1]
    return int(caught, 16) >> (signal.SIGTERM - 1) & 1


def has_no_rank(job):
    """Its agent holds a file for each rank until it has seen that exit."""
    with contextlib.suppress(FileNotFoundError):
        held = [os.readlink(path) for path in Path(f"/proc/{job.process.pid}/fd").iterdir()]
        return not any("outlast-stack" in target for target in held)


def test_a_node_preempted_at_the_start_and_a_rank_killed_during_an_election(cluster):
    faults = [fault("gate", 0, None, "start", node=0)]
    job = cluster("1:3", FULL_START, "--heartbeat-timeout=4s", save_every=10_000, faults=faults)
    slow = job.add()
    job.wait_for_event("elected")
    leaver, survivor = job.add(), job.add(ranks=2)
    job.wait_for(lambda: leaver.events("rank_started") and is_in_its_loop(leaver), "its loop")
    leaver.process.terminate()
    job.wait_for_event("fault")
    slow.open_gate(0)
    leaver.finish(75)
    job.wait_for_training(3, on=[slow, survivor])

    job.freeze(slow)
    os.kill(survivor.events("rank_started")[-1]["pid"], signal.SIGKILL)
    job.wait_for_training(2, on=[survivor])
    job.finish()
    assert job.faults == ["preempted", "node_lost", "crash"]
    assert not job.events("restored"), "the other rank of that node had the state"


@pytest.mark.soak
def test_a_coordinator_cut_from_storage_in_a_commit_makes_way(cluster, relay):
    job = cluster("1:2", FULL_START, "--heartbeat-timeout=3s")
    first = job.add(env={"AWS_ENDPOINT_URL": relay.endpoint})
    job.wait_for_event("elected")
    second = job.add()
    job.wait_for_checkpoint()
    is_cut = threading.Event()

    def cut_at_the_manifest(method, path):
        if path.endswith("manifest.json") or is_cut.is_set():
            is_cut.set()
            raise OSError("cut")

    relay.on_request = cut_at_the_manifest
    assert job.wait_for_event("elected", 2)["node"] == second.name
    job.wait_for_checkpoint()
    relay.on_request = lambda method, path: None
    job.wait_for_training(2, on=[first, second])
    job.finish()
    assert job.faults == ["node_lost"]


def test_a_coordinator_that_is_done_leaves_the_others_to_their_code_after_the_loop(cluster):
    faults = [fault("gate", 0, None, "end", node=1)]
    job = cluster("2", steps=10, reduce_at_end=False, faults=faults)
    first = job.add()
    job.wait_for_event("elected")
    second = job.add()
    second.wait_for_gate()
    job.wait_for(lambda: has_no_rank(first), "the first rank to exit")
    first.process.terminate()
    first.finish(75)
    job.wait_for_event("elected", 2)
    second.open_gate(0)
    job.finish()
    assert len(second.events("rank_started")) == 1 and len(second.said("end")) == 1
    assert listed("status", job.url)[0]["status"] == "finished"

    late = job.add()
    late.finish()
    assert late.said("end") and not late.said("step")


def test_a_script_that_keeps_taking_its_node_down_is_given_up_on(node):
    faults = [fault("kill_node", 3, times=99)]
    for _ in range(2):
        job = node.run("--max-restarts=0", ranks=1, faults=faults).finish(-signal.SIGKILL)
        assert job.said("injected")
    assert "did not come back" in node.run("--max-restarts=0", ranks=1, faults=faults).error(70)


def test_a_node_whose_arguments_are_mistyped_is_refused_alone(cluster, tmp_path):
    (script := tmp_path / "strict.py").write_text(
        "import argparse, sys\nif 'typo' in sys.argv[1]:\n    argparse.ArgumentParser().parse_args()\n"
        "import os, time\nwhile os.environ['WORLD_SIZE'] != '1':\n    time.sleep(1)\n"
    )
    job = cluster("1:2", FULL_START, script=script)
    right, wrong = job.add(), job.add(typo=1)
    assert "refused its arguments" in wrong.error(2)
    assert [event["node"] for event in right.finish().events("node_refused")] == [wrong.name]
