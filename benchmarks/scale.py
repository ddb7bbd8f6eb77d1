"""How a regroup and the requests to storage grow with the nodes, when they all share this machine."""

import random
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from outlast.storage import Journal, open_store

from .figures import Figure
from .jobs import Job
from .sides import new_url

_CALM_S = 10
_CERTIFICATES_AFTER_S = 10
_STARTED_AT_ONCE = 4


class LightJob(Job):
    def __init__(self, nodes: int) -> None:
        self.url, self.size = new_url(), nodes
        super().__init__(str(Path(__file__).with_name("light_agent.py")), url=self.url, nodes=nodes)
        self._parent = self.spawn([sys.executable, "-P", *self.script], stdin=subprocess.PIPE)
        self.nodes, self._agents_started = [self._parent], 0

    def fill(self) -> None:
        since = time.monotonic()
        while missing := min(self.size - len(self._parent.children()), _STARTED_AT_ONCE):
            self._parent.stdin.write(b"\n" * missing)
            self._parent.stdin.flush()
            self._agents_started += missing
            self.wait_for(lambda: len(self.stamps("started")) == self._agents_started, "its agents")
        self.regrouped(self.size, since)
        self.wait_for(
            lambda: len(Journal(open_store(self.url)).read_existing().nodes) == self.size, "the placement"
        )
        time.sleep(1)

    def settle(self) -> None:
        """After a change of nodes, agents read the certificates that the next election will need."""
        time.sleep(_CERTIFICATES_AFTER_S)
        self.wait_for(lambda: len(self.stamps("request", time.monotonic() - 2)) < 8, "calm storage")

    def kill_one(self, coordinator: bool) -> float:
        name = Journal(open_store(self.url)).read_existing().coordinator.name
        agents: list[psutil.Process] = self._parent.children()
        return self.kill(
            random.choice([each for each in agents if name.endswith(f"-{each.pid}") == coordinator])
        )

    def regrouped(self, size: int, since: float) -> float:
        """The moment at which the last rank had its plan."""
        return self.wait_for(
            lambda: [each.time for each in self.stamps(since=since) if each.world_size == size][size - 1 :],
            f"a generation of {size}",
        )[0]


def scale(rounds: int) -> Iterator[Figure]:
    calm = Figure("requests to storage, calm", "a second", {})
    regroups = {
        is_coordinator: (Figure(f"{who} killed, to a plan on all", "s", {}), Figure("its requests", "", {}))
        for is_coordinator, who in ((False, "node"), (True, "coordinator"))
    }
    for nodes in (8, 64, 256):
        with LightJob(nodes) as job:
            job.fill()
            job.settle()
            side, since = f"{nodes} nodes", time.monotonic()
            time.sleep(_CALM_S)
            calm.samples[side] = [len(job.stamps("request", since)) / _CALM_S]
            for is_coordinator, (seconds, requests) in regroups.items():
                for _ in range(rounds):
                    if is_coordinator:
                        job.settle()
                    killed_at = job.kill_one(is_coordinator)
                    done_at = job.regrouped(nodes - 1, killed_at)
                    made = [each for each in job.stamps("request", killed_at) if each.time <= done_at]
                    seconds.samples.setdefault(side, []).append(done_at - killed_at)
                    requests.samples.setdefault(side, []).append(len(made))
                    job.fill()
    yield from (calm, *regroups[False], *regroups[True])
