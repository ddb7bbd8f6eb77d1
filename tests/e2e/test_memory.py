"""A sharded model recovers from memory, and falls back to the next source when that is not whole."""

import pytest

from rig.jobs import fault
from rig.meshes import assert_close, restores, run, start_nodes
from rig.protected import steps_redone, warnings_of

soak = pytest.mark.soak


def calm_weights(node, ranks, **options):
    return run(node, ranks, url=node.folder / "calm", **options).finish().weights


@pytest.mark.parametrize("layout", ["fsdp", pytest.param("tp", marks=soak)])
def test_kills_at_the_worst_moments_and_a_flipped_bit_read_nothing_from_storage(node, layout):
    options = {"layout": layout, "steps": 20, "dropout": 0.2}
    faults = [
        fault("kill", 4, rank=1, where="update"),
        fault("kill", 8, where="snapshot"),
        fault("flip", 13, rank=1, where="memory"),
        fault("kill", 13, rank=1),
        fault("gate", 16),
        fault("kill", 17),
    ]
    job = run(node, 2, "--max-restarts=9", faults=faults, **options)
    job.wait_for_gate()
    job.wait_for(lambda: job.metric("outlast_snapshot_step") in (13, 14), "the metric")
    assert job.metric("outlast_snapshot_age_seconds") > 0
    (node.folder / "kill-in-load").touch()
    job.open_gate(16)
    assert job.finish().faults == ["crash"] * 5
    assert restores(job) == [(step, "snapshot") for step in (3, 7, 11, 16)]
    (warning,) = warnings_of(job)
    assert "passing over the snapshot of step 12" in warning and "checksum" in warning
    assert job.weights == calm_weights(node, 2, **options)


def test_a_lost_nodes_shard_comes_from_its_copy_until_both_are_lost(node, undisturbed):
    faults = [
        fault("kill_node", 5, rank=None, node=3),
        *(fault("kill_node", 9, rank=None, node=n) for n in (1, 2)),
    ]
    job = start_nodes(node, 4, "1:4", layout="fsdp", faults=faults)[0].finish()
    assert restores(job) == [(4, "snapshot"), (0, "checkpoint")]
    assert [event["world_size"] for event in job.events("resized")][:2] == [4, 3]
    assert_close(job, undisturbed(script="meshes.py"))


@soak
def test_a_node_lost_while_it_sends_its_copy_leaves_the_copy_before(node, undisturbed):
    options = {"width": 1536, "steps": 6}
    jobs = start_nodes(
        node, 2, "1:2", layout="fsdp", faults=[fault("kill_node", 4, rank=1, where="copy")], **options
    )
    assert restores(jobs[0].finish()) == [(2, "snapshot")]
    expected = undisturbed(script="meshes.py", **options).said("step")[2]["loss"]
    assert jobs[0].said("step")[-4]["loss"] == pytest.approx(expected, rel=1e-2)


@soak
def test_a_flipped_bit_is_mended_from_the_other_node(node):
    faults = [fault("flip", 6, rank=1, where="memory"), fault("kill", 6, rank=1)]
    job = start_nodes(node, 2, "2", layout="fsdp", faults=faults)[0].finish()
    assert restores(job) == [(5, "snapshot")]
    assert job.weights == calm_weights(node, 2, layout="fsdp")


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"guard": True}, marks=soak), pytest.param({"layout": "tp"}, marks=soak)],
    ids=str,
)
def test_replicas_salvage_the_step_before_a_kill_or_a_lost_node(node, undisturbed, options):
    faults = [fault("kill", 4, rank=1), fault("kill_node", 9, rank=3)]
    job = start_nodes(node, 2, "1:2", ranks=2, faults=faults, **{"layout": "hsdp", "eager": False} | options)[
        0
    ]
    assert restores(job.finish()) == [(3, "salvage"), (8, "salvage")]
    assert steps_redone(job) == [0, 0]
    assert_close(job, undisturbed(script="meshes.py", **{"guard": True} if "guard" in options else {}))


@soak
@pytest.mark.parametrize(("layout", "ranks", "source"), [("hsdp", 4, "salvage"), ("fsdp", 2, "snapshot")])
def test_a_frozen_rank_changes_no_bit(node, layout, ranks, source):
    job = run(node, ranks, "--step-timeout=4s", layout=layout, faults=[fault("freeze", 6, rank=1)]).finish()
    assert job.faults == ["hang"] and restores(job) == [(5, source)]
    assert job.weights == calm_weights(node, ranks, layout=layout)


@soak
def test_a_rollback_leaves_the_snapshots_of_its_timeline_behind(node):
    options = {"layout": "fsdp", "guard": True}
    job = run(node, 2, faults=[fault("nan", 8), fault("kill", 1, where="replay")], **options).finish()
    assert job.faults == ["nan", "crash"]
    assert restores(job) == [(0, "checkpoint")] * 2
    assert job.weights == calm_weights(node, 2, **options)


@soak
def test_a_snapshot_that_is_not_finite_is_passed_over(node):
    faults = [fault("poison", 5, where="update"), fault("kill", 6)]
    job = run(node, 2, layout="fsdp", faults=faults).finish()
    assert restores(job) == [(4, "snapshot")]
    assert "non-finite" in warnings_of(job)[0]
    assert job.weights == calm_weights(node, 2, layout="fsdp")


@soak
@pytest.mark.parametrize(
    ("room", "sources"), [("1200Ki", ["snapshot", "checkpoint"]), ("1Ki", ["checkpoint"] * 2)]
)
def test_with_room_for_one_copy_or_none_it_says_so_once_and_goes_on(node, room, sources):
    options = {"layout": "fsdp", "width": 128}
    faults = [fault("kill", 4), fault("kill", 9, where="snapshot" if "snapshot" in sources else "loss")]
    job = run(node, 2, f"--snapshot-memory={room}", faults=faults, **options).finish()
    assert [source for _, source in restores(job)] == sources
    assert sum("there is no room" in warning for warning in warnings_of(job)) == 1
    assert job.weights == calm_weights(node, 2, **options)
