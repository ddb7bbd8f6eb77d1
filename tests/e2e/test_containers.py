"""An agent as it starts in a pod."""

import psutil

from rig.jobs import fault, outlast, saved_steps
from rig.servers import as_pid_one
from rig.waiting import free_port


def test_as_pid_one_it_reaps_orphans_and_saves_on_sigterm(node):
    faults = [fault("spawn", 2), fault("kill", 3)]
    job = node.run(prefix=as_pid_one(), ranks=1, endless=True, pace_s=0.05, faults=faults)
    job.wait_for_step(5)
    (agent,) = psutil.Process(job.process.pid).children()
    assert job.events("started")[0]["node"].endswith("-1") and job.faults == ["crash"]
    job.wait_for(lambda: len(agent.children(recursive=True)) == 3, "the fork server, preloader and rank")
    assert "saved step" in outlast("save", node.url).out, "although its process cannot be seen from here"
    agent.terminate()
    assert saved_steps(job.finish(75).url)[-1] == job.said("step")[-1]["number"]


def test_it_waits_for_the_agent_that_it_replaces(node, undisturbed):
    old = node.run(ranks=1, faults=[fault("gate", 12)])
    old.wait_for_gate()
    new = node.run("--open-timeout=5m", ranks=1)
    assert "is going on" in new.wait_for_event("warning")["message"]
    old.process.terminate()
    old.wait_for_event("stopping")
    old.open_gate(12)
    old.finish(75)
    assert new.finish().weights == undisturbed().weights and new.said("step")[0]["number"] == 13


def test_it_waits_for_storage_until_it_is_told_to_go(node):
    silent = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}"}
    job = node.run(
        "--open-timeout=5m", "--nnodes=1:2", "--local-addr=127.0.0.1", url="s3://runs/a", env=silent
    )
    assert "cannot write to s3://runs/a" in job.wait_for_event("warning")["message"]
    job.process.terminate()
    job.finish(75)
