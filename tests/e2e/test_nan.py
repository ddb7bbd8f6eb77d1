from pathlib import Path

import safetensors.torch

from outlast.storage import Journal, open_store
from rig.jobs import fault, listed


def test_a_nan_in_one_ranks_loss_or_gradient_costs_one_attempt(node, undisturbed):
    faults = [fault("nan", 1, rank=1), fault("nan", 7, rank=2, where="backward"), fault("nan", 40, rank=0)]
    job = node.run(ranks=3, faults=faults).finish()
    assert [(event["cause"], event["step"]) for event in job.events("fault")] == [
        ("nan", s) for s in (1, 7, 40)
    ]
    assert not job.events("skip", "rollback")
    assert job.weights == undisturbed().weights


def test_a_poisoned_buffer_is_never_committed(node, undisturbed):
    job = node.run(faults=[fault("poison_buffer", 3, rank=0, where="body")]).finish()
    (found,) = job.events("fault")
    assert (found["cause"], found["step"]) == ("nan", 10)
    assert "running_mean" in found["message"]
    assert [event["step"] for event in job.events("rollback")] == [0]
    assert job.weights == undisturbed().weights


def test_a_sample_that_always_gives_nan_is_saved_and_skipped(node, undisturbed):
    job = node.run(steps=12, bad_samples=[17], workers=1, faults=[fault("kill", 9, rank=1)]).finish()
    skips, incidents = job.events("skip"), job.events("incident")
    assert [skip["start"] // 101 for skip in skips][:3] == [0, 1, 2], "one skip in each epoch"
    assert len(incidents) == len(skips)
    assert job.said("end")[0]["step"] == 12
    assert job.weights == undisturbed(steps=12, bad_samples=[17], expected_faults=True).weights

    folder = Path(incidents[0]["url"])
    saved = {}
    for file in folder.glob("*.safetensors"):
        saved |= safetensors.torch.load_file(file)
    assert saved["incident/micro_batches/0/batch/0"].isnan().any(dim=1).sum() == 1
    assert saved["model/head.weight"].isfinite().all()
    assert f"incidents/{folder.name}" in Journal(open_store(job.url)).read().folders()


def test_data_that_is_all_nan_exits_70_and_leaves_nothing_skipped_for_the_next_try(node, undisturbed):
    job = node.run(all_nan=True)
    error = job.error(70)
    assert "non-finite" in error and "the loss is nan" in error and "Check the data" in error
    assert set(job.faults) == {"nan"}
    assert listed("status", job.url)[0]["status"] == "failed"
    assert node.run().finish().weights == undisturbed().weights
