import pytest

from outlast.trainer.memory.budget import Budget


def snapshots_in(seconds, step_s, *cost):
    budget, taken = Budget(size=0, now=0), 0
    for _ in range(5):
        budget.note_cost(*cost)
    for step in range(1, round(seconds / step_s) + 1):
        if budget.allows(step * step_s):
            budget.spend(step * step_s)
            taken += 1
    return taken


@pytest.mark.parametrize("copy_s", [0.002, 0.05, 1.5])
def test_copies_take_nearly_two_percent_of_the_time_and_no_more(copy_s):
    assert 0.016 < snapshots_in(3000, 0.08, copy_s) * copy_s / 3000 < 0.02


def test_the_agents_work_counts_only_against_a_rank_that_keeps_its_core_busy():
    alone = snapshots_in(1000, 0.08, 0.01)
    assert snapshots_in(1000, 0.08, 0.01, 0.03, 0.5) == alone
    assert snapshots_in(1000, 0.08, 0.01, 0.03, 1.0) == pytest.approx(alone / 4, rel=0.01)


def test_the_agents_work_is_limited_beside_an_idle_rank_too():
    assert snapshots_in(1000, 0.08, 0.001, 0.3, 0.0) * 0.3 / 1000 == pytest.approx(0.15, rel=0.01)
