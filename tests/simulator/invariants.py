"""What must hold in every schedule."""

import functools
import io
import itertools

import msgspec

from outlast.ops.errors import ExitCode
from outlast.storage import Journal
from outlast.storage.checkpoint.manifest import Damaged, read_file, read_manifest

from .rank import batches, updated
from .scheduler import Signal


class Violation(BaseException):
    """Not an Exception, so that the code under test cannot handle it."""

    def __init__(self, seed, invariant, details):
        super().__init__(f"seed {seed}: {invariant}: {details}")
        self.invariant = invariant


class Invariants:
    def __init__(self, job, bucket):
        self._job, self._bucket = job, bucket
        bucket.on_change = self._changed
        # The journal's newest entry, and its record.
        self._head, self.record = "", None
        # By term: the agent that holds it, or None once an operator's entry has ended it.
        self._writers = {}
        self._decisions, self._committed = set(), set()
        self.journal_changed = Signal(job.scheduler)

    def plan_received(self, plan):
        decisions = (plan.term, plan.position.timeline, plan.skips, plan.splits, plan.end_step)
        if plan.action != "exit" and decisions not in self._decisions:
            self.fail("no plan before its decision is stored", plan)

    def checkpoint_announced(self, url):
        if url not in self._committed:
            self.fail("no lost commit", f"{url} was announced, and never was in the journal")

    def slot_written(self, is_being_read):
        if is_being_read:
            self.fail("no slot is written during its upload", self._job.scheduler.process.name)

    def loop_finished(self, plan, weights):
        self._check_weights(weights, plan.position, plan.skips, "a rank that has finished")
        if plan.position.step != self._job.last_step:
            self.fail("the same bits", f"the loop has finished at step {plan.position.step}")

    def agent_exited(self, end):
        if end.exit_code not in (ExitCode.OK, ExitCode.PREEMPTED):
            self.fail("no agent gives up", end.reason)

    def fail(self, invariant, details):
        self._job.abort(Violation(self._job.seed, invariant, details))

    def _changed(self, key):
        is_new = key in self._bucket.files
        # A deposed writer may create an entry below the newest, where no reader looks.
        if key.startswith("journal/") and is_new and key >= self._head:
            self._head, earlier, self.record = key, self.record, Journal(self._bucket).read()
            self._job.trace(self._job.scheduler.process, key, self.record)
            self._check_writer(earlier, self.record)
            self._check_commits(earlier, self.record)
            self.journal_changed.notify()
        elif not is_new and self.record and key.rpartition("/")[0] in self.record.folders():
            self.fail("no lost commit", f"{key} was deleted, and is in the journal")

    def _check_writer(self, earlier, record):
        writer = self._job.scheduler.process.root
        if earlier and record.term < earlier.term:
            self.fail("one writer per term", f"term {record.term} has written after term {earlier.term}")
        if writer.name == "operator":
            self._writers[record.term] = None
        elif self._writers.setdefault(record.term, writer) is not writer:
            self.fail(
                "one writer per term", f"{writer.name} has written in term {record.term}, which is another's"
            )
        end_step = record.ended.get(self._job.hello.target)
        self._decisions.add((record.term, record.timeline, record.skips, record.splits, end_step))

    def _check_commits(self, earlier, record):
        if earlier and earlier.checkpoints and record.timeline <= earlier.timeline:
            newest = earlier.checkpoints[-1]
            if not record.checkpoints or record.checkpoints[-1].step < newest.step:
                self.fail("no lost commit", f"{newest.folder} has left the journal without a rollback")
        for ref in record.checkpoints:
            if (url := self._bucket.url_of(ref.folder)) not in self._committed:
                self._committed.add(url)
                for weights in self._read(ref):
                    self._check_weights(weights, ref, record.skips, ref.folder)

    def _read(self, ref):
        try:
            files = read_manifest(self._bucket, ref).files
            return [int(read_file(self._bucket, ref, *each, io.BytesIO).getvalue()) for each in files.items()]
        except (Damaged, msgspec.DecodeError) as error:
            self.fail("no lost commit", error)

    def _check_weights(self, weights, position, skips, whose):
        data = list(itertools.takewhile(lambda batch: batch < position.cursor, batches(0, skips)))
        if (len(data), functools.reduce(updated, data, 0)) != (position.step, weights):
            self.fail("the same bits", f"{whose} is not what an undisturbed run has at step {position.step}")
