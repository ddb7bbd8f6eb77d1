"""Injects seeded bursts of faults of every kind into a job, and checks after each that all is well."""

import collections
import contextlib
import os
import random
import signal
import time

import psutil

from outlast.storage import Journal, open_store

from .cluster import processes_of
from .jobs import outlast
from .network import HUB_ADDRESS
from .relay import MISHAPS
from .waiting import is_gone, wait_until

_first, _, _last = os.environ.get("SOAK_SEEDS", "1-12").partition("-")
SEEDS = range(int(_first), int(_last or _first) + 1)
MAX_NODES = 4
FLAGS = [
    "--heartbeat-timeout=3s",
    "--step-timeout=4s",
    "--start-timeout=30s",  # For a hang in a new pool's first step, which could be compiling.
    "--open-timeout=5m",
    "--max-restarts=50",
    "--rdzv-conf=last_call_timeout=0",
]
# Two of these before a checkpoint would rightly skip data or split a micro-batch, and so change the bits.
_NUMERICAL = ("nan", "poison_head", "allocate")
_ORDERED = (*_NUMERICAL, "raise", "hang")
_WEIGHTS = {
    **dict.fromkeys(("kill_rank", "kill_node", "kill_coordinator", "preempt", "join"), 6),
    **dict.fromkeys(("freeze_node", "freeze_coordinator", "storage_errors", "nan"), 3),
    **dict.fromkeys(("outage", "poison_head", "allocate", "raise"), 2),
    **dict.fromkeys(("hang", "freeze_rank", "kill_fork_server", "kill_pool", "preempt_pool"), 1),
}
_CUTS = {"partition": 6, "cut_one_way": 3, "cut_from_storage": 3}
_LASTING = {"freeze_node", "freeze_coordinator", "outage", "storage_errors", *_CUTS}
# What an agent or a rank may use beyond the most that any did before the first fault.
_SLACK = {"descriptors": 25, "threads": 15, "bytes": 100 * 2**20}


class Chaos:
    """For a plain Trainer on any number of nodes. With a `network`, links are cut too."""

    training_nodes = MAX_NODES
    spared_faults = ()

    def __init__(self, cluster, minio, relay, seed, network=None):
        self.fired = collections.Counter()
        self._job = self._make_job(cluster)
        self._minio, self._relay, self._store = minio, relay, open_store(self._job.url)
        weights = _WEIGHTS | (_CUTS if network else {})
        self._weights = {kind: each for kind, each in weights.items() if kind not in self.spared_faults}
        self._network, self._addresses = network, {}
        # The schedule has a generator to itself, so that it does not depend on how a race falls out.
        self._schedule, self._chance = random.Random(seed), random.Random(seed)
        self._exit_codes, self._processes = {}, set()
        self._undo = contextlib.ExitStack()

    def run(self, faults):
        self._settle(nodes=3)
        limits = {name: most + _SLACK[name] for name, most in self._usage().items()}
        while self.fired.total() < faults:
            saved, began = self._saved_step(), time.time()
            self._burst()
            self._settle(nodes=self._schedule.randint(2, 3))
            restored = [each["step"] for each in self._job.events("restored") if each["time"] > began]
            assert min([*restored, self._saved_step()]) >= saved, "a commit has been lost"
            self._job.wait_for(lambda: self._is_within(limits), f"usage within {limits}")
        self._finish()

    def _make_job(self, cluster):
        return cluster(f"1:{MAX_NODES}", *FLAGS, takes_orders=True, pace_s=0.03, collective_timeout_s=10)

    def _ranks_of_a_new_node(self):
        return self._chance.choice([1, 1, 1, 2])

    def _end_and_compare(self):
        self._job.finish()

    def _burst(self):
        """Every fault but the first is injected during a recovery."""
        draw = self._schedule
        kinds = draw.choices(list(self._weights), list(self._weights.values()), k=draw.randint(1, 4))
        kinds = [kind for n, kind in enumerate(kinds) if kind not in _NUMERICAL or n == 0]
        gaps_s, hold_s = [draw.expovariate(8) for _ in kinds], draw.choice([0.3, 1.5, 7])
        print(f"{time.time():.2f} step {self._job.step}: {', '.join(kinds)}")
        with self._undo:
            for kind, gap_s in zip(kinds, gaps_s, strict=True):
                self._note_processes()
                # The faults before it may have left it no target.
                with contextlib.suppress(IndexError, psutil.NoSuchProcess):
                    self._order(kind) if kind in _ORDERED else getattr(self, f"_{kind}")()
                    self.fired[kind] += kind != "storage_errors"
                time.sleep(gap_s)
            if _LASTING & set(kinds):
                time.sleep(hold_s)

    def _settle(self, nodes):
        """No hang: every node trains again, and a checkpoint follows."""
        job = self._job
        self._keep_up(nodes)
        job.wait_for(lambda: self._keep_up(nodes) and not list(job.folder.glob("order-*")), "the orders")
        seen = {each: len(each.said("step")) for each in job.jobs}

        def all_train():
            self._keep_up(nodes)
            training = [len(each.said("step")) > seen.get(each, 0) + 4 for each in job.living]
            return sum(training) >= min(len(training), self.training_nodes)

        job.wait_for(all_train, "training on all nodes")
        step = job.step
        job.wait_for(lambda: self._keep_up(nodes) and self._saved_step() > step, "a checkpoint")

    def _keep_up(self, nodes):
        """As an operator would: replaces the nodes that have gone or been shut out."""
        job = self._job
        for each in job.jobs:
            code = each.process.poll()
            assert code is None or code in self._exit_codes.get(each, ()), f"exit code {code}:\n{each.stderr}"
        names = {event["node"] for event in job.events("node_shut_out")}
        self._kill(*(each for each in job.living if each.name in names))
        while len(self._staying) < nodes:
            self._join()
        return True

    def _finish(self):
        job = self._job
        # Only a new term sweeps up what a frozen node has uploaded late.
        self._kill_coordinator()
        self._settle(nodes=2)
        self._note_processes()
        self._end_and_compare()
        assert outlast("verify", job.url).code == 0
        record = Journal(self._store).read()
        assert {key.rpartition("/")[0] for key in self._store.keys("checkpoints")} == record.folders()
        wait_until(
            lambda: all(not each.is_running() or is_gone(each.pid) for each in self._processes),
            "every process to be gone",
        )

    @property
    def _staying(self):
        return [each for each in self._job.living if each not in self._exit_codes]

    def _saved_step(self):
        record = Journal(self._store).read()
        return record.checkpoints[-1].step if record and record.checkpoints else -1

    def _note_processes(self):
        self._processes |= {process for each in self._job.living for process in processes_of(each)}

    def _usage(self):
        usage = collections.Counter()
        for process in (process for each in self._job.living for process in processes_of(each)):
            with contextlib.suppress(psutil.Error):
                used = (process.num_fds(), process.num_threads(), process.memory_info().rss)
                usage |= dict(zip(_SLACK, used, strict=True))
        return usage

    def _is_within(self, limits):
        return all(used <= limits[name] for name, used in self._usage().items())

    def _any_node(self):
        return self._chance.choice([each for each in self._staying if each.events("started")])

    def _the_coordinator(self):
        return [each for each in self._job.living if each is self._job.coordinator][0]  # noqa: RUF015

    def _any_rank(self):
        node = self._any_node()
        ranks = {event["pid"] for event in node.events("rank_started")}
        server = psutil.Process(node.process.pid).children()[0]
        return self._chance.choice([each for each in server.children() if each.pid in ranks])

    def _fork_server(self):
        return psutil.Process(self._any_node().process.pid).children()[0]

    def _order(self, what):
        (self._job.folder / f"order-{what}.{self.fired.total()}").touch()

    def _kill(self, *nodes):
        self._exit_codes |= dict.fromkeys(nodes, (-signal.SIGKILL, 75))
        self._job.kill(*nodes)

    def _kill_rank(self):
        self._any_rank().kill()

    def _freeze_rank(self):
        self._any_rank().suspend()

    def _kill_fork_server(self):
        self._fork_server().kill()

    def _kill_node(self):
        self._kill(self._any_node())

    def _kill_coordinator(self):
        self._kill(self._the_coordinator())

    def _kill_pool(self):
        self._kill(self._any_node(), *self._job.living)

    def _preempt(self, node=None):
        self._exit_codes[node := node or self._any_node()] = (75,)
        node.process.terminate()

    def _preempt_pool(self):
        self._preempt()
        for each in self._staying:
            if each.events("started"):
                self._preempt(each)

    def _join(self):
        if len(self._staying) + len(self._job.frozen) >= MAX_NODES:
            raise IndexError
        address, env = "127.0.0.1", {"AWS_ENDPOINT_URL": self._relay.endpoint}
        if self._network:
            address, (*_, env["NETWORK_NAMESPACE"]) = self._network.add_host()
        self._addresses[self._job.add(ranks=self._ranks_of_a_new_node(), address=address, env=env)] = address

    def _cut_one_way(self):
        source = self._any_node()
        self._cut(source, self._chance.choice([each for each in self._job.living if each is not source]))

    def _partition(self):
        alone = self._any_node()
        if not (others := [each for each in self._job.living if each is not alone]):
            raise IndexError
        for other in others:
            self._cut(alone, other)
            self._cut(other, alone)

    def _cut_from_storage(self):
        self._cut(self._any_node(), None)

    def _cut(self, source, target):
        self._network.cut(self._addresses[source], self._addresses.get(target, HUB_ADDRESS))
        self._undo.callback(self._network.heal)

    def _freeze_node(self, node=None):
        self._job.freeze(node := node or self._any_node())
        self._undo.callback(self._job.wake, node)

    def _freeze_coordinator(self):
        self._freeze_node(self._the_coordinator())

    def _outage(self):
        self._undo.enter_context(self._minio.frozen())

    def _storage_errors(self):
        chance, mishaps = random.Random(self._chance.random()), []

        def mishap(*_):
            if chance.random() < 0.5:
                mishaps.append(chance.choice(MISHAPS))
                return mishaps[-1]

        def end():
            self._relay.on_request = lambda *_: None
            self.fired["storage_errors"] += bool(mishaps)

        self._relay.on_request = mishap
        self._undo.callback(end)
