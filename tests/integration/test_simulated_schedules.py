"""Random faults on the real control code. `python -m simulator SEED`, run in tests/, replays a seed."""

import collections
import os

import pytest

from outlast.daemon.control.run_state import RunState
from outlast.storage.run import journal
from outlast.storage.run.heartbeat import HeartbeatMonitor
from outlast.storage.run.run import Run
from simulator import Violation, simulate
from simulator.faults import FAULTS

BLOCKS, SEEDS_IN_A_BLOCK = 6, 350 * int(os.environ.get("FUZZ_FACTOR", 1))


@pytest.mark.fuzz
@pytest.mark.parametrize("block", range(BLOCKS))
def test_no_schedule_violates_an_invariant(block):
    fired, events = collections.Counter(), set()
    for seed in range(block * SEEDS_IN_A_BLOCK, (block + 1) * SEEDS_IN_A_BLOCK):
        job = simulate(seed)
        fired += job.fired
        events |= {event["kind"] for event in job.events()}
    assert [fault.__name__ for fault in FAULTS if fired[fault.__name__] < 10] == []
    assert events >= {"resigned", "rollback", "skip", "incident", "restored", "storage_recovered", "stopped"}


def test_a_seed_fixes_the_whole_schedule():
    def trace_of(seed):
        simulate(seed, trace=(lines := []).append)
        return lines

    assert all(trace_of(seed) == trace_of(seed) != trace_of(seed + 1) for seed in range(10))


def append_after_any_writer(patch):
    append = journal.Journal.append
    patch.setattr(journal.Journal, "append", lambda self, record: (self.read(), append(self, record)))


def trust_a_create_that_succeeded(patch):
    def confirm(self, number):
        self._number = number
        return self._numbers()

    patch.setattr(journal.Journal, "_confirm", confirm)


def plan_without_the_journal(patch):
    patch.setattr(RunState, "has_unjournalled_decision", False)


def prune_what_earlier_terms_committed(patch):
    prune = Run.prune
    patch.setattr(Run, "prune", lambda self: (self._retired.update(self.earlier.folders()), prune(self)))


def never_time_a_silence(patch):
    read = HeartbeatMonitor.read
    patch.setattr(HeartbeatMonitor, "read", lambda self, term: (self.skip_gap(), read(self, term))[1])


@pytest.mark.parametrize(
    ("bug", "invariant"),
    [
        (append_after_any_writer, "one writer per term"),
        (trust_a_create_that_succeeded, "no lost commit"),
        (prune_what_earlier_terms_committed, "no lost commit"),
        (plan_without_the_journal, "no plan before its decision is stored"),
        (never_time_a_silence, "progress once faults stop"),
    ],
)
def test_a_bug_is_caught_and_its_seed_is_named(monkeypatch, bug, invariant):
    bug(monkeypatch)
    for seed in range(400):
        try:
            simulate(seed)
        except Violation as violation:
            assert str(violation).startswith(f"seed {seed}: ")
            if violation.invariant == invariant:
                return
    pytest.fail("no schedule has caught it")
