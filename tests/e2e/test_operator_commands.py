"""`outlast save`, `stop` and `rollback`, on runs that are going on and on runs that are not."""

import json
import signal
from pathlib import Path

from outlast.storage import open_store
from rig.cluster import signal_node
from rig.jobs import OUTLAST, fault, listed, outlast, saved_steps
from rig.trainers import assert_same_bits, events


def steer(verb, url, *flags):
    result = outlast(verb, url, "--json", *flags)
    assert result.code == 0, result.err
    return json.loads(result.out)


def test_a_job_is_saved_rolled_back_through_an_election_and_stopped(cluster, node):
    job = cluster("1:2", "--rdzv-conf=last_call_timeout=60", "--keep-last=9", save_every=10_000)
    job.start(3)
    job.wait_for_training(2)
    watcher = node.start([*OUTLAST, "status", job.url, "--watch", "--json", "--interval=200ms"])

    step = job.step
    saved = steer("save", job.url)["step"]
    assert saved >= step and saved_steps(job.url) == [0, saved]
    job.wait_for_training(2)
    assert steer("save", job.url)["step"] > saved
    assert f"Its newest are: 0, {saved}," in outlast("rollback", job.url, f"--step={saved + 9999}").err

    # The request is left for a coordinator that never reads it.
    job.freeze(coordinator := job.coordinator)
    rolling_back = node.start([*OUTLAST, "rollback", job.url, f"--step={saved}"])
    job.wait_for(lambda: open_store(job.url).keys("requests"), "the request")
    job.kill(coordinator)
    assert f"rolled back to step {saved}" in rolling_back.finish().stdout
    assert job.wait_for_event("restored")["step"] == saved
    job.wait_for_training(2, on=job.living)
    assert saved_steps(job.url) == [0, saved] and len(job.events("rollback")) == 1

    living = job.living
    stopped = steer("stop", job.url)
    for each in living:
        each.finish(0)
    assert stopped == {"status": "stopped", "step": living[0].said("step")[-1]["number"]}
    assert not job.said("end"), "code after the loop is for a finished run"
    assert job.faults == ["node_lost"] and not open_store(job.url).keys("requests")
    seen = [json.loads(line) for line in watcher.finish().stdout.splitlines()]
    assert (seen[0]["status"], seen[-1]["status"]) == ("running", "stopped")
    assert listed("status", job.url)[0]["lost_seconds"]["rollback"] > 0

    job.add("--rdzv-conf=last_call_timeout=0")
    job.wait_for_training(1)
    job.finish()


def test_a_guard_on_two_ranks_is_rolled_back_and_stopped_between_steps(node):
    faults = [fault("lag", None, times=10**6)]
    job = node.run(
        "--keep-last=99", script="wrapped.py", guard=True, wrapper="ddp", steps=10**6, faults=faults
    )
    job.wait_for_event("checkpoint", step=5)
    steer("rollback", node.url, "--step=5")
    assert job.wait_for_event("restored")["step"] == 5
    stopped = steer("stop", node.url)
    job.finish(0)
    assert stopped["step"] == job.events("stopped")[0]["step"] >= 5
    assert not job.faults and not job.said("end") and len(job.events("rank_started")) == 2


def test_a_script_under_plain_python_is_steered_too(node, undisturbed):
    job = node.python(endless=True, pace_s=0.05, save_every=10_000)
    job.wait_for_step(2)
    saved = steer("save", node.url)["step"]
    job.wait_for_step(saved + 2)
    steer("rollback", node.url, f"--step={saved}")
    job.wait_for(lambda: any(step["replayed"] for step in job.said("step")), "the steps to be redone")
    stopped = steer("stop", node.url)
    assert stopped == {"status": "stopped", "step": job.finish(0).said("step")[-1]["number"]}
    assert not job.said("end") and not job.faults

    steer("rollback", node.url, "--step=0")
    assert node.python().finish().weights == undisturbed().weights


def test_an_unchanged_script_cannot_be_saved_and_is_stopped_by_sigterm(node):
    job = node.run(script="ddp.py", endless=True)
    job.wait_for_step(3)
    refused = outlast("save", node.url)
    assert refused.code == 2 and "only it can save" in refused.err
    assert steer("stop", node.url) == {"status": "stopped", "step": None}
    assert not job.finish(0).faults and not job.said("end")
    assert listed("status", node.url)[0]["useful_seconds"] > 0


def test_a_run_whose_agent_is_frozen_is_stopped_and_the_agent_then_commits_nothing(node):
    job = node.run(ranks=1, endless=True, pace_s=0.05)
    job.wait_for_event("checkpoint", step=10)
    signal_node(job, signal.SIGSTOP)
    try:
        timed_out = outlast("save", node.url, "--timeout=1s")
        assert timed_out.code == 70 and "has not answered" in timed_out.err
        silent = outlast("save", node.url)
        assert silent.code == 70 and "its agents are silent" in silent.err
        stopped = steer("stop", node.url)
    finally:
        signal_node(job, signal.SIGCONT)
    assert "taken over" in job.error(70)
    assert listed("status", node.url)[0]["faults"] == {"node_lost": 1}
    assert (listed("status", node.url)[0]["status"], saved_steps(node.url)[-1]) == (
        "stopped",
        stopped["step"],
    )


def test_a_stop_lets_the_code_after_the_loop_end(node):
    job = node.run("--shutdown-timeout=5m", faults=[fault("gate", 0, where="end")])
    job.wait_for_gate()
    stopping = node.start([*OUTLAST, "stop", node.url])
    job.wait_for_event("stop_requested")
    job.open_gate(0)
    assert len(job.finish().said("end")) == 2 and "has finished" in stopping.finish().stdout


def test_a_killed_run_is_shown_as_silent_and_at_the_step_that_it_is_rolled_back_to(node):
    job = node.run("--keep-last=99", ranks=1, endless=True, pace_s=0.05)
    job.wait_for_event("checkpoint", step=10)
    job.wait_for(lambda: listed("status", node.url)[0]["step"] % 10, "a heartbeat")
    signal_node(job, signal.SIGKILL)
    job.process.wait()
    assert "when it is started" in outlast("rollback", node.url, "--step=0").out
    (status,) = listed("status", node.url)
    assert (status["status"], status["silent"], status["step"]) == ("running", True, 0)


def test_a_job_that_waits_for_its_first_nodes_has_nothing_to_save(node):
    node.run("--nnodes=2", "--local-addr=127.0.0.1").wait_for_event("waiting")
    refused = outlast("save", node.url)
    assert refused.code == 2 and "waiting for nodes" in refused.err


def test_a_finished_run_is_rolled_back_and_trained_again(make):
    (first := make()).fit(20)
    url = first.url
    assert steer("save", url) | {"url": ""} == {"step": 20, "url": "", "live": False}
    assert steer("stop", url) == {"status": "finished", "step": 20}

    (damaged,) = Path(listed("checkpoints", url)[1]["url"]).glob("*.safetensors")
    damaged.write_bytes(b"")
    refused = outlast("rollback", url, "--step=15")
    assert refused.code == 70 and "Nothing was changed" in refused.err and saved_steps(url) == [10, 15, 20]

    assert steer("rollback", url, "--step=10") == {"step": 10, "timeline": 1, "status": "stopped"}
    assert listed("status", url)[0]["step"] == 10 and listed("events", url)[-1]["kind"] == "rollback"
    again = make()
    assert [step.number for step in again.steps(20)] == list(range(11, 21))
    assert_same_bits(again, first)
    assert listed("status", url)[0]["steps_redone"] == 10 and len(events(again, "rollback")) == 1
