"""Jobs of several nodes whose ranks can only start together."""

import json
import os
import signal

from rig.jobs import OUTLAST, SCRIPTS, fault, listed, saved_steps
from rig.waiting import free_port


def test_an_unchanged_script_is_restarted_whenever_its_nodes_change(cluster):
    job = cluster("1:3", "--max-restarts=0", "--rdzv-conf=last_call_timeout=0", script="ddp.py", endless=True)

    def wait_for_world(size):
        job.wait_for_training(size, on=job.living)

    first = job.add()
    wait_for_world(1)
    second, third = job.add(ranks=2), job.add()
    wait_for_world(4)
    third.process.terminate()
    third.finish(75)
    wait_for_world(3)
    # The survivor's ranks fail before it has a coordinator to tell. That is no crash of theirs.
    job.kill(first)
    wait_for_world(2)
    (job.folder / "stop").touch()
    second.finish()
    assert job.faults == ["preempted", "node_lost"]

    late = job.add("--nnodes=2")
    assert "the run had finished" in late.wait_for_event("waiting")["message"]
    late.process.terminate()
    late.finish(75)
    assert listed("status", job.url)[0]["status"] == "finished"

    starts = job.said("start")
    assert all(start["warm"] and not start["earlier_keys"] for start in starts)
    whole = [start["env"] for start in starts if start["env"]["WORLD_SIZE"] == "4"]
    assert sorted(env["RANK"] for env in whole) == list("0123")
    assert len({(env["MASTER_PORT"], env["TORCHELASTIC_RESTART_COUNT"]) for env in whole}) == 1
    assert third.said("start")[0]["env"]["LOCAL_WORLD_SIZE"] == "1"


def test_a_trainer_with_a_collective_before_its_loop_saves_before_it_is_resized(cluster):
    job = cluster("1:2", "--rdzv-conf=last_call_timeout=0", barrier_first=True, save_every=10_000)
    first = job.add()
    job.wait_for_training(1)
    second = job.add()
    job.wait_for_training(2, on=job.jobs)
    first.process.terminate()
    first.finish(75)
    job.wait_for_training(1, on=[second])
    job.finish()
    assert len(job.events("restored")) == 2
    assert not any(step["replayed"] for step in job.said("step"))


def test_such_a_trainer_survives_a_crash_while_it_is_saving_for_a_new_node(cluster):
    job = cluster("1:2", "--rdzv-conf=last_call_timeout=0", barrier_first=True, faults=[fault("gate", 5)])
    first = job.add()
    first.wait_for_gate()
    job.add()
    job.wait_for_event("node_joined", 2)
    job.wait_for_metric("outlast_spare_nodes", 1)
    os.kill(first.pid_of(0), signal.SIGKILL)
    job.wait_for_training(2, on=job.jobs)
    job.finish()
    assert job.faults == ["crash"]


def torchrun(node, *flags, script="ddp.py", **options):
    command = [
        *OUTLAST,
        "run",
        "--metrics-port=0",
        "--nnodes=2",
        *flags,
        SCRIPTS / script,
        json.dumps(options),
    ]
    return node.start(command, incubated=True)


def test_a_static_torchrun_command_line_works_as_typed(node):
    flags = ["--master_addr=localhost", f"--master_port={free_port()}"]
    faults = [fault("raise", 6, rank=1)]
    second, first = (torchrun(node, *flags, f"--node_rank={rank}", faults=faults) for rank in (1, 0))
    assert first.finish().weights == second.finish().weights
    for rank, job in enumerate((first, second)):
        assert [(each["env"]["GROUP_RANK"], each["env"]["RANK"]) for each in job.said("start")] == [
            (str(rank),) * 2
        ] * 2
        assert [(event["cause"], event["rank"]) for event in job.events("fault")] == [("crash", 1)]


def test_a_trainer_at_a_fixed_endpoint_needs_storage_that_all_nodes_share(node):
    flags = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-id=7"]
    here = torchrun(node, *flags, script="train.py")
    (elsewhere := node.folder / "elsewhere").mkdir()
    there = node.start(["env", "-C", elsewhere, *here.process.args])
    for job in (here, there):
        assert "Give all nodes one --run-url" in job.error(2)
        assert "--secret-file" in job.events("warning")[0]["message"]


def test_a_fixed_coordinator_saves_before_it_leaves(node):
    flags = ["--nnodes=1:2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    flags.append("--rdzv-conf=last_call_timeout=60,join_timeout=60")
    (secret := node.folder / "the secret").write_text("correct horse battery staple\n")
    flags.append(f"--secret-file={secret}")
    options = {"script": "train.py", "endless": True, "pace_s": 0.05, "save_every": 10_000}
    first, second = (torchrun(node, *flags, f"--node-rank={rank}", **options) for rank in (0, 1))
    second.wait_for_step(5)
    first.process.terminate()
    first.finish(75)
    assert not first.events("warning")
    run = node.folder / "outlast-runs/train"
    assert saved_steps(run)[-1] == first.said("step")[-1]["number"]
    stored = b"".join(path.read_bytes() for path in run.rglob("*") if path.is_file())
    assert b"horse" not in stored + (first.stderr + second.stderr).encode()
