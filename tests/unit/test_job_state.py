from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from outlast.daemon.control import inputs
from outlast.daemon.control.effects import RankId
from outlast.daemon.control.inputs import Goal, TermPhase
from outlast.daemon.control.job_state import JobPhase, JobState, advance
from outlast.ops.ipc.messages import Fault, Plan, Position, Ready, Regroup, RegroupSoon

A, B, SPARE = RANKS = [RankId(None, number) for number in range(3)]


def ready(served_step=-1, **fields):
    return Ready(position=None, served_step=served_step, **fields)


def plan(action):
    return Plan(run_id="", term=1, generation=1, world_size=2, position=Position(0, 0, 0), action=action)


def after(state, *events):
    """The last state, and all that was sent on the way."""
    sent = []
    for event in events:
        state, sends = advance(state, event)
        sent += [(send.rank, send.message) for send in sends]
    return state, sent


TRAINING, _ = after(
    JobState(term=TermPhase.ACTIVE),
    *(inputs.RankEntered(rank, restart_together=False) for rank in RANKS),
    *(inputs.RankReady(rank, ready()) for rank in RANKS),
    inputs.RanksMet(),
    inputs.PlanMade(plan("train"), (A, B)),
)


def test_a_plan_numbers_its_ranks_and_leaves_a_spare_waiting():
    state, sent = after(TRAINING, inputs.PlanMade(plan("save"), (B, A)))
    assert [(rank, message.rank) for rank, message in sent] == [(B, 0), (A, 1)]
    assert state.job is JobPhase.SAVING and [state.is_busy(rank) for rank in RANKS] == [True, True, False]


def test_peers_may_finish_the_step_that_a_ready_rank_has_served_until_an_earlier_one_is_called():
    state, sent = after(TRAINING, inputs.RankReady(A, ready(7)), inputs.Interrupt(8), inputs.RankLost(A))
    assert sent == [(B, Regroup(7)), (B, Regroup(-1))]
    assert state.job is JobPhase.FORMING and state.has_changed


def test_a_spare_disturbs_nobody_and_its_old_fault_is_dropped():
    fault = Fault(kind="nan", step=3, message="")
    state, sent = after(TRAINING, inputs.RankReady(SPARE, ready(fault=fault)))
    assert state.ranks[SPARE].fault is None
    state, more = after(state, inputs.RankLost(SPARE))
    assert state.job is JobPhase.TRAINING and sent + more == []


def test_a_stop_and_a_handover_overlap_and_ask_for_one_regroup():
    state, sent = after(TRAINING, inputs.GoalSet(Goal.STOP), inputs.TermMoved(TermPhase.HANDING_OVER))
    assert (state.goal, state.term, sent) == (Goal.STOP, TermPhase.HANDING_OVER, [(A, RegroupSoon())])


def test_a_restart_is_called_off_only_if_ranks_can_start_alone():
    events = inputs.RestartNeeded(), inputs.RanksMet()
    assert not after(TRAINING, *events)[0].must_restart
    assert after(replace(TRAINING, restart_together=True), *events)[0].must_restart


def test_the_end_of_a_loop_forgets_its_ranks_and_keeps_the_goal():
    state, sent = after(replace(TRAINING, goal=Goal.STOP), inputs.PlanMade(plan("finish"), (A, B)))
    assert (state.job, state.goal, state.ranks, state.has_met) == (JobPhase.FINISHED, Goal.STOP, {}, False)
    assert [rank for rank, _ in sent] == [A, B]


def test_a_spare_that_is_ready_after_the_loop_does_not_undo_its_end():
    assert after(JobState(), inputs.LoopFinished(), inputs.Formed(can_train=False))[0].is_after_loop


ranks, steps = st.sampled_from(RANKS), st.integers(-1, 5)
events = st.one_of(
    st.builds(inputs.RankReady, ranks, steps.map(ready)),
    st.builds(inputs.RankLost, ranks),
    st.builds(inputs.RankExited, ranks, steps, st.booleans()),
    st.builds(inputs.Interrupt, steps),
    st.builds(inputs.InterruptSoon),
    st.builds(inputs.StartedOver),
    st.builds(inputs.GoalSet, st.sampled_from(Goal)),
    st.builds(inputs.TermMoved, st.sampled_from(TermPhase)),
)


@given(st.lists(events, max_size=12))
def test_no_input_changes_an_old_state_moves_a_term_back_or_interrupts_a_waiting_rank(events):
    state = TRAINING
    for event in events:
        before, (new, sends) = repr(state), advance(state, event)
        assert repr(state) == before
        assert new.term >= state.term and new.goal >= state.goal
        assert all(new.is_busy(send.rank) for send in sends)
        assert new.is_running == (new.is_busy(A) and new.is_busy(B))
        state = new
