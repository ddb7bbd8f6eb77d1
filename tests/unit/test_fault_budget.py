"""Which checkpoints refill the budget of restarts."""

import pytest
from msgspec.structs import replace

from outlast.daemon.control.fault_policy import Limits, decide
from outlast.daemon.control.planner import Planner
from outlast.daemon.control.run_state import Rules, RunState
from outlast.ops.errors import GaveUp
from outlast.ops.ipc.messages import Fault, Hello, Ready, Shard
from outlast.ops.schema.stored import CheckpointRef, Span
from outlast.storage import Run
from outlast.storage.run.record import Budget, Retention, RunRecord, committed, with_next_phase
from simulator.storage import Bucket


def saved(record, step):
    ref = CheckpointRef(folder=f"{step}", step=step, cursor=step, time=0, size=0, manifest_hash="")
    return committed(record, ref, Retention(), save_every=10)


def failed(record, step, kind="crash", split_from=None):
    fault = Fault(kind=kind, step=step, message="", batch=Span(step - 1, step), split_from=split_from)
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


@pytest.mark.parametrize("kind", ["oom", "poisoned"])
def test_crashes_that_overtake_each_upload_do_not_add_up_rare_faults_of_other_kinds(record, kind):
    for step in range(10, 200, 10):
        if step % 30 == 0:
            record = failed(record, step - 5, kind, split_from=step - 5)
        record = saved(failed(record, step + 1), step)
        assert (record.budget.ooms, record.budget.rollbacks, record.splits) == (0, 0, ())


def test_each_budget_that_runs_low_gets_its_early_save():
    run = Run.open(Bucket(), "train.py")
    run.record = failed(failed(failed(saved(run.record, 0), 5), 25, "poisoned"), 25, "poisoned")
    rules = Rules(script="train.py", retention=Retention(), max_restarts=2)
    state = RunState(run, rules, lambda *_, **__: None)
    state.accept_hello(Hello(identity={}, target="", total_steps=500, micro_size=8, save_every=100))
    ready = Ready(position=None, served_step=-1, shard=Shard())
    assert Planner(state, 60).plan([ready], None).saves_due == (100, 6, 26)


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
    with pytest.raises(GaveUp, match="Only a checkpoint that Outlast has made") as raised:
        for step in range(100, 500, 100):
            record = failed(record, step)
    assert "progress" not in str(raised.value)


@pytest.mark.parametrize("phase", [0, 1, None], ids=["passing through", "behind its peers", "in a new term"])
@pytest.mark.parametrize("kind", ["crash", "oom"])
def test_a_fault_in_a_finished_phase_does_not_count_at_its_step_in_the_current_one(kind, phase):
    run = Run.open(Bucket(), "train.py")
    run.record = saved(with_next_phase(replace(saved(run.record, 500), ended={"500 steps": 500})), 30)
    state = RunState(run, Rules(script="train.py", retention=Retention()), lambda *_, **__: None)
    if phase is not None:
        state.accept_hello(
            Hello(identity={}, target="500 steps", total_steps=500, micro_size=8, save_every=10, phase=phase)
        )
    for _ in range(2):
        state.fault(Fault(kind=kind, step=500, message="", split_from=501), is_in_loop=phase == 0)
    assert (run.record.budget.restarts, run.record.splits) == (2, ())
    assert saved(run.record, 40).budget == Budget()
