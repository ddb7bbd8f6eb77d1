"""One simulated job: its agents, a pool that replaces those that exit, and what has happened to it."""

import collections
import contextlib
import itertools
import os
import random
import traceback
from dataclasses import dataclass

import pytest

from outlast.daemon.control.run_state import Rules
from outlast.daemon.settings import Command, Pool, Settings, Timeouts
from outlast.ops import memfd
from outlast.ops.ipc.messages import Hello
from outlast.storage.run.record import Retention

from .agent import Agent
from .invariants import Invariants
from .network import Network
from .patches import replace_system
from .rank import Group
from .scheduler import Process, Scheduler
from .storage import Bucket, RemoteStore

HEARTBEAT_TIMEOUT_S = 3
# For any one wait, in simulated time.
TIME_LIMIT_S = 120
# What the ranks' Hello says of each kind of script.
SCRIPTS = {
    "plain": {},
    "collective before the loop": {"restart_together": True},
    "sharded": {"restart_together": True, "can_abandon_step": False, "shards": None},
}


@dataclass(frozen=True, kw_only=True)
class Shape:
    script: str = "plain"
    nodes: int = 3
    min_nodes: int = 1
    max_nodes: int = 3
    ranks: int = 1
    steps: int = 1_000_000
    step_s: float = 0.15
    save_every: int = 3
    replaces_nodes: bool = False
    heartbeat_s: float = HEARTBEAT_TIMEOUT_S


class Job:
    def __init__(self, seed, shape, trace=None):
        self.seed, self.shape, self._print = seed, shape, trace
        self.chance = random.Random(seed)
        self.scheduler = Scheduler()
        self.network = Network(self.scheduler, self.chance)
        self.store = RemoteStore(bucket := Bucket(), self.scheduler, self.chance)
        self.invariants = Invariants(self, bucket)
        self.hello = Hello(
            identity={"": ""},
            target="",
            total_steps=shape.steps,
            micro_size=1,
            save_every=shape.save_every,
            **SCRIPTS[shape.script],
        )
        self.settings = Settings(
            command=Command("script", "train.py"),
            run_url=bucket.url,
            rules=Rules(script="train.py", retention=Retention(keep_last=2), max_restarts=100),
            ranks=shape.ranks,
            pool=Pool(min_nodes=shape.min_nodes, max_nodes=shape.max_nodes, last_call_s=0.3),
            timeouts=Timeouts(heartbeat_s=shape.heartbeat_s, shutdown_s=8, open_s=600),
            monitor_interval_s=min(0.4, shape.heartbeat_s / 4),
        )
        self.agents, self.operators, self.last_step = [], 0, shape.steps
        # What the next attempts at a step will meet, and the batches that are never finite.
        self.nans, self.bad_batches, self.furthest_batch = [], set(), 0
        self.fired = collections.Counter()
        # The number and the hosts of each step that was done.
        self.steps = []
        self._events, self._groups, self._slots, self._names = {}, {}, [], itertools.count()
        self._violation, self._script_has_ended = None, False

    def run(self, script):
        """Calls `script(job)` in simulated time, and goes on until the job has finished. Raises Violation."""

        def play():
            script(self)
            self.wait_for(lambda: self._has_finished and not (self.agents or self.operators), "the job's end")
            self._script_has_ended = True

        with pytest.MonkeyPatch.context() as patch, contextlib.closing(self):
            replace_system(patch, self)
            for _ in range(self.shape.nodes):
                self.scheduler.call_at(self.scheduler.now + 0.2 * self.chance.random(), self.start_agent)
            self.scheduler.spawn(play, Process("script"))
            try:
                self.scheduler.run(is_done=lambda: self._script_has_ended or self._violation)
            except Exception:
                self.invariants.fail("no unexpected error", traceback.format_exc())
        if self._violation:
            raise self._violation
        return self

    def close(self):
        self.scheduler.close()
        for fd in self._slots:
            os.close(fd)

    def abort(self, violation):
        """It is also kept, because a background thread would hide it in its future."""
        self._violation = self._violation or violation
        raise self._violation

    @property
    def coordinator(self):
        return next((agent for agent in self.agents if agent.is_coordinator), None)

    def events(self, *kinds):
        return [event for event in self._events.values() if event["kind"] in kinds or not kinds]

    def sleep(self, seconds):
        self.scheduler.block(seconds)

    def wait_for(self, is_met, what):
        deadline = self.scheduler.now + TIME_LIMIT_S
        while not is_met():
            if self.scheduler.now > deadline:
                self.invariants.fail("progress once faults stop", f"waited in vain for {what}")
            self.sleep(0.1)

    def wait_for_training(self, agents):
        """Until these agents and no others have done a further step together."""
        hosts, done = {agent.host for agent in agents}, len(self.steps)
        self.wait_for(lambda: self.steps[done:] and self.steps[-1][1] == hosts, "a step")

    def end_soon(self):
        self.last_step = self.furthest_batch + 4

    def start_agent(self):
        if not self._has_finished:
            self.agents.append(Agent(self, f"node-{next(self._names)}"))

    def agent_ended(self, agent):
        self.agents.remove(agent)
        if self.shape.replaces_nodes:
            self.scheduler.call_at(self.scheduler.now + self.chance.choice([0.1, 1, 4]), self._refill)

    def event_logged(self, agent, event):
        # The coordinator's events are logged on every node.
        if self._events.setdefault(tuple(event.values()), event) is event:
            self.trace(agent.host, "event", event)
            if "a background task has failed" in event.get("message", ""):
                self.invariants.fail("no unexpected error", event["message"])
            if event["kind"] == "checkpoint":
                self.invariants.checkpoint_announced(event["url"])

    def group_of(self, plan):
        return self._groups.setdefault((plan.term, plan.generation), Group(self, plan.world_size))

    def take_nans(self, batch):
        """Whether this attempt's loss is NaN, and whether its weights are."""
        self.furthest_batch = max(self.furthest_batch, batch)
        kind = self.nans.pop() if self.nans else None
        return kind == "nan" or batch in self.bad_batches, kind == "poisoned"

    def new_slot(self):
        self._slots.append(memfd.create("slot"))
        return self._slots[-1]

    def trace(self, process, what, detail):
        if self._print:
            self._print(f"{self.scheduler.now - 1000:9.4f} {process.root.name:8} {what}: {_brief(detail)}")

    @property
    def _has_finished(self):
        record = self.invariants.record
        return bool(record) and record.status == "finished"

    def _refill(self):
        """It keeps polling, because a rollback reopens a run that has finished."""
        if len(self.agents) < self.shape.nodes:
            self.start_agent()
            self.scheduler.call_at(self.scheduler.now + 1, self._refill)


def _brief(detail):
    """Without the fields that are empty."""
    if not hasattr(detail, "__struct_fields__"):
        return [_brief(each) for each in detail] if isinstance(detail, tuple) else detail
    fields = ((name, getattr(detail, name)) for name in detail.__struct_fields__ if name != "tally")
    shown = ", ".join(f"{name}={_brief(value)}" for name, value in fields if value)
    return f"{type(detail).__name__}({shown})"
