"""Buckets leave during the backward pass, and the sum keeps its bits."""

import pytest

from rig.gpus import environment_of
from rig.jobs import fault

# A peer is killed, and another runs out of memory, with buckets in flight.
FAULTS = [fault("kill", 3, rank=1, where="backward"), fault("allocate", 10, where="backward")]


def run_on(node, sizes, env=None, **options):
    flags = f"--nnodes={len(sizes)}", "--local-addr=127.0.0.1", "--no-auto-preload"
    jobs = [node.run(*flags, script="buckets.py", ranks=size, env=env, **options) for size in sizes]
    return [job.finish() for job in jobs]


def steps_of_first_rank(job):
    return {step["number"]: step for step in job.said("step") if step["rank"] == 0}


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((2, 1, 1), {}),
        pytest.param((1, 2), {"weighted": True}, marks=pytest.mark.soak),
        pytest.param((1, 1), {}, marks=pytest.mark.soak),
        pytest.param((1, 1, 1, 1, 1), {}, marks=pytest.mark.soak),
    ],
    ids=str,
)
def test_any_nodes_give_the_bits_of_one_rank(node, undisturbed, sizes, options):
    jobs = run_on(node, sizes, faults=FAULTS, **options)
    assert [job.faults for job in jobs] == [["crash", "oom"]] * len(jobs)
    assert {job.weights for job in jobs} == {undisturbed(script="buckets.py", **options).weights}
    steps = max(map(steps_of_first_rank, jobs), key=len)
    assert steps[1]["early"] == 0 < steps[2]["early"]
    assert steps[5]["buckets"] == 2 * steps[7]["buckets"], "the shared weight has the step done again, once"


def test_the_cpu_ranks_of_one_node_sum_a_small_model_in_one_bucket(node, undisturbed):
    (job,) = run_on(node, (2,), faults=FAULTS)
    assert job.faults == ["crash", "oom"] and job.weights == undisturbed(script="buckets.py").weights
    assert steps_of_first_rank(job)[2]["buckets"] == 1


@pytest.mark.soak
def test_an_all_reduce_over_nccl_overlaps_too_and_repeats_on_the_same_ranks(node):
    options = {"exact": False, "env": environment_of("cpu", 0)}
    (calm,) = run_on(node, (3,), url=node.folder / "calm", **options)
    (job,) = run_on(node, (3,), faults=FAULTS, **options)
    assert job.faults == ["crash", "oom"] and job.weights == calm.weights
    assert steps_of_first_rank(calm)[2]["early"] > 0
