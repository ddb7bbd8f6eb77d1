"""Under DDP a fault costs the step in flight, however old the last checkpoint is."""

import signal

from rig.jobs import fault
from rig.protected import steps_redone, warnings_of


def sources(*jobs):
    return sorted({(event["step"], event["source"]) for job in jobs for event in job.events("restored")})


def test_a_spare_node_gets_a_lost_nodes_state_and_generators_from_the_survivor(node):
    options = {"script": "loaders.py", "kind": "plain", "noise": 0.1, "loader": {"num_workers": 1}}
    calm = node.run(url=node.folder / "calm", **options)
    faults = [fault("gate", 2), fault("kill_node", 7, rank=1)]

    def start():
        return node.run("--nnodes=2", "--local-addr=127.0.0.1", ranks=1, faults=faults, **options)

    jobs = [start(), start()]
    jobs[0].wait_for(lambda: any(job.said("gate") for job in jobs), "the gate")
    jobs.append(start())
    jobs[0].wait_for(lambda: any(job.events("spare") for job in jobs), "the spare")
    jobs[0].open_gate(2)
    assert jobs[2].finish().weights == calm.finish().weights
    assert sorted(job.process.wait() for job in jobs) == [-9, 0, 0]
    assert sources(*jobs) == [(6, "salvage")]


def test_a_trainer_with_ddp_redoes_no_step(node):
    job = node.run(
        script="wrapped.py", wrapper="ddp", faults=[fault("kill", 3, rank=1), fault("kill", 14)]
    ).finish()
    assert sources(job) == [(2, "salvage"), (13, "salvage")]
    assert steps_redone(job) == [0, 0]


def test_ranks_that_an_error_of_nccl_ends_salvage_their_state_first(node):
    job = node.run(script="wrapped.py", wrapper="ddp", faults=[fault("nccl_error", 3, rank=None)]).finish()
    assert ["NCCL has reported COMM_ERROR" in event["message"] for event in job.events("fault")] == [True]
    assert sources(job) == [(2, "salvage")]


def test_a_guard_without_data_says_once_that_the_position_is_the_scripts_job(node):
    script = node.folder / "no data.py"
    script.write_text(
        "from outlast.trainer import Guard\n"
        "guard, failed = Guard({'best': {}}, save_every=2), set()\n"
        "for step in guard.steps(12):\n"
        "    guard.check(loss=float('nan') if step in {4, 8} - failed else 0)\n"
        "    failed.add(step)\n"
    )
    job = node.run(ranks=1, script=script).finish()
    assert job.faults == ["nan", "nan"]
    (warning,) = warnings_of(job)
    assert "the script must move its own data" in warning


def test_a_preempted_node_that_vanishes_within_a_step_leaves_no_peer_waiting(node):
    flags = "--nnodes=1:2", "--local-addr=127.0.0.1", "--rdzv-conf=last_call_timeout=60"
    options = {"script": "wrapped.py", "wrapper": "ddp", "faults": [fault("hang", 3, rank=None, node="b")]}
    survivor = node.run(*flags, ranks=1, env={"NODE": "a"}, **options)
    survivor.wait_for_event("elected")
    leaving = node.run(*flags, ranks=1, env={"NODE": "b"}, **options)
    leaving.wait_for(lambda: leaving.said("injected"), "the step that never ends")
    leaving.process.terminate()
    survivor.wait_for_event("fault")
    leaving.process.send_signal(signal.SIGSTOP)
    assert survivor.finish().faults == ["preempted"]
    assert sources(survivor) == [(2, "salvage")]
