"""One simulated job: a pool that replaces the nodes it loses, and a schedule of faults."""

import collections
import contextlib
import functools
import itertools
import os
import random
import traceback
from concurrent.futures import Future

import pytest

from outlast.daemon.control.election import RunEnded
from outlast.daemon.control.run_state import Rules
from outlast.daemon.coordinator import takeover
from outlast.daemon.net import discovery, reachability
from outlast.daemon.settings import Command, Pool, Settings, Timeouts
from outlast.ops import background, system
from outlast.ops.errors import OutlastError
from outlast.ops.ipc.messages import Hello
from outlast.ops.schema import events
from outlast.storage.run import heartbeat, journal
from outlast.storage.run.record import Retention

from .agent import Agent
from .faults import FAULTS
from .invariants import Invariants
from .network import Network
from .rank import Group
from .scheduler import Event, Lock, Scheduler
from .storage import Bucket, RemoteStore

HEARTBEAT_TIMEOUT_S = 3
# After the last fault has begun.
TIME_TO_FINISH_S = 120
KINDS = {
    "plain": {},
    "collective before the loop": {"restart_together": True},
    "sharded": {"restart_together": True, "can_abandon_step": False, "shards": None},
}


def simulate(seed, trace=None):
    """Raises Violation. Returns how often each fault fired and each event was logged."""
    job = Job(seed, trace)
    with pytest.MonkeyPatch.context() as patch, contextlib.closing(job):
        job.replace_system(patch)
        job.run()
    return job.fired + job.events


class Job:
    def __init__(self, seed, trace):
        self.seed, self._print = seed, trace
        self.chance = chance = random.Random(seed)
        self.scheduler = Scheduler()
        self.network = Network(self.scheduler, chance)
        self.store = RemoteStore(bucket := Bucket(), self.scheduler, chance)
        self.invariants = Invariants(self, bucket)

        self.nodes, self.step_s = chance.choice([2, 2, 3]), chance.choice([0.05, 0.15, 0.3])
        kind = KINDS[chance.choice(["plain", *KINDS])]
        self.hello = Hello(identity={"": ""}, target="", total_steps=8, micro_size=1, save_every=3, **kind)
        self.settings = Settings(
            command=Command("script", "train.py"),
            run_url=bucket.url,
            rules=Rules(script="train.py", retention=Retention(keep_last=2), max_restarts=100),
            ranks=chance.choice([1, 1, 2]),
            pool=Pool(min_nodes=chance.randint(1, 2), max_nodes=chance.randint(2, 3), last_call_s=0.3),
            timeouts=Timeouts(heartbeat_s=HEARTBEAT_TIMEOUT_S, shutdown_s=8, open_s=600),
            monitor_interval_s=0.4,
        )
        self.agents, self.operators, self._names = [], 0, itertools.count()
        self.nans, self.bad_batches, self.furthest_batch = [], set(), 0
        self.fired, self.events = collections.Counter(), collections.Counter()
        self._groups, self._slots, self._faults_left, self._violation = {}, [], 0, None

    def run(self):
        scheduler, chance = self.scheduler, self.chance
        for _ in range(self.nodes):
            scheduler.call_at(scheduler.now + 0.2 * chance.random(), self.start_agent)
        time, self._faults_left = (
            scheduler.now + (1 + 8 * self.step_s) * chance.random(),
            chance.randint(1, 5),
        )
        for _ in range(self._faults_left):
            scheduler.call_at(time, functools.partial(self._strike, chance.choice(FAULTS)))
            # Most faults strike during the recovery from the one before.
            time += chance.choice([0.02, 0.3, 1, HEARTBEAT_TIMEOUT_S]) * chance.random()
        try:
            scheduler.run(time + TIME_TO_FINISH_S, self._is_over)
        except Exception:
            self.invariants.fail("no unexpected error", traceback.format_exc())
        if not self._is_over():
            names = [agent.host.name for agent in self.agents]
            self.invariants.fail("progress once faults stop", f"the job has not ended; {names} are alive")
        if self._violation:
            raise self._violation

    def close(self):
        self.scheduler.close()
        for fd in self._slots:
            os.close(fd)

    def abort(self, violation):
        """From any thread. One in the background would keep the violation in its future."""
        self._violation = self._violation or violation
        raise self._violation

    def replace_system(self, patch):
        scheduler, network, job = self.scheduler, self.network, self

        class CheckedFuture(Future):
            def set_exception(self, error):
                if isinstance(error, Exception) and not isinstance(error, OutlastError | RunEnded):
                    job.invariants.fail("no unexpected error", "".join(traceback.format_exception(error)))
                super().set_exception(error)

        for name, replacement in {
            "now": lambda: scheduler.now,
            "wall_time": lambda: scheduler.now + 1e9,
            "sleep": scheduler.block,
            "new_lock": lambda: Lock(scheduler),
            "new_event": lambda: Event(scheduler),
            "uniform": self.chance.uniform,
            "unique_id": lambda: f"{self.chance.getrandbits(128):032x}",
            "start_thread": scheduler.spawn,
            "wait": scheduler.wait,
            "connect": network.connect,
            "socket_pair": network.socket_pair,
            "poll": network.poll,
        }.items():
            patch.setattr(system, name, replacement)
        for module in (discovery, reachability, takeover):
            patch.setattr(module, "failures_to_connect", network.failures_to_connect)
        patch.setattr(background, "Future", CheckedFuture)
        # All hosts are this process, which must not look like one that can see the others.
        patch.setattr(heartbeat, "_pid_space", str)
        # So few that a writer which was frozen often finds its next number used and pruned.
        patch.setattr(journal, "KEPT_ENTRIES", 3)
        patch.setattr(events, "redact", str)

    def start_agent(self):
        if not self._has_finished:
            self.agents.append(Agent(self, f"node-{next(self._names)}"))

    def agent_ended(self, agent):
        self.agents.remove(agent)
        self.scheduler.call_at(self.scheduler.now + self.chance.choice([0.1, 1, 4]), self._refill)

    def event_logged(self, agent, event):
        if agent.is_coordinator or event.get("node") == agent.host.name:
            self.events[event["kind"]] += 1
            self.trace(agent.host, "event", event)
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
        self._slots.append(os.memfd_create("slot"))
        return self._slots[-1]

    def fault_duration_s(self):
        return self.chance.choice([0.5, 1.2, 2]) * HEARTBEAT_TIMEOUT_S * (0.5 + self.chance.random() / 2)

    def trace(self, process, what, detail):
        if self._print:
            self._print(f"{self.scheduler.now - 1000:9.4f} {process.root.name:8} {what}: {_brief(detail)}")

    @property
    def _has_finished(self):
        record = self.invariants.record
        return bool(record) and record.status == "finished"

    def _is_over(self):
        return self._violation or not (
            self.agents or self._faults_left or self.operators or not self._has_finished
        )

    def _refill(self):
        """It keeps looking, because a rollback reopens a run that has finished."""
        if len(self.agents) < self.nodes:
            self.start_agent()
            self.scheduler.call_at(self.scheduler.now + 1, self._refill)

    def _strike(self, fault):
        self._faults_left -= 1
        coordinators = [agent for agent in self.agents if agent.is_coordinator]
        if agents := coordinators * len(self.agents) + self.agents:
            agent = self.chance.choice(agents)
            self.trace(agent.host, "FAULT", fault.__name__)
            self.fired[fault.__name__] += fault(self, agent) is not False


def _brief(detail):
    """Without the fields that are empty."""
    if not hasattr(detail, "__struct_fields__"):
        return [_brief(each) for each in detail] if isinstance(detail, tuple) else detail
    fields = ((name, getattr(detail, name)) for name in detail.__struct_fields__ if name != "tally")
    return (
        f"{type(detail).__name__}({', '.join(f'{name}={_brief(value)}' for name, value in fields if value)})"
    )
