import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast.daemon.control.stragglers import STEPS_IN_A_ROW, Stragglers
from outlast.daemon.coordinator.placement import choose, cut_off
from outlast.daemon.coordinator.world_sizes import SizeRule
from outlast.daemon.settings import Pool
from outlast.ops.ipc.messages import ComputeTime
from outlast.ops.schema.stored import MeshShape


@given(st.lists(st.integers(1, 4), max_size=7), st.integers(1, 3), st.integers(0, 3), st.integers(1, 24))
def test_the_largest_allowed_world_is_chosen_and_then_stays(sizes, least, more, divides):
    pool = Pool(min_nodes=least, max_nodes=least + more, world_size_divides=divides)
    worlds = [
        sum(some) for count in range(least, least + more + 1) for some in itertools.combinations(sizes, count)
    ]
    chosen = choose(sizes, pool)
    assert sum(sizes[index] for index in chosen) == max((w for w in worlds if divides % w == 0), default=0)
    assert not chosen or least <= len(chosen) <= least + more

    active_first = [
        sizes[index] for index in sorted(range(len(sizes)), key=lambda index: index not in chosen)
    ]
    assert choose(active_first, pool) == tuple(range(len(chosen)))


@given(st.sets(st.tuples(st.integers(0, 5), st.integers(0, 5)).filter(lambda cut: cut[0] != cut[1])))
def test_no_cut_is_left_among_those_that_train_and_none_of_them_is_swapped_later(cuts):
    left_out = cut_off(dict.fromkeys(range(6), 1), cuts)
    assert all(left_out & set(cut) for cut in cuts)
    assert cut_off({node: int(node not in left_out) for node in range(6)}, cuts) <= left_out


def test_a_straggler_is_judged_by_its_time_for_a_sample_over_several_steps():
    events = []
    stragglers = Stragglers(lambda kind, step, **details: events.append((kind, step, details["node"])))
    stragglers.start_generation(["busy", "usual", "slow", "idle"])
    even = [ComputeTime(32, 0.4), ComputeTime(8, 0.1), ComputeTime(8, 0.1), ComputeTime(0, 0.0)]
    uneven = [*even[:2], ComputeTime(8, 0.3), even[3]]
    almost = [*[uneven] * (STEPS_IN_A_ROW - 1), even]
    for step, compute_times in enumerate([*almost, *[uneven] * 15, *[even] * 15], 1):
        stragglers.observe(step, compute_times)
    assert events == [("straggler", 20, "slow"), ("straggler_recovered", 35, "slow")]


@pytest.mark.parametrize(
    ("shape", "sizes", "failed", "world_size"),
    [
        (MeshShape(8, model_ranks=2), [1] * 7, (), 6),
        (MeshShape(4, model_ranks=4), [1] * 3, (), 2),
        (MeshShape(4, model_ranks=4), [1] * 3, (2,), 1),
        (MeshShape(24, replicas=3), [4] * 5, (), 16),
        (MeshShape(6, replicas=2), [2] * 2, (), 4),
        (MeshShape(4, model_ranks=2, is_pipeline=True), [2] * 3, (), 4),
        (MeshShape(4, model_ranks=2, is_pipeline=True), [2], (), 0),
    ],
)
def test_the_world_size_fits_the_mesh(shape, sizes, failed, world_size):
    chosen = choose(sizes, Pool(max_nodes=8), SizeRule(shape, frozenset(failed), is_binding=True))
    assert sum(sizes[index] for index in chosen) == world_size


def test_the_mesh_of_an_earlier_script_never_keeps_a_job_from_starting():
    rule = SizeRule(MeshShape(4, model_ranks=2), frozenset(), is_binding=False)
    assert choose([1] * 3, Pool(min_nodes=3, max_nodes=3), rule) == (0, 1, 2)
