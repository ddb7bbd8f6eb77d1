import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rig.schedules import follow, sum_on_one_rank, traffic


@given(
    st.lists(st.integers(1, 4), min_size=1, max_size=7).filter(lambda sizes: sum(sizes) > 1),
    st.integers(1, 60),
)
@example([1, 1, 1], 6)
@example([8, 8], 48)
@example([3, 1, 4], 2)
def test_every_rank_ends_with_the_sum_that_one_rank_makes(node_sizes, leaves):
    total = sum_on_one_rank(range(leaves))
    for received in follow(tuple(node_sizes), leaves):
        assert received == [(column, total) for column in range(len(received))]


def test_the_tree_is_the_documented_one():
    assert sum_on_one_rank(range(7)) == "(((0 1) (2 3)) ((4 5) 6))"


@pytest.mark.parametrize(("nodes", "rounds"), [(2, 4), (8, 6)])
def test_little_more_crosses_between_nodes_than_in_a_ring(nodes, rounds):
    assert traffic((8,) * nodes, 8 * nodes) == (
        rounds,
        pytest.approx((nodes - 1) / nodes / (1 - 1 / (8 * nodes))),
    )
    assert all(traffic((8,) * nodes, 8 * nodes * each)[1] <= 1.25 for each in (2, 3, 4, 6, 8))
