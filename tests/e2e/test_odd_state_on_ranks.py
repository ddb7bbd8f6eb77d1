"""State that forward passes make or change, and odd optimizers, on several ranks."""

import pytest

from rig.jobs import fault


def test_a_replaced_rank_and_a_spare_get_all_that_forward_passes_have_changed(node, undisturbed):
    job = node.run(script="odd.py", ranks=3, faults=[fault("kill", 4, rank=0, where="body")]).finish()
    assert job.faults == ["crash"] and not job.events("restored", "warning")
    assert job.weights == undisturbed(script="odd.py").weights


def test_under_a_guard_each_rank_gets_back_its_own_attributes_and_its_part_of_the_optimizer(node):
    calm = node.run(script="odd.py", url=node.folder / "calm", guard=True).finish()
    job = node.run(script="odd.py", guard=True, faults=[fault("kill", 7, rank=1, where="body")]).finish()
    assert job.faults == ["crash"] and job.events("restored")[0]["step"] > 0
    assert job.weights == calm.weights


@pytest.mark.parametrize("parts", [(["LateBuffer"], "adagrad"), ([], "tensor_settings")], ids=str)
def test_what_a_step_has_changed_before_its_update_is_salvaged_as_it_was(node, parts):
    calm = node.run(script="odd.py", url=node.folder / "calm", replicated=parts).finish()
    faults = [fault("kill", 3, rank=1, where="body"), fault("kill", 6, rank=0, where="body")]
    job = node.run(script="odd.py", replicated=parts, faults=faults).finish()
    assert [(each["source"], each["step"]) for each in job.events("restored")] == [
        ("salvage", 2),
        ("salvage", 5),
    ]
    assert job.weights == calm.weights


def test_idle_ranks_and_a_large_stash_are_each_warned_of_once(node):
    job = node.run(script="odd.py", wasteful=True).finish()
    idle, heavy = (event["message"] for event in job.events("warning"))
    assert "Give it micro_size=4" in idle and "in the model, in stash" in heavy
