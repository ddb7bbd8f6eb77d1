"""Buckets leave during the backward pass, and the sum keeps its bits."""

import pytest

from rig.jobs import fault

# A peer is killed, and another runs out of memory, with buckets in flight.
FAULTS = [fault("kill", 3, rank=1, where="backward"), fault("allocate", 10, where="backward")]


def steps_of_first_rank(job):
    return {step["number"]: step for step in job.said("step") if step["rank"] == 0}


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((2, 1, 1), {}),
        pytest.param((3,), {"weighted": True}, marks=pytest.mark.soak),
        pytest.param((2,), {}, marks=pytest.mark.soak),
        pytest.param((1, 1, 1, 1, 1), {}, marks=pytest.mark.soak),
    ],
    ids=str,
)
def test_any_nodes_give_the_bits_of_one_rank(node, undisturbed, sizes, options):
    flags = f"--nnodes={len(sizes)}", "--local-addr=127.0.0.1", "--no-auto-preload"
    jobs = [node.run(*flags, script="buckets.py", ranks=size, faults=FAULTS, **options) for size in sizes]
    assert [job.finish().faults for job in jobs] == [["crash", "oom"]] * len(jobs)
    assert {job.weights for job in jobs} == {undisturbed(script="buckets.py", **options).weights}
    steps = max(map(steps_of_first_rank, jobs), key=len)
    assert steps[1]["early"] == 0 < steps[2]["early"]
    assert steps[5]["buckets"] == 2 * steps[7]["buckets"], "the shared weight has the step done again, once"


@pytest.mark.soak
def test_an_all_reduce_overlaps_too_and_repeats_on_the_same_ranks(node):
    calm = node.run(script="buckets.py", ranks=3, exact=False, url=node.folder / "calm").finish()
    job = node.run(script="buckets.py", ranks=3, exact=False, faults=FAULTS).finish()
    assert job.faults == ["crash", "oom"] and job.weights == calm.weights
    assert steps_of_first_rank(calm)[2]["early"] > 0
