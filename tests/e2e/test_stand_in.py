"""Recovery over the strict stand-in for NCCL, and proof that each of its rules catches its fault."""

import pytest

from rig.jobs import fault

FLAGS = ("--max-restarts=50", "--no-auto-preload")
# Nine warm the group up. A state transfer follows, and then each step has two rounds and its buffers.
FIRST_OF_A_STEP, BUFFERS = 11, 13


def run(node, faults, *flags, mode="silence", **options):
    return node.run(*FLAGS, *flags, ranks=3, env={"STAND_IN_NCCL": mode}, faults=faults, **options).finish()


def in_collective(what, number, rank):
    return fault(what, number, rank=rank, where="nccl")


def replaced(job):
    return [event["rank"] for event in job.events("rank_started")[3:]]


@pytest.mark.parametrize("mode", ["silence", pytest.param("error", marks=pytest.mark.soak)])
def test_an_abort_in_each_collective_in_turn_changes_no_bit(node, undisturbed, mode):
    numbers = [BUFFERS, 1, 14, 10, 15, 11, 16, 8, 12]
    faults = [in_collective("abort", number, place % 3) for place, number in enumerate(numbers)]
    job = run(node, [*faults, in_collective("kill", 17, rank=1)], mode=mode, steps=20)
    assert len(job.said("injected")) == len(numbers) + 1
    assert replaced(job) == [each["rank"] for each in job.said("injected")]
    assert job.weights == undisturbed(steps=20).weights


@pytest.mark.soak
def test_an_error_of_the_ranks_own_is_not_blamed_on_a_peer(node, undisturbed):
    faults = [
        in_collective("out_of_memory", 13, 1),
        in_collective("calloc", 50, 0),
        in_collective("sticky", 30, 2),
    ]
    job = run(node, faults, mode="error")
    assert [(event["cause"], event["rank"]) for event in job.events("fault")] == [
        ("oom", 1),
        ("oom", 0),
        ("crash", 2),
    ]
    assert replaced(job) == [2]
    assert job.weights == undisturbed().weights


@pytest.mark.soak
def test_without_the_confirmation_garbage_reaches_the_weights(node, undisturbed):
    job = run(node, [in_collective("abort", BUFFERS, rank=0)], without="confirming", steps=3)
    assert job.weights != undisturbed(steps=3).weights


@pytest.mark.parametrize("without", [None, pytest.param("deferred abort", marks=pytest.mark.soak)])
def test_a_rank_aborts_only_once_all_have_their_plan(node, without):
    """Rank 0 leaves the step with a whole group, while the others wait in a collective."""
    job = run(node, [fault("lag", 5), fault("allocate", 5)], without=without, steps=8)
    assert "oom" in job.faults
    assert bool(replaced(job)) == bool(without)


@pytest.mark.soak
@pytest.mark.parametrize("without", [None, "warm-up"])
def test_a_peer_that_dies_before_a_first_use_blocks_no_survivor(node, without):
    faults = [in_collective("kill", FIRST_OF_A_STEP - 9 * bool(without), rank=1)]
    job = run(node, faults, "--step-timeout=3s", without=without, steps=8)
    assert ("hang" in job.faults) == bool(without)


@pytest.mark.soak
@pytest.mark.parametrize("without", [None, "variables"])
def test_survivors_outlive_an_error(node, without):
    faults = [in_collective("kill", FIRST_OF_A_STEP, rank=1)]
    job = run(node, faults, mode="error", without=without, pace_s=0.1)
    assert (replaced(job) == [1]) == (not without)


@pytest.mark.soak
def test_an_all_to_all_without_sizes_fails(node):
    job = node.run("--max-restarts=0", ranks=2, env={"STAND_IN_NCCL": "silence"}, without="sizes", steps=2)
    job.wait_for(lambda: "NCCL operation in progress" in job.stderr, "NCCL's error")
    assert not job.said("step")
