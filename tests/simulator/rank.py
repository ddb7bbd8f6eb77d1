"""A model of a rank. It follows plans as a Session does. Its weights are a hash of the data trained on."""

import functools
import io
import itertools
import os

from msgspec.structs import replace

from outlast.ops.ipc import messages as m
from outlast.ops.ipc.rank_progress import Phase
from outlast.ops.schema.stored import Span
from outlast.storage.backends.retry import retry
from outlast.storage.checkpoint.manifest import Damaged, read_file, read_manifest
from outlast.trainer.checkpoint.cadence import Cadence
from outlast.trainer.runtime.link import Abandoned, Link

from .scheduler import Signal


def batches(cursor, skips):
    return (each for each in itertools.count(cursor) if not any(s.start <= each < s.end for s in skips))


def updated(weights, batch):
    return (weights * 1_000_003 + batch + 1) % 2**61


class PeerLost(Exception):
    pass


class Faulted(Exception):
    pass


class Group:
    """The collectives of one generation."""

    def __init__(self, job, world_size):
        self._job, self._world_size = job, world_size
        self._members, self._rounds = [], {}
        self._is_broken = False

    @property
    def hosts(self):
        return {member.host for member in self._members}

    def join(self, rank):
        self._members.append(rank)
        return itertools.count()

    def close(self):
        self._is_broken = True
        self._notify()

    def gather(self, rank, number, value):
        values = self._rounds.setdefault(number, {})
        values[rank.plan.rank] = value
        if len(values) == self._world_size:
            self._notify()

        def has_ended():
            rank.check()
            return len(values) == self._world_size or self._is_broken

        rank.changed.wait_for(has_ended)
        while ends := [at for host in self.hosts if (at := self._job.network.healed_at(rank.host, host))]:
            rank.changed.wait_for(rank.check, max(ends) - self._job.scheduler.now)
        if len(values) < self._world_size:
            raise PeerLost
        return [values[each] for each in range(self._world_size)]

    def _notify(self):
        for member in self._members:
            member.changed.notify()


class ModelRank(Link):
    def __init__(self, job, host, progress, slot_fd, send):
        super().__init__(progress, slot_fd, "", "")
        self._job, self.host, self._send = job, host, send
        self.can_abandon_step = job.hello.can_abandon_step
        self.changed, self._next_plan = Signal(job.scheduler), None
        self.plan = self.group = self._followed = self._position = self._weights = None
        self._is_in_collective = False

    def send(self, message):
        self._send(message)

    def deliver(self, message):
        self._receive(message)
        if isinstance(message, m.Plan):
            self._job.invariants.plan_received(message)
            self._next_plan = message
        self.changed.notify()

    def next_plan(self, ready):
        self.progress.show(Phase.AWAITING_PLAN)
        self.send(ready)
        self.changed.wait_for(lambda: self._next_plan)
        plan, self._next_plan = self._next_plan, None
        return plan

    def on_signal(self, number):
        raise NotImplementedError

    def run(self):
        """Returns the exit code."""
        self._pause(0.3)
        self.send(self._job.hello)
        ready = self._ready(-1)
        while (plan := self.next_plan(ready)).action not in ("exit", "finish"):
            self.plan = plan
            ready = self._carry_out(plan)
        if plan.action == "finish":
            self._job.invariants.loop_finished(plan, self._weights)
        self._pause(0.2)
        return plan.exit_code

    def _carry_out(self, plan):
        self.progress.show(Phase.RESTORING, plan.position.step)
        self.group = self._job.group_of(plan)
        self._collectives = self.group.join(self)
        try:
            self._catch_up(plan)
            finished = plan.action == "train" and self._train(plan)
            if plan.action in ("save", "save_incident"):
                self._save(incident=plan.action == "save_incident")
            return self._ready(self._position.step, finished=finished)
        except Abandoned:
            is_needed = self.progress.phase is Phase.RESTORING
            return self._ready(self._position.step if self._position and not is_needed else -1)
        except PeerLost:
            if not self.can_abandon_step:
                raise
            return self._ready(
                -1, m.Fault(kind="peer", step=self.progress.step, message="a collective failed")
            )
        except Damaged as error:
            return self._ready(-1, m.Fault(kind="damaged", step=self.progress.step, message=str(error)))
        except Faulted as error:
            return self._ready(self.progress.step, error.args[0])

    def _catch_up(self, plan):
        is_receiver = any(plan.rank in transfer.receivers for transfer in plan.transfers)
        if not is_receiver and (plan.checkpoint or self._position != plan.position):
            self._position = None
            self._weights = self._restore(plan.checkpoint) if plan.checkpoint else 0
        for transfer in plan.transfers:
            if plan.rank == transfer.source:
                self._position, self._followed = plan.position, plan
            sent = self._gather(self._weights)[transfer.source]
            if plan.rank in transfer.receivers:
                self._weights = sent
        self._position, self._followed = plan.position, plan

    def _restore(self, ref):
        def read():
            name, entry = min(read_manifest(self._job.store, ref).files.items())
            return int(read_file(self._job.store, ref, name, entry, io.BytesIO).getvalue())

        weights = retry(read, lambda _: self.check())
        if self.plan.rank == 0:
            self.send(m.Restored(ref.step, 0))
        return weights

    def _train(self, plan):
        """True at the loop's end."""
        job, cadence, regroup = self._job, Cadence(plan, self._job.hello.save_every, self), False
        if cadence.admits(plan.position.step, plan.uploading, requested=False):
            self._save()
        for step, batch in enumerate(batches(plan.position.cursor, plan.skips), plan.position.step + 1):
            if not self.can_abandon_step:
                regroup = any(self._gather(self.regroup_is_requested))
            if step > job.last_step or step - 1 == plan.end_step:
                return True
            if regroup:
                return False
            self.progress.show(Phase.COMPUTING, step)
            self.check()
            self._pause(job.shape.step_s)
            own = (
                cadence.is_busy(step),
                self.save_is_requested,
                self.regroup_is_requested,
                *job.take_nans(batch),
            )
            is_busy, save, regroup, is_nan, is_poisoned = map(any, zip(*self._gather(own), strict=True))
            if is_nan or is_poisoned:
                self._position = None if is_poisoned else self._position
                kind = "poisoned" if is_poisoned else "nan"
                raise Faulted(m.Fault(kind=kind, step=step, message=kind, batch=Span(batch, batch + 1)))
            self._weights = updated(self._weights, batch)
            self._position = m.Position(plan.position.timeline, step, batch + 1, (plan.term, plan.generation))
            if plan.rank == 0:
                job.steps.append((step, self.group.hosts))
                self.send(m.StepDone(step, {"step": step}, (), 0))
            if cadence.admits(step, is_busy, save):
                self._save()

    def _save(self, incident=False):
        self._job.invariants.slot_written(is_being_read=self.host.uploader.is_busy)
        size = os.pwrite(self.slot_fd, str(self._weights).encode(), 0)
        files, checksums = {f"{self.plan.rank}.safetensors": m.Extent(0, size)}, {"weights": self._weights}
        share = functools.partial(m.Share, position=self._position, contents=m.Contents(b"null", {}))
        self.hand_over(share(incident=incident, files=files, checksums=checksums))

    def _gather(self, value):
        self._is_in_collective = True
        values = self.group.gather(self, next(self._collectives), value)
        self._is_in_collective = False
        return values

    def _ready(self, served_step, fault=None, finished=False):
        if self._is_in_collective:
            self._is_in_collective = False
            self.group.close()
        ready = m.Ready(position=self._position, served_step=served_step, fault=fault, finished=finished)
        if not (plan := self._followed):
            return ready
        shard = m.Shard.of(plan.rank, plan.world_size, self._job.hello.shards)
        return replace(ready, skips=plan.skips, splits=plan.splits, shard=shard)

    def _pause(self, about_s):
        self._job.scheduler.block(about_s * (0.5 + self._job.chance.random()))
