"""Nodes that race to be coordinator, pause, die and lose replies, stepped one storage call at a time."""

import contextlib
import itertools
import queue
import random
import threading
from functools import partial
from unittest import mock

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from outlast.daemon.control.election import Election, HandshakeFailure
from outlast.daemon.control.run_state import Rules
from outlast.ops.ipc.messages import Contents, Position
from outlast.storage import Journal, Run, StorageError
from outlast.storage.checkpoint.manifest import Upload, write_manifest
from outlast.storage.run import journal
from outlast.storage.run.heartbeat import Progress, write_heartbeat
from outlast.storage.run.record import Retention, committed
from outlast.storage.run.run import new_peer
from simulator.storage import Bucket

EXPIRY_S = 6


class Ended(BaseException):
    pass


class Writer:
    """Tries to be elected, and as coordinator commits and prunes. As a store, it stops before each call."""

    url = "memory"

    def __init__(self, pool):
        self._store, self._pool = pool.store, pool
        self.peer, self.term = new_peer("host", 1), None
        self.is_cut_off = self.is_paused = False
        self._orders, self._stops = queue.SimpleQueue(), queue.SimpleQueue()
        self.error = None
        threading.Thread(target=self._live, daemon=True).start()
        self.is_alive = self._stops.get()

    def advance(self, outcome):
        self._orders.put(outcome)
        self.is_alive = self._stops.get()
        if self.error:
            raise self.error

    def __getattr__(self, name):
        def call(*arguments):
            self._stops.put(True)
            outcome = self._orders.get()
            if outcome == "end":
                raise Ended
            result = None if outcome == "lose the request" else getattr(self._store, name)(*arguments)
            if outcome != "succeed":
                raise StorageError(outcome, refused=False)
            return result

        return call

    def _live(self):
        rules = Rules(script="train.py", retention=Retention())
        election = Election(self, self.peer, rules, "job", EXPIRY_S, self._handshake, self._pool.clock)
        try:
            while True:
                found = persistently(election.poll)
                if isinstance(found, Run):
                    with contextlib.suppress(journal.Deposed):
                        self._coordinate(found)
                    self.term = None
        except Ended:
            pass
        except Exception as error:
            self.error = error
        self.term = None
        self._stops.put(False)

    def _handshake(self, record):
        other = self._pool.writer_of(record.coordinator)
        if self.is_cut_off or other.is_cut_off or other.is_paused:
            return HandshakeFailure.SILENT
        if not other.is_alive:
            return HandshakeFailure.REFUSED
        return "a connection" if other.term == record.term else HandshakeFailure.SILENT

    def _coordinate(self, run):
        self.term = run.record.term
        self._pool.elected.append(self.term)
        for step in itertools.count(1 + max((ref.step for ref in run.record.checkpoints), default=0)):
            folder, position = run.new_folder(step, False), Position(0, step, 0)
            persistently(partial(write_heartbeat, self, self.term, Progress(step)))
            files = persistently(Upload(self, folder, {"0.safetensors": lambda: b"weights"}).attempt)
            ref = persistently(partial(write_manifest, self, folder, position, Contents(b"0", {}), files))
            run.record = committed(run.record, ref, Retention(keep_last=2), save_every=1)
            persistently(run.flush)
            self._pool.acknowledged.append((self.term, ref))
            persistently(run.prune)


def persistently(call):
    while True:
        try:
            return call()
        except StorageError:
            pass


class Interleavings(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.store, self.writers, self.acknowledged = Bucket(), [], []
        self.elected, self.now = [], 0.0
        # So few that a paused writer often wakes to find its next number used and pruned.
        self.pruning = mock.patch.object(journal, "KEPT_ENTRIES", 2)
        self.pruning.start()

    @property
    def living(self):
        return [writer for writer in self.writers if writer.is_alive]

    def clock(self):
        return self.now

    def writer_of(self, peer):
        return next(writer for writer in self.writers if writer.peer == peer)

    @initialize()
    def start_the_first_writer(self):
        self.start_a_writer()

    @precondition(lambda self: len(self.living) < 3)
    @rule()
    def start_a_writer(self):
        self.writers.append(Writer(self))

    @precondition(lambda self: self.living)
    @rule(seed=st.integers(), what=st.sampled_from(["kill", "cut or heal", "cut or heal"]))
    def disturb_a_writer(self, seed, what):
        writer = random.Random(seed).choice(self.living)
        if what == "kill":
            writer.advance("end")
        else:
            writer.is_cut_off = not writer.is_cut_off

    @precondition(lambda self: self.living)
    @rule()
    def calm_brings_one_coordinator_that_stays(self):
        """Even across cuts, because a heartbeat that changes keeps the others from taking over."""

        def take_even_turns(turns):
            for _ in range(turns):
                self.now += EXPIRY_S / 40
                for writer in self.living:
                    writer.advance("succeed")

        for writer in self.writers:
            writer.is_paused = False
        take_even_turns(120)
        terms, commits = len(self.elected), len(self.acknowledged)
        take_even_turns(80)
        assert len(self.elected) == terms and len(self.acknowledged) > commits
        assert sum(writer.term is not None for writer in self.writers) == 1

    @precondition(lambda self: self.living)
    @rule(seed=st.integers())
    def let_the_writers_take_turns(self, seed):
        chance = random.Random(seed)
        for _ in range(4):
            writer = chance.choice(self.living or self.writers)
            for other in self.writers:
                other.is_paused = other is not writer and chance.random() < 0.7
            calls = chance.choice([0, 1, 2, 3, 5, 13, 45])
            last = chance.choice(["succeed", "lose the request", "lose the reply"])
            # The moment between a commit and its pruning is short, and would seldom be hit by chance.
            pause_at = len(self.acknowledged) + 1 if chance.random() < 0.4 else None
            for outcome in [*["succeed"] * calls, last]:
                if writer.is_alive and len(self.acknowledged) != pause_at:
                    self.now += EXPIRY_S / 8
                    writer.advance(outcome)
                    self.no_commit_is_lost()

    @invariant()
    def no_term_has_two_coordinators(self):
        assert len(set(self.elected)) == len(self.elected)

    @invariant()
    def there_is_one_history(self):
        for (term, ref), (next_term, next_ref) in itertools.pairwise(
            sorted(self.acknowledged, key=lambda c: c[0])
        ):
            assert ref.step < next_ref.step, (
                f"terms {term} and {next_term} both committed step {next_ref.step}"
            )

    def no_commit_is_lost(self):
        record = Journal(self.store).read()
        refs = record.checkpoints if record else ()
        for ref in refs:
            assert {f"{ref.folder}/manifest.json", f"{ref.folder}/0.safetensors"} <= self.store.files.keys()
        for _, ref in self.acknowledged:
            assert ref in refs or ref.step < refs[0].step

    def teardown(self):
        for writer in self.living:
            writer.advance("end")
        self.pruning.stop()


TestInterleavings = Interleavings.TestCase
TestInterleavings.settings = settings(max_examples=40, stateful_step_count=16, phases=[Phase.generate])
