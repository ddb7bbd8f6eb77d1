"""Which checkpoints refill the budget of restarts."""

import pytest

from outlast.daemon.control.fault_policy import Limits, decide
from outlast.ops.errors import GaveUp
from outlast.ops.ipc.messages import Fault
from outlast.ops.schema.stored import CheckpointRef, Span
from outlast.storage.run.record import Retention, RunRecord, committed


def saved(record, step):
    ref = CheckpointRef(folder=f"{step}", step=step, cursor=step, time=0, size=0, manifest_hash="")
    return committed(record, ref, Retention(), save_every=10)


def failed(record, step, kind="crash"):
    fault = Fault(kind=kind, step=step, message="", batch=Span(step - 1, step))
    return decide(record, fault, Limits(3, 8), list(record.checkpoints)).record


@pytest.fixture
def record():
    return saved(RunRecord(run_id=""), 0)


@pytest.mark.parametrize("kinds", [["crash"], ["hang"], ["crash", "node_lost"]], ids=str)
def test_a_run_goes_on_although_a_fault_overtakes_each_upload(record, kinds):
    restarts = []
    for step in range(10, 200, 10):
        for number, kind in enumerate(kinds, 1):
            record = failed(record, step + number, kind)
        record = saved(record, step)
        restarts.append(record.budget.restarts)
    assert set(restarts) == {0, 1}


def test_a_step_that_always_fails_is_given_up_on_after_an_earlier_fault(record):
    record = saved(failed(failed(record, 5), 25), 24)
    for _ in range(3):
        record = saved(failed(record, 25), 24)
    with pytest.raises(GaveUp):
        failed(record, 25)


def test_a_checkpoint_before_poisoned_weights_refills_nothing_after_an_earlier_crash(record):
    record = saved(failed(failed(record, 5), 25, "poisoned"), 20)
    assert (record.budget.restarts, record.budget.rollbacks) == (1, 1)


def test_a_crash_before_the_restore_does_not_hide_the_step_of_a_later_one(record):
    """The planner asks for an early save only just past that step."""
    assert failed(failed(saved(record, 20), 0), 25).budget.step == 25
