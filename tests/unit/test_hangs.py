"""The HangDetector's decisions, on a clock of the test's own."""

import pytest

from outlast.daemon.coordinator.deadlock import find_deadlock
from outlast.daemon.health.hangs import HangDetector
from outlast.daemon.health.peer_errors import is_waiting
from outlast.daemon.settings import Timeouts
from outlast.ops.ipc.rank_progress import Phase, RankProgress
from outlast.trainer.api.guard_workload import GuardWorkload
from outlast.trainer.common.results import unpack
from outlast.trainer.common.tensors import numbers_in
from outlast.trainer.data.batches import read
from outlast.trainer.distributed.gradients import is_finite
from outlast.trainer.integrations.workload import FrameworkWorkload


class Rank:
    def __init__(self, number, phase):
        self.number, self.in_world, self.progress = number, number, RankProgress()
        self.hello = None
        self.progress.show(phase, step=7)

    def is_stopped(self):
        return False

    def stack(self):
        return ""


def first_blamed(detector, ranks, seconds):
    for now in seconds:
        for rank in ranks:
            if rank.progress.phase is Phase.AWAITING_PEERS:
                rank.progress.show_alive()
        if found := detector.check(ranks, now, uses_trainer=True, all_present=True):
            return found[0], now
        if found := detector.stuck and find_deadlock(detector.stuck):
            return next(rank for rank in ranks if rank.number == found[0]), now
    return None


def test_a_rank_that_waited_for_a_hung_one_gets_time_to_regroup():
    detector = HangDetector(Timeouts(step_s=10), now=0)
    waiting, hung = Rank(0, Phase.AWAITING_PEERS), Rank(1, Phase.COMPUTING)
    assert first_blamed(detector, [waiting, hung], range(30)) == (hung, 11)
    assert first_blamed(detector, [waiting], range(12, 30)) == (waiting, 21)


def test_time_that_the_agent_itself_spent_frozen_is_not_held_against_a_rank():
    detector, rank = HangDetector(Timeouts(step_s=10), now=0), Rank(0, Phase.COMPUTING)
    assert first_blamed(detector, [rank], [0, 1, 500, 501]) is None


@pytest.mark.parametrize(
    "function", [numbers_in, unpack, is_finite, GuardWorkload.agree, FrameworkWorkload.agree, read]
)
def test_a_rank_that_reads_its_device_is_taken_to_wait_for_its_peers(function):
    code = function.__code__
    stack = f'Current thread:\n  File "{code.co_filename}", line 7 in {code.co_name}\n'
    assert is_waiting(stack) == (function is not read)
