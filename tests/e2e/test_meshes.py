"""Each parallel layout trains as one plain process does, and its checkpoints load under any other."""

import pytest

from rig.jobs import fault
from rig.meshes import assert_close, restores, run, start_nodes
from rig.protected import warnings_of

soak = pytest.mark.soak


@pytest.mark.parametrize(
    "stages",
    [
        [("fsdp_tp", 4), ("tp", 2), ("hsdp", 4)],
        pytest.param(
            [("plain", 3), ("tp", 4), ("ddp", 2), ("fsdp_tp", 4), ("fsdp", 3), ("plain", 1)], marks=soak
        ),
    ],
    ids=["short", "long"],
)
def test_a_trainer_clips_averages_and_validates_alike_in_every_layout(node, undisturbed, stages):
    plain = undisturbed(script="meshes.py")
    expected = {step["number"]: (step["loss"], step["grad_norm"]) for step in plain.said("step")}
    for number, (layout, ranks) in enumerate(stages, 1):
        job = run(node, ranks, layout=layout, steps=12 * number // len(stages)).finish()
        for step in job.said("step"):
            assert (step["loss"], step["grad_norm"]) == pytest.approx(expected[step["number"]], rel=1e-4)
        assert not job.faults
    assert_close(job, plain)
    assert_close(job, plain, ema=True)
    assert job.said("end")[0]["validation"] == pytest.approx(plain.said("end")[0]["validation"], rel=1e-4)


@pytest.mark.parametrize(
    "stages",
    [
        [("zero", 2), ("zero", 3), ("tp", 4)],
        pytest.param(
            [("fsdp_tp", 4), ("zero", 3), ("hsdp", 4), ("zero", 2), ("zero", 1), ("plain", 1)], marks=soak
        ),
    ],
    ids=["short", "long"],
)
def test_a_guard_trains_alike_in_every_layout_and_with_a_divided_optimizer(node, undisturbed, stages):
    for number, (layout, ranks) in enumerate(stages, 1):
        job = run(node, ranks, guard=True, layout=layout, steps=12 * number // len(stages)).finish()
        assert not job.faults and not warnings_of(job)
    assert_close(job, undisturbed(script="meshes.py", guard=True))


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=soak)])
def test_a_pipeline_resumes_from_memory_and_from_storage_but_only_on_as_many_ranks(node, undisturbed, ranks):
    options = {"guard": True, "layout": "pipeline"}
    first = run(node, ranks, steps=8, faults=[fault("kill", 5, rank=1)], **options).finish()
    last = run(node, ranks, **options).finish()
    assert restores(first) + restores(last) == [(4, "snapshot"), (8, "checkpoint")]
    assert_close(last, undisturbed(script="meshes.py", guard=True))
    if ranks == 4:
        assert "saved by 4 ranks, and cannot be loaded by 2" in run(node, 2, steps=20, **options).error(2)


@soak
def test_ranks_that_share_a_batch_also_share_their_dropout(node, undisturbed):
    job = run(node, 4, layout="tp", dropout=0.3).finish()
    assert_close(job, undisturbed(script="meshes.py", dropout=0.3))


@soak
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"layout": "half"}, "cannot tell which ranks share a batch"),
        ({"layout": "pipeline"}, "under a Guard"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(node, options, words):
    assert words in run(node, 4, **options).error(2)


@soak
def test_a_resize_forms_only_a_size_that_the_mesh_allows_and_a_spare_serves_its_shards(node, undisturbed):
    jobs = start_nodes(node, 4, "1:4", layout="fsdp_tp", faults=[fault("kill_node", 7, rank=3)])
    job = jobs[0].finish()
    assert [event["world_size"] for event in job.events("resized")] == [4, 2]
    assert restores(job) == [(6, "snapshot")]
    assert_close(job, undisturbed(script="meshes.py"))
