"""Scripts with several Trainers or Guards in turn, and scripts that leave a loop unfinished."""

import json
import signal
import sys

from rig.jobs import SCRIPTS, listed

KILLS = [[1, 6], [2, 2], [2, 6], [3, 6]]


def steps_of(jobs, phase):
    steps = [step for job in jobs for step in job.said("step")]
    return [step["number"] for step in steps if (step["phase"], step["rank"]) == (phase, 0)]


def test_a_fault_in_any_phase_changes_no_bit_and_trains_no_finished_phase_again(node, undisturbed):
    job = node.run(script="phases.py", kills=KILLS).finish()
    assert job.faults == ["crash"] * 4
    assert steps_of([job], 2) == steps_of([job], 3) == list(range(1, 9))
    assert [each["step"] for each in job.events("restored") if each["source"] == "salvage"] == [2, 6, 6]
    assert steps_of([job], 1).count(12) == 1
    assert job.weights == undisturbed(script="phases.py").weights
    assert [event["phase"] for event in job.events("phase_started")] == [2, 3]
    assert [each["step"] for each in listed("verify", job.url)] == [12, 8, 0, 4, 8]

    again = node.run(script="phases.py").finish()
    assert not again.said("step") and again.weights == job.weights


def test_a_node_lost_in_a_later_phase_is_replaced_by_one_that_has_seen_no_phase(node, undisturbed):
    def add(*flags):
        options = {"ranks": 1, "script": "phases.py", "kills": [[2, 6]], "with_agent": True}
        return node.run("--nnodes=2", "--local-addr=127.0.0.1", *flags, **options)

    (first := add("--node-rank=0")).wait_for_event("elected")
    survivor = add("--node-rank=1")
    first.finish(-signal.SIGKILL)
    newcomer = add().finish()
    assert survivor.finish().weights == newcomer.weights == undisturbed(script="phases.py").weights
    assert survivor.faults == ["node_lost"] and not [s for s in newcomer.said("step") if s["phase"] == 1]


def test_under_plain_python_each_start_goes_on_in_the_phase_that_was_killed(node, undisturbed):
    command = [sys.executable, "-u", str(SCRIPTS / "phases.py"), json.dumps({"kills": KILLS[2:]})]

    def start(code):
        return node.start(command, env={"OUTLAST_RUN_URL": str(node.url)}, incubated=True).finish(code)

    jobs = [start(-signal.SIGKILL), start(-signal.SIGKILL), start(0)]
    assert steps_of(jobs, 1) == list(range(1, 13))
    assert steps_of(jobs, 2) == steps_of(jobs, 3) == [*range(1, 7), *range(5, 9)]
    assert jobs[-1].weights == undisturbed(script="phases.py").weights


def test_a_script_that_ends_while_it_holds_its_loop_is_stopped_and_an_ignored_url_is_named(node):
    (script := node.folder / "held.py").write_text(
        "import sys, torch\nfrom outlast.trainer import Guard, init\ninit()\n"
        "guard = Guard({'model': torch.nn.Linear(2, 2)}, save_every=2, run_url='other')\n"
        "steps = iter(guard.steps(9))\nfor _ in range(5):\n    next(steps)\n"
    )
    job = node.run(script=script).finish()
    assert "other is ignored" in job.events("warning")[0]["message"]
    node.start([sys.executable, script]).finish()
    for url in (node.url, node.folder / "other"):
        (status,) = listed("status", url)
        assert (status["status"], status["checkpoint_step"], status["faults"]) == ("stopped", 4, {})
