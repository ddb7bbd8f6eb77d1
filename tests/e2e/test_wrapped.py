"""Models with torch's own collectives. Each ends close to the plain model on one undisturbed rank."""

import pytest
import torch

from outlast.storage import open_store
from outlast.storage.run.weights import Choice, read_weights
from rig import meshes
from rig.jobs import fault, saved_steps


def assert_close(job, other, **choice):
    one, two = (read_weights(open_store(each.url), Choice(**choice), pytest.fail)[0] for each in (job, other))
    torch.testing.assert_close(one, {name: two[name] for name in one}, rtol=1e-3, atol=1e-4)


def run(node, ranks, *flags, **options):
    return node.run("--preload=torch.distributed.fsdp", *flags, script="wrapped.py", ranks=ranks, **options)


def test_a_trainers_checkpoint_moves_between_fsdp_ddp_and_plain_on_any_number_of_ranks(node, undisturbed):
    faults = [
        fault("kill", 3, rank=1),
        fault("nan", 6, rank=0),
        fault("gate", 8, rank=1),
        fault("hang", 12, rank=1),
    ]
    first = run(node, 2, wrapper="fsdp", faults=faults)
    first.wait_for_gate()
    first.process.terminate()
    first.wait_for_event("stopping")
    first.open_gate(8)
    assert first.finish(75).faults == ["crash", "nan", "preempted"]
    assert saved_steps(node.url)[-1] == 8

    second = run(node, 3, "--step-timeout=5s", wrapper="fsdp", faults=faults, steps=18).finish()
    assert [(event["cause"], event["rank"]) for event in second.events("fault")] == [("hang", 1)]
    assert all(event["bytes"] < 10**6 for event in second.events("checkpoint")[1:]), "the table is frozen"
    faults += [fault("kill", 20, rank=0), fault("break", 24, rank=1, where="body")]
    last = run(node, 2, wrapper="ddp", faults=faults, steps=99).finish()
    assert last.faults == ["crash"]

    plain = undisturbed(script="wrapped.py")
    assert_close(last, plain)
    assert_close(last, plain, ema=True)
    assert last.said("end")[0]["validation"] == pytest.approx(plain.said("end")[0]["validation"], rel=1e-3)
    expected = {step["number"]: step for step in plain.said("step")}
    for step in (step for job in (first, second, last) for step in job.said("step")):
        assert step == pytest.approx(expected[step["number"]], rel=1e-3)


@pytest.mark.parametrize("options", [{"exact": False}, {"synced": True}])
def test_an_all_reduce_and_a_synced_norm_come_close_too(node, undisturbed, options):
    job = run(node, 4, faults=[fault("kill", 7, rank=1)], **options).finish()
    assert job.faults == ["crash"]
    assert bool(job.events("restored")) == ("synced" in options)
    assert_close(undisturbed(script="wrapped.py"), job)


def test_a_guard_rolls_back_restarts_and_reshards(node, undisturbed):
    faults = [fault("nan", 7, rank=1), fault("kill", 13, rank=0)]
    first = run(node, 2, guard=True, wrapper="ddp", faults=faults, steps=16).finish()
    assert first.faults == ["nan", "crash"]
    assert [event["step"] for event in first.events("rollback")] == [5]
    assert [end["count"] for end in first.said("end")] == [16, 16]

    second = run(node, 3, guard=True, wrapper="fsdp", faults=[*faults, fault("nan", 22, rank=1)]).finish()
    assert second.faults == ["nan"]
    assert sorted(end["count"] for end in second.said("end")) == [8, 24, 24]
    assert "PerRank state was saved by 2 ranks" in second.events("warning")[0]["message"]
    assert_close(second, undisturbed(script="wrapped.py", guard=True))


@pytest.mark.parametrize(
    ("layout", "guard"),
    [
        ("ddp", True),
        pytest.param("ddp", False, marks=pytest.mark.soak),
        pytest.param("zero", True, marks=pytest.mark.soak),
    ],
)
def test_ddp_on_three_ranks_keeps_its_bits_through_restarts(node, layout, guard):
    """Two ranks would hide a change in the order of the sum."""
    options = {"layout": layout, "guard": guard, "save_every": 4}
    calm = meshes.run(node, 3, url=node.folder / "calm", **options).finish()
    faults = [
        fault("nan", 2 if guard else 1),  # Either way, the same processes do step 1 again.
        fault("kill", 3, rank=0),
        fault("kill", 5, rank=1),
        fault("kill", 7, rank=2, where="update"),
    ]
    job = meshes.run(node, 3, "--max-restarts=6", faults=faults, **options).finish()
    assert job.faults == ["nan", "crash", "crash", "crash"] and job.weights == calm.weights
