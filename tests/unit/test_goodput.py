import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast.daemon.control.goodput import GoodputTracker
from outlast.ops.schema.tally import Tally


class Driver:
    """A GoodputTracker with a clock that only `wait` moves."""

    def __init__(self, losing_to="startup", **tally):
        self.now = 0
        self.goodput = GoodputTracker(Tally(time=time.time() + 60, **tally), losing_to, lambda: self.now)

    def wait(self, seconds, is_waiting=False):
        self.now += seconds
        self.goodput.advance(is_waiting)

    def train(self, *steps, stall_s=0):
        self.goodput.resume()
        for step in steps:
            self.wait(2 + stall_s)
            self.goodput.step_done(step, stall_s=stall_s)


def test_each_second_goes_to_what_it_was_spent_on():
    driver = Driver()
    goodput = driver.goodput
    driver.wait(8)
    driver.train(1, 2, 3)
    driver.train(4, stall_s=1)
    driver.wait(30)
    goodput.lose_time_to("hang")
    driver.wait(3)
    driver.train(3, 4, 5)
    driver.wait(7)
    goodput.validated(5)
    goodput.lose_time_to("preempted")
    driver.wait(2)
    goodput.step_done(6)  # The step in flight is no sign that the run has recovered.
    driver.wait(100, is_waiting=True)
    driver.wait(5)
    driver.train(7)
    driver.wait(4)
    goodput.close()

    tally = goodput.tally
    lost = {"startup": 10, "checkpoint": 1, "hang": 37, "waiting": 100, "preempted": 5, "shutdown": 4}
    assert (tally.lost_s, tally.useful_s) == (lost, 6 * 2 + 7)
    assert (tally.steps, tally.steps_redone) == (9, 2)


def test_a_new_term_charges_the_gap_but_not_the_steps_that_were_done_in_it():
    earlier = Tally(time=time.time() - 50, useful_s=20, furthest_step=10, step_s=2)
    goodput = GoodputTracker(earlier, "node_lost", lambda: 0)
    goodput.step_done(13)
    assert goodput.tally.useful_s == pytest.approx(26)
    assert goodput.tally.lost_s == {"node_lost": pytest.approx(50 - 6, abs=5)}
    assert goodput.losing_to == "node_lost"


def test_a_fault_while_a_rollback_is_made_up_for_is_charged_only_its_own_time():
    driver = Driver("preempted", furthest_step=50, step_s=2)
    driver.goodput.undone_step = 50
    driver.wait(7)
    driver.train(*range(1, 11))
    driver.goodput.lose_time_to("crash")
    driver.wait(3)
    driver.train(*range(11, 52))
    assert driver.goodput.tally.lost_s == {"preempted": 7, "crash": 3, "rollback": 100}


@given(
    st.lists(st.tuples(st.sampled_from(["blame", "step", "wait", "validate", "resume"]), st.integers(0, 9)))
)
def test_no_figure_falls_and_no_second_is_lost_or_counted_twice(happenings):
    driver = Driver()
    goodput = driver.goodput
    for what, number in happenings:
        before = goodput.tally
        driver.wait(number, is_waiting=what == "wait")
        {
            "blame": lambda _: goodput.lose_time_to("crash"),
            "step": lambda step: goodput.step_done(step, stall_s=step % 3),
            "validate": goodput.validated,
        }.get(what, lambda _: goodput.resume())(number)
        after = goodput.tally
        assert after.useful_s >= before.useful_s
        assert all(after.lost_s[cause] >= seconds for cause, seconds in before.lost_s.items())
    goodput.close()
    assert goodput.tally.total_s == pytest.approx(driver.now)
