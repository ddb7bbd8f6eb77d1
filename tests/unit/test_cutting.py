"""How a run's first layout is kept, and cut among other ranks."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast.trainer.loaders.cutting import Cutting
from outlast.trainer.loaders.layout import Layout, settled


def layout(ranks, accumulate, batch_size, rows=100):
    return Layout(ranks=ranks, accumulate=accumulate, batch_size=batch_size, order="distributed", rows=rows)


small = st.integers(1, 6)


@given(small, small, small, st.integers(1, 40), st.none() | small, st.data())
def test_each_row_is_in_one_piece_and_the_portions_add_up(ranks, count, size, world_size, micro_size, data):
    sizes = {(rank, n): data.draw(st.integers(0, size)) for rank in range(ranks) for n in range(count)}
    batches = {key: [(*key, row) for row in range(rows)] for key, rows in sizes.items()}
    pieces = []
    for rank in range(world_size):
        cutting = Cutting.of(layout(ranks, count, size), rank, world_size, micro_size)
        own = cutting.cut(lambda *key: batches[key])
        assert len(own) <= cutting.passes <= (cutting.passes if micro_size else 1)
        assert {row[0] for rows, _ in own for row in rows} <= set(cutting.ranks)
        pieces += own
    assert [row for rows, _ in pieces for row in rows] == [row for rows in batches.values() for row in rows]
    assert sum(portion for _, portion in pieces) == pytest.approx(sum(map(bool, batches.values())))
    assert all(len(rows) <= (micro_size or len(rows)) for rows, _ in pieces)


@pytest.mark.parametrize(
    ("now", "is_kept"),
    [
        (layout(4, 2, 6), True),
        (layout(4, 2, 3), True),
        (layout(4, 1, 6), True),
        (layout(5, 2, 2), True),
        (layout(4, 2, 8), False),
        (layout(4, 5, 6), False),
        (layout(2, 2, 3), False),
        (layout(4, 2, 6, rows=99), False),
    ],
)
def test_the_first_layout_is_kept_only_if_a_resize_explains_the_difference(now, is_kept):
    first = layout(2, 2, 6)
    assert settled(now, Layout.of_identity(first.identity())) == (first if is_kept else now)
