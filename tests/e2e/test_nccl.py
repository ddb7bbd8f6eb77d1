"""What `make gpu-test` checks with several ranks. Each test is rehearsed on the CPU, over the stand-in."""

import functools
import time
from types import SimpleNamespace

import pytest

from rig import meshes
from rig.cluster import Cluster
from rig.gpus import environment_of, needs_gpu
from rig.jobs import fault
from rig.nccl import MONITOR_KILLS_AFTER_S


@pytest.fixture
def backend(device):
    return SimpleNamespace(cuda=device == "cuda", env=functools.partial(environment_of, device))


@pytest.fixture
def start(node, undisturbed, backend):
    def make(nodes, nnodes, width=16, **options):
        model = {"hashes": True, "cuda": backend.cuda, "width": width}

        def reference(step):
            job = undisturbed(steps=step, save_every=10_000, **model)
            return {each["number"]: each["hash"] for each in job.said("step")}

        flags = "--max-restarts=50", "--rdzv-conf=last_call_timeout=20"
        job = Cluster(node, node.url, reference, nnodes, *flags, **model, **options)
        for number in range(nodes):
            job.add(f"--node-rank={number}", env=backend.env(number))
        return job

    return make


def pids(job):
    return {step["pid"] for step in job.said("step")}


def test_two_ranks_connect(start):
    job = start(2, "2")
    job.wait_for_training(2)
    job.finish()


def test_kills_at_every_moment_and_a_leave_and_a_join_change_no_bit(start, backend):
    faults = [  # Every fifth step has a micro-batch for rank 0 alone.
        fault("kill", 4, rank=None, node=1),
        fault("kill", 9, rank=None, node=2, where="exchange"),
        fault("kill", 14, rank=None, node=1, where="backward"),
        fault("kill", 14, rank=None, node=2, where="forming"),
        fault("kill", 19, rank=None, node=1),
        fault("kill", 18, rank=None, where="transfer", node=2),
    ]
    job = start(3, "2:3", faults=faults, width=2**16)  # Wide enough for several buckets.
    job.wait_for(lambda: job.step > 25, "the faults")
    assert len(job.said("injected")) >= 5
    job.jobs[2].process.terminate()
    job.wait_for_training(2)
    job.add(env=backend.env(2))
    job.wait_for_training(3)
    job.finish()
    assert len(pids(job.jobs[0])) == 1


def test_survivors_live_on_after_an_error_and_regroups_leak_nothing(start, backend):
    faults = [fault("kill", 25 * number - 1, rank=None, node=1 + number % 2) for number in range(1, 11)]
    job = start(3, "3", faults=faults, pace_s=0.01)
    job.wait_for_event("fault")
    outlived_at = time.monotonic() + (30 if backend.cuda else 3 * MONITOR_KILLS_AFTER_S)
    job.wait_for(lambda: job.step > 270 and time.monotonic() > outlived_at, "the end of the faults")
    job.finish()
    steps = {step["number"]: step for step in job.jobs[0].said("step")}
    assert job.faults == ["crash"] * 10 and len(pids(job.jobs[0])) == 1
    for name, slack in (("threads", 8), ("fds", 16), ("device_bytes", 512 * 2**20)):
        assert steps[270][name] <= steps[45][name] + slack, name


@pytest.mark.parametrize("loop", ["trainer", "guard"])
@pytest.mark.parametrize(("layout", "source"), [("ddp", "salvage"), ("fsdp", "snapshot")])
def test_a_wrapped_model_survives_a_kill_from_memory(node, backend, layout, source, loop):
    def train(url, faults):
        options = {
            "layout": layout,
            "guard": loop == "guard",
            "cuda": backend.cuda,
            "faults": faults,
            "width": 4096 if backend.cuda else 8,
            "url": url,
        }
        nodes = 3 if layout == "ddp" else 2  # Only three show whether DDP has its buckets back.
        flags = f"--nnodes={nodes}", "--local-addr=127.0.0.1"
        jobs = [meshes.run(node, 1, *flags, env=backend.env(number), **options) for number in range(nodes)]
        for job in jobs:
            job.finish()
        return jobs[0]

    calm, job = train(node.folder / "calm", []), train(node.url, [fault("kill", 7, rank=1)])
    assert meshes.restores(job) == [(6, source)]
    assert job.weights == calm.weights


@needs_gpu
def test_a_collective_that_times_out_restarts_an_unchanged_script(node):
    flags = "--nnodes=2", "--local-addr=127.0.0.1"
    jobs = [
        node.run(*flags, ranks=1, script="nccl_timeout.py", env=environment_of("cuda", number))
        for number in range(2)
    ]
    assert [job.finish().weights for job in jobs] == [4, 4]
    assert {"NCCL has reported TIMEOUT" in each["message"] for each in jobs[0].events("fault")} == {True}
