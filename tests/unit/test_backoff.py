import itertools
import random

from outlast.ops.backoff import Backoff


def test_delays_double_up_to_the_limit_and_differ_between_nodes():
    nodes = [list(itertools.islice(Backoff(1, 6).delays(), 5)) for _ in range(50)]
    for nominal, delays in zip([1, 2, 4, 6, 6], zip(*nodes, strict=True), strict=True):
        assert all(0.75 * nominal <= delay <= 1.25 * nominal for delay in delays)
        assert len(set(delays)) == len(nodes)


def test_there_is_no_delay_before_a_failure_and_no_overflow_after_many():
    assert Backoff(1, 6).delay_s(0) == 0 and Backoff(1.0, 6).delay_s(10**6) <= 7.5


def test_jitter_leaves_the_scripts_random_numbers_alone():
    state = random.getstate()
    Backoff(1, 6).delay_s(1)
    assert random.getstate() == state
