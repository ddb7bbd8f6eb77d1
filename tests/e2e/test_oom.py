import itertools
from pathlib import Path

import pytest

from rig.jobs import fault, listed

MIB = 2**20


def test_one_failed_allocation_in_forward_backward_or_update_changes_no_bit(node, undisturbed):
    faults = [
        fault("allocate", 4, rank=1),
        fault("allocate", 14, rank=0, where="backward"),
        fault("allocate", 24, rank=0, where="update"),
    ]
    job = node.run(faults=faults).finish()
    assert job.faults == ["oom"] * 3
    assert len(job.events("rank_started")) == 2
    assert not job.events("split", "restored")
    assert job.weights == undisturbed().weights
    report = Path(job.events("fault")[0]["report"]).read_text()
    assert "can't allocate memory" in report and "optimizer:" in report


def test_a_micro_batch_that_does_not_fit_is_split_and_the_split_outlives_the_agent(node, undisturbed):
    too_large = {"smooth": True, "bytes_per_sample": 100 * MIB}
    first = node.run(steps=20, **too_large).finish()
    assert set(first.faults) == {"oom"}
    assert [event["micro_size"] for event in first.events("split")] == [4, 2]

    second = node.run(**too_large).finish()
    assert not second.faults
    # The samples' token counts differ, so this holds only if the halves are weighted by them.
    whole = undisturbed(smooth=True)
    assert second.said("end")[0]["head"] == pytest.approx(whole.said("end")[0]["head"], abs=1e-5)
    assert second.said("step")[-1]["loss"] == pytest.approx(whole.said("step")[-1]["loss"], abs=1e-5)


EVERY_PLACE = [
    (loop, wrap, where, ranks, tight_ranks)
    for loop, wrap in [("trainer", "plain"), *itertools.product(["trainer", "guard"], ["ddp", "fsdp"])]
    for where in ("forward", "backward", "update")
    for ranks, tight_ranks in [(1, (0,)), (2, (1,)), (2, (0, 1))]
]
# Each loop, wrapper, place and set of ranks comes up in these. `make soak` has the rest.
IN_CI = [
    ("trainer", "plain", "update", 2, (0, 1)),
    ("trainer", "ddp", "forward", 2, (1,)),
    ("trainer", "fsdp", "backward", 1, (0,)),
    ("guard", "ddp", "backward", 2, (0, 1)),
    ("guard", "fsdp", "update", 2, (1,)),
]


@pytest.mark.parametrize(
    ("loop", "wrap", "where", "ranks", "tight_ranks"),
    [pytest.param(*case, marks=() if case in IN_CI else pytest.mark.soak) for case in EVERY_PLACE],
    ids=str,
)
def test_the_micro_batch_is_halved_whatever_the_loop_and_the_wrapper(
    node, loop, wrap, where, ranks, tight_ranks
):
    options = {"loop": loop, "wrap": wrap, "where": where, "tight_ranks": tight_ranks}
    job = node.run("--max-restarts=0", script="tight.py", ranks=ranks, **options).finish()
    assert set(job.faults) == {"oom"}
    assert [event["micro_size"] for event in job.events("split")] == [2]
    assert [end["gap"] < 1e-6 for end in job.said("end")] == [True] * ranks


def test_a_sample_that_does_not_fit_exits_70(node):
    error = node.run(smooth=True, bytes_per_sample=1024 * MIB).error(70)
    assert "one sample in a micro-batch" in error
    assert "can't allocate memory" in error.splitlines()[-1]


def test_the_agents_own_limit_ends_the_largest_rank(node, undisturbed):
    job = node.run("--memory-limit=1.25Gi", faults=[fault("hog", 12, rank=1)]).finish()
    (found,) = job.events("fault")
    assert (found["cause"], found["rank"], found["step"]) == ("oom", 1, 12)
    assert "rank 1, computing" in Path(found["report"]).read_text()
    assert job.weights == undisturbed().weights


def test_sigkill_is_an_oom_only_if_the_kernel_counted_one(node):
    cgroup = node.folder / "cgroup"
    cgroup.mkdir()
    (cgroup / "memory.events").write_text("oom_kill 3\n")
    faults = [fault("kill", 3, rank=1), fault("kernel_oom", 12, rank=1, times=2)]
    job = node.run(f"--cgroup-dir={cgroup}", smooth=True, faults=faults).finish()
    assert job.faults == ["crash", "oom", "oom"]
    assert listed("status", job.url)[0]["splits"] == [{"step": 12, "micro_size": 4}]
