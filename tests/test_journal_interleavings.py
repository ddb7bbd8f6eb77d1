"""Writers that race, pause and lose replies, stepped one storage call at a time."""

import itertools
import queue
import random
import threading
from unittest import mock

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from outlast.ops.messages import Contents, Position
from outlast.storage import Journal, Run, StorageError, Store, journal
from outlast.storage.checkpoint import Upload
from outlast.storage.record import Retention, committed


class Memory(Store):
    url = "memory"

    def __init__(self):
        self.files = {}

    def read(self, key):
        return self.files.get(key)

    def write(self, key, data):
        self.files[key] = data

    def create(self, key, data):
        if key in self.files:
            return False
        self.files[key] = data
        return True

    def keys(self, folder):
        return sorted(key for key in self.files if key.startswith(f"{folder}/"))

    def delete(self, key):
        self.files.pop(key, None)


class Ended(BaseException):
    pass


class Writer:
    """Opens the run, then commits and prunes for ever. It is its own store, and stops before each call."""

    url = "memory"

    def __init__(self, store, acknowledge):
        self._store, self._acknowledge = store, acknowledge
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
        try:
            run = persistently(lambda: Run.open(self, "train.py"))
            for step in itertools.count(1 + max((ref.step for ref in run.record.checkpoints), default=0)):
                folder, files = run.new_folder(step, False), {"0.safetensors": lambda: b"weights"}
                ref = persistently(
                    Upload(self, folder, Position(0, step, 0), Contents(b"0", {}), files).attempt
                )
                run.record = committed(run.record, ref, Retention(keep_last=2), save_every=1)
                persistently(run.flush)
                self._acknowledge(run.record.term, ref)
                persistently(run.prune)
        except (journal.Deposed, Ended):
            pass
        except Exception as error:
            self.error = error
        self._stops.put(False)


def persistently(call):
    while True:
        try:
            return call()
        except StorageError:
            pass


class Interleavings(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.store, self.writers, self.acknowledged = Memory(), [], []
        # So few that a paused writer often wakes to find its next number used and pruned.
        self.pruning = mock.patch.object(journal, "KEPT_ENTRIES", 2)
        self.pruning.start()

    @property
    def living(self):
        return [writer for writer in self.writers if writer.is_alive]

    @initialize()
    def start_the_first_writer(self):
        self.start_a_writer()

    @precondition(lambda self: len(self.living) < 3)
    @rule()
    def start_a_writer(self):
        self.writers.append(Writer(self.store, lambda *commit: self.acknowledged.append(commit)))

    @precondition(lambda self: self.living)
    @rule(seed=st.integers())
    def let_the_writers_take_turns(self, seed):
        chance = random.Random(seed)
        for _ in range(4):
            writer = chance.choice(self.living or self.writers)
            calls = chance.choice([0, 1, 2, 3, 5, 13, 45])
            last = chance.choice(["succeed", "lose the request", "lose the reply"])
            # The moment between a commit and its pruning is short, and would seldom be hit by chance.
            pause_at = len(self.acknowledged) + 1 if chance.random() < 0.4 else None
            for outcome in [*["succeed"] * calls, last]:
                if writer.is_alive and len(self.acknowledged) != pause_at:
                    writer.advance(outcome)
                    self.no_commit_is_lost()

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
