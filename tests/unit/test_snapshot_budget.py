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


def test_the_agents_work_counts_only_against_a_rank_that_keeps_its_core_busy():
    alone = snapshots_in(1000, 0.08, 0.01)
    assert snapshots_in(1000, 0.08, 0.01, 0.03, 0.5) == alone
    assert snapshots_in(1000, 0.08, 0.01, 0.03, 1.0) == pytest.approx(alone / 4, rel=0.01)


def test_the_agents_work_is_limited_beside_an_idle_rank_too():
    assert snapshots_in(1000, 0.08, 0.001, 0.3, 0.0) * 0.3 / 1000 == pytest.approx(0.15, rel=0.01)


@pytest.mark.parametrize(("cost_s", "step_s"), [(0.004, 0.08), (0.3, 1), (0.001, 5)])
def test_snapshots_take_at_most_two_percent_and_come_as_often_as_that_allows(cost_s, step_s):
    budget, taken = Budget(size=int(cost_s * 2e9), now=0), 0
    for step in range(1, 1001):
        if budget.allows(step * step_s):
            budget.spend(step * step_s)
            budget.note_cost(cost_s)
            taken += 1
    assert taken == 1000 or 0.017 < taken * cost_s / (1000 * step_s) <= 0.02
    assert taken * cost_s <= 0.02 * 1000 * step_s
