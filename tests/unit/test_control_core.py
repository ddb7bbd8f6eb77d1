"""The core alone: each test plays its driver, and so decides when storage answers."""

import pytest

from outlast.daemon.control import inputs
from outlast.daemon.control.committer import Committer
from outlast.daemon.control.core import ControlCore, CoreSettings
from outlast.daemon.control.effects import Commit, FlushJournal, RankId, Send, Upload
from outlast.daemon.control.placement import Placement
from outlast.daemon.control.run_state import Rules, RunState
from outlast.daemon.control.uploader import Stored
from outlast.ops.errors import OutlastError
from outlast.ops.ipc.messages import Contents, Hello, Plan, Position, Ready, Shard, Share, Transfer
from outlast.storage import Run
from outlast.storage.run.eventlog import EventLog
from outlast.storage.run.record import Retention
from outlast.storage.run.requests import Request
from simulator.storage import Bucket

AT_5 = Position(0, 5, 5, made_in=(1, 2))


class Node:
    name, store, memory = "node", ("", 0), ("", 0)


class Driver:
    """Its ranks have saved step 0, and have been told to train."""

    def __init__(self, world_size, shards=1):
        self.effects, self.events, node = [], [], Node()
        self.run = Run.open(Bucket(), "train.py")
        rules = Rules(script="train.py", retention=Retention())
        run_state = RunState(self.run, rules, lambda kind, step, **_: self.events.append((kind, step)))
        self.committer = Committer(run_state, EventLog(self.run.store, 1))
        settings, health = CoreSettings(save_timeout_s=60), self.committer.health
        self.core = ControlCore(settings, run_state, health, Placement(), self.effects.append, 1)
        self.core.apply(inputs.TermMoved(inputs.TermPhase.ACTIVE))
        self.ranks = [RankId(node, number) for number in range(world_size)]
        hello = Hello(identity={}, target="", total_steps=9, micro_size=1, save_every=5, shards=shards)
        for rank in self.ranks:
            self.core.receive(rank, hello, 1)
        self.first_plan = self.plan_for(*[(None, Shard())] * world_size)
        self.commit(self.upload(start := self.first_plan.position))
        self.plan_for(*((start, Shard.of(number, world_size, shards)) for number in range(world_size)))

    def take(self, kind):
        taken = [effect for effect in self.effects if isinstance(effect, kind)]
        self.effects[:] = [effect for effect in self.effects if not isinstance(effect, kind)]
        return taken

    def plan_for(self, *held, now=1):
        """`held` is each rank's position and shard. None if no plan is made."""
        for rank, (position, shard) in zip(self.ranks, held, strict=False):
            self.core.receive(rank, Ready(position=position, served_step=-1, shard=shard), now)
        self.core.advance(now)
        return next((send.message for send in self.take(Send) if isinstance(send.message, Plan)), None)

    def upload(self, position):
        share = Share(position=position, incident=False, files={}, checksums={}, contents=Contents(b"0", {}))
        for rank in self.ranks:
            self.core.receive(rank, share, 1)
        (upload,) = self.take(Upload)
        self.core.receive_upload(upload.node, Stored(upload.order.folder, {}), 1)
        return self.take(Commit)[0]

    def commit(self, commit):
        self.committer.commit(commit)
        self.core.completed(commit, None)


def test_one_rank_loads_a_whole_state_and_sends_it_on_while_each_loads_its_own_shard():
    assert Driver(3).first_plan.transfers == (Transfer(Shard(0, 1), 0, (1, 2)),)
    assert Driver(3, shards=None).first_plan.transfers == ()


def test_a_survivor_sends_its_state_to_those_that_lack_it():
    plan = Driver(3).plan_for((None, Shard()), (AT_5, Shard()), (AT_5, Shard()))
    assert (plan.position, plan.checkpoint, plan.transfers) == (AT_5, None, (Transfer(Shard(), 1, (0,)),))


def test_a_position_is_usable_only_if_every_shard_has_a_holder():
    first, second, nothing = (AT_5, Shard(0, 2)), (AT_5, Shard(1, 2)), (None, Shard())
    plan = Driver(4, shards=2).plan_for(nothing, second, first, nothing)
    assert plan.position == AT_5
    assert plan.transfers == (Transfer(Shard(0, 2), 2, (0,)), Transfer(Shard(1, 2), 1, (3,)))
    plan = Driver(4, shards=2).plan_for(first, nothing, first, nothing)
    assert (plan.position.step, plan.checkpoint.step) == (0, 0)


def test_no_plan_follows_a_rollback_before_the_journal_has_it():
    driver = Driver(1)
    driver.core.request(Request("id", "rollback", 0), step=5)
    assert driver.plan_for((AT_5, Shard())) is None and driver.plan_for() is None
    (flush,) = driver.take(FlushJournal)
    driver.run.flush()
    driver.core.completed(flush, None)
    assert driver.plan_for().position.timeline == 1


def test_a_plan_waits_for_storage_until_the_save_timeout():
    driver = Driver(1)
    driver.upload(AT_5)
    assert driver.plan_for((None, Shard()), now=10) is None and driver.plan_for(now=69) is None
    with pytest.raises(OutlastError, match="--save-timeout"):
        driver.plan_for(now=71)


def test_a_checkpoint_that_a_rollback_abandons_during_its_commit_is_not_announced(monkeypatch):
    driver = Driver(1)
    commit, flush = driver.upload(AT_5), driver.run.flush
    rollback = Request("id", "rollback", 0)
    monkeypatch.setattr(driver.run, "flush", lambda: (driver.core.request(rollback, step=5), flush()))
    driver.commit(commit)
    assert driver.events == [("checkpoint", 0), ("rollback", 0)]
