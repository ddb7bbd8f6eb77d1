import os
import signal
from pathlib import Path

import psutil
import pytest

from rig.jobs import fault, listed, saved_steps
from rig.waiting import is_gone, wait_until


def test_the_rank_that_hangs_is_named_with_its_stack_while_scrapes_answer(node, undisturbed):
    slow_but_not_hung = [fault("dawdle", 0, rank=2, where="start"), fault("dawdle", 1, rank=2)]
    faults = [*slow_but_not_hung, fault("hang", 12, rank=1)]
    job = node.run("--step-timeout=4s", ranks=3, pause_s=5, faults=faults)
    job.wait_for(lambda: len(job.said("injected")) == 3, "the hang")
    assert job.get("/healthz")[0] == 200
    assert job.metric('outlast_faults_total{cause="node_lost"}') == 0
    job.finish()

    (found,) = job.events("fault")
    assert (found["cause"], found["rank"], found["step"]) == ("hang", 1, 12)
    assert "blocked_for_ever" in found["stack"]
    assert "blocked_for_ever" in Path(found["report"]).read_text()
    assert job.weights == undisturbed().weights


def test_metrics_and_budgets_outlive_the_agent_and_ports_are_loopback_only(node):
    faults = [fault("raise", 14, rank=1, times=99)]
    first = node.run("--max-restarts=50", faults=faults)
    first.wait_for_event("checkpoint", step=10)
    wait_until(lambda: listed("status", node.url)[0]["faults"].get("crash", 0) >= 2, "two crashes")
    first.process.kill()
    first.process.wait()
    crashes = listed("status", node.url)[0]["faults"]["crash"]

    second = node.run("--max-restarts=2", faults=[*faults, fault("gate", 12)])
    second.wait_for_gate()
    second.wait_for(lambda: second.metric("outlast_step") == 11 and second.get("/readyz")[0] == 200)
    assert second.metric('outlast_faults_total{cause="crash"}') == crashes
    assert second.metric("outlast_world_size") == 2
    assert second.metric("outlast_checkpoint_step") == 10
    agent = psutil.Process(second.process.pid)
    sockets = [
        each for process in (agent, *agent.children(recursive=True)) for each in process.net_connections()
    ]
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    second.open_gate(12)
    assert "without progress" in second.error(70)
    assert second.faults == ["node_lost", "crash"]


def test_giving_up_ends_with_the_users_first_traceback_and_no_secret(node):
    job = node.run(
        "--max-restarts=2", faults=[fault("raise", 14, rank=1, times=99)], env={"MY_TOKEN": "hunter2222"}
    )
    error = job.error(70)
    assert job.faults == ["crash"] * 3
    first_pid = next(event["pid"] for event in job.events("rank_started") if event["rank"] == 1)
    assert error.splitlines()[-1] == f"ValueError: the script's own bug, in process {first_pid}, with ***"
    assert "runpy" not in error
    stored = b"".join(path.read_bytes() for path in node.url.rglob("*") if path.is_file())
    assert b"the script's own bug" in stored
    assert b"hunter2222" not in stored + job.stderr.encode()
    assert saved_steps(job.url) == [0, 10]


def test_signals_save_and_exit_and_spend_no_budget(node, undisturbed):
    gates = [fault("gate", step) for step in (13, 24)]
    for step, number, code in ((13, signal.SIGTERM, 75), (24, signal.SIGINT, 130)):
        job = node.run("--max-restarts=0", workers=2, faults=gates)
        job.wait_for_gate()
        agent = psutil.Process(job.process.pid)
        everyone = [*agent.children(recursive=True), agent]
        for process in everyone:
            process.send_signal(number)
        job.wait_for_event("stopping")
        job.open_gate(step)
        job.finish(code)
        assert saved_steps(job.url)[-1] == step
        assert not job.said("end"), "code after the loop is for a finished run"
        assert job.faults == (["preempted"] if number == signal.SIGTERM else [])
        assert all(is_gone(process.pid) for process in everyone)
    assert node.run("--max-restarts=0").finish().weights == undisturbed().weights


def test_sigterm_saves_without_a_rank_that_is_stuck(node):
    job = node.run("--shutdown-timeout=24s", ranks=3, faults=[fault("hang", 14, rank=0)])
    job.wait_for(lambda: job.said("injected"), "the hang")
    job.process.terminate()
    job.finish(75)
    assert saved_steps(job.url)[-1] == 13


def test_sigterm_saves_while_a_replacement_is_still_starting(node):
    (node.folder / "injected-1-1").write_text("x")
    job = node.run(faults=[fault("gate", 14, rank=1), fault("hang", 0, rank=1, where="start")])
    job.wait_for_gate()
    (node.folder / "injected-1-1").unlink()
    os.kill(job.pid_of(1), signal.SIGKILL)
    job.wait_for(lambda: len(job.said("injected")) == 2, "the replacement")
    job.process.terminate()
    job.finish(75)
    assert saved_steps(job.url)[-1] == 13


@pytest.mark.parametrize("how", ["agent", "plain python"])
def test_sigterm_saves_during_a_pause(node, how):
    job = node.run(ranks=1, pause_s=3600) if how == "agent" else node.python(pause_s=3600)
    job.wait_for(lambda: job.said("paused"), "the pause")
    job.process.terminate()
    job.finish(75)
    assert saved_steps(job.url)[-1] == 3
    assert not job.said("end")


def test_sigterm_before_any_rank_exists(node):
    job = node.run(cold=True)
    job.wait_for_event("started")
    assert job.get("/readyz")[0] == 503
    job.process.terminate()
    job.finish(75)
    assert listed("status", job.url)[0]["status"] == "preempted"


def test_sigterm_saves_under_plain_python(node):
    job = node.python(faults=[fault("gate", 13)])
    job.wait_for_gate()
    job.process.terminate()
    job.open_gate(13)
    job.finish(75)
    assert saved_steps(job.url)[-1] == 13


def test_nothing_outlives_a_killed_rank_or_a_killed_agent(node):
    faults = [fault("spawn", 3, rank=None), fault("gate", 4, rank=None), fault("freeze", 8, rank=0)]
    job = node.run(workers=1, faults=faults)
    job.wait_for_gate(2)
    family = [child.pid for child in psutil.Process(job.pid_of(1)).children(recursive=True)]
    assert len(family) >= 3
    os.kill(job.pid_of(1), signal.SIGKILL)
    wait_until(lambda: all(map(is_gone, family)), "the rank's children to go")

    job.open_gate(4)
    job.wait_for(lambda: psutil.Process(job.pid_of(0)).status() == psutil.STATUS_STOPPED, "the freeze")
    everyone = [child.pid for child in psutil.Process(job.process.pid).children(recursive=True)]
    held = [os.readlink(path) for path in Path(f"/proc/{job.pid_of(0)}/fd").iterdir()]
    shared = [target for target in held if "outlast-slot" in target]
    assert shared and all(target.endswith("(deleted)") for target in shared)
    job.process.kill()
    wait_until(lambda: all(map(is_gone, everyone)), "every process to go")


@pytest.mark.parametrize("how", ["break", "exit"])
def test_one_rank_leaving_the_loop_ends_it_for_all(node, how):
    faults = [fault(how, 13, rank=1, where="body")]
    job = node.run("--max-restarts=0", ranks=3, faults=faults, reduce_at_end=how == "break").finish()
    assert [end["step"] for end in job.said("end")] == [13] * (3 if how == "break" else 2)
    assert saved_steps(job.url)[-1] == 13
    assert not job.faults


def test_a_rank_that_blocks_on_its_way_out_of_the_loop_is_a_hang(node, undisturbed):
    faults = [fault("raise", 13, rank=1, where="body"), fault("hang", 0, rank=1, where="handler")]
    job = node.run("--step-timeout=4s", faults=faults).finish()
    assert [(event["cause"], event["rank"]) for event in job.events("fault")] == [("hang", 1)]
    assert job.weights == undisturbed().weights


def test_a_script_that_exits_in_its_loop_has_not_finished(node):
    job = node.run(ranks=1, faults=[fault("exit", 13, where="body")]).finish()
    assert job.events("warning")[0]["message"] == "steps 11 to 13 could not be saved"
    assert listed("status", job.url)[0]["status"] == "stopped"


def test_a_hang_in_the_first_step_of_a_new_pool_is_held_to_the_start_timeout(node, undisturbed):
    node.run(steps=10).finish()
    job = node.run("--step-timeout=4s", "--start-timeout=10s", faults=[fault("hang", 11, rank=1)]).finish()
    (found,) = job.events("fault")
    assert (found["cause"], found["rank"], found["step"]) == ("hang", 1, 11)
    assert "--start-timeout" in found["message"]
    assert job.weights == undisturbed().weights


def test_giving_up_on_a_hang_ends_with_its_stack(node):
    error = node.run("--max-restarts=0", "--step-timeout=3s", faults=[fault("hang", 3, rank=1)]).error(70)
    assert "rank 1 made no progress" in error and "blocked_for_ever" in error


def test_ranks_that_wait_past_the_collective_timeout_regroup_with_no_fault(node, undisturbed):
    job = node.run(ranks=3, collective_timeout_s=1, faults=[fault("dawdle", 12)]).finish()
    assert not job.faults and len(job.events("rank_started")) == 3
    assert max(step["generation"] for step in job.said("step")) > job.said("step")[0]["generation"]
    assert job.weights == undisturbed().weights
