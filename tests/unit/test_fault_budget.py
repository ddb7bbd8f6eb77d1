"""Which checkpoints refill the budget of restarts."""

import pytest
from msgspec.structs import replace

from outlast.daemon.control.fault_policy import Limits, decide
from outlast.daemon.control.run_state import Rules, RunState
from outlast.ops.errors import GaveUp
from outlast.ops.ipc.messages import Fault, Hello
from outlast.ops.schema.stored import CheckpointRef, Span
from outlast.storage import Run
from outlast.storage.run.record import Budget, Retention, RunRecord, committed, with_next_phase
from simulator.storage import Bucket


def saved(record, step):
    ref = CheckpointRef(folder=f"{step}", step=step, cursor=step, time=0, size=0, manifest_hash="")
    return committed(record, ref, Retention(), save_every=10)


def failed(record, step, kind="crash"):
    fault = Fault(kind=kind, step=step, message="", batch=Span(step - 1, step))
    return decide(record, fault, Limits(3, 8), list(record.checkpoints)).record


@pytest.fixture
def record():
    return saved(RunRecord(run_id=""), 0)


@pytest.mark.parametrize("kinds", ["crash", "hang", "oom", "crash node_lost", "crash nan", "nan crash"])
def test_a_run_goes_on_although_a_fault_overtakes_each_upload(record, kinds):
    restarts = []
    for step in range(10, 200, 10):
        for number, kind in enumerate(kinds.split(), 1):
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


def test_a_checkpoint_between_a_crash_and_poisoned_weights_refills_only_the_restarts(record):
    record = saved(failed(failed(record, 5), 25, "poisoned"), 20)
    assert (record.budget.restarts, record.budget.rollbacks) == (0, 1)


def test_a_crash_before_the_restore_does_not_hide_the_step_of_a_later_one(record):
    """The planner asks for an early save only just past that step."""
    assert failed(failed(saved(record, 20), 0), 25).budget.restart_step == 25


def test_a_script_with_its_own_checkpoints_is_not_said_to_have_made_no_progress():
    record = RunRecord(run_id="")
    with pytest.raises(GaveUp, match="counts them all") as raised:
        for step in range(100, 500, 100):
            record = failed(record, step)
    assert "progress" not in str(raised.value)


@pytest.mark.parametrize("has_hello", [True, False], ids=["after its loop", "in a new term"])
@pytest.mark.parametrize("kind", ["crash", "oom"])
def test_a_fault_in_a_finished_phase_does_not_count_at_its_step_in_the_current_one(kind, has_hello):
    run = Run.open(Bucket(), "train.py")
    run.record = saved(with_next_phase(replace(saved(run.record, 500), ended={"500 steps": 500})), 30)
    state = RunState(run, Rules(script="train.py", retention=Retention()), lambda *_, **__: None)
    if has_hello:
        state.accept_hello(
            Hello(identity={}, target="500 steps", total_steps=500, micro_size=8, save_every=10)
        )
    for _ in range(2):
        state.fault(Fault(kind=kind, step=500, message="", split_from=501))
    assert (run.record.budget.restarts, run.record.splits) == (2, ())
    assert saved(run.record, 40).budget == Budget()
