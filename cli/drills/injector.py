"""Injects the scheduled faults into a running job, and measures what each one costs."""

import contextlib
import os
import random
import signal
from collections.abc import Callable
from dataclasses import dataclass

from ...daemon.coordinator.placement import choose
from ...daemon.settings import Pool
from ...ops.ipc.drill_channel import Resume, Stepped
from .agents import Agent
from .job import Job
from .schedule import ADD, NODE_LOSSES, Planned

# Time for the coordinator to notice a new node, before fast steps run past the next scheduled fault.
_SETTLING_S = 0.3


@dataclass
class Injection:
    fault: str
    step: int
    target: str
    nodes: int
    # The longest time between two steps that the run had not done before.
    stall_s: float = 0
    steps_redone: int = 0


class FaultInjector:
    def __init__(
        self,
        job: Job,
        planned: list[Planned],
        pool: Pool,
        rng: random.Random,
        on_injection: Callable[[Injection], None],
    ) -> None:
        self.pending = list(planned)
        self.injections: list[Injection] = []
        self._job, self._rng, self._on_injection = job, rng, on_injection
        self._pool, self._ranks = pool, job.recipe.ranks
        self._open: tuple[Injection, Stepped] | None = None
        self._furthest, self._moved_at = 0, 0.0
        self._newcomer: Agent | None = None
        self._resume_at = 0.0
        self._last_victim: Agent | None = None
        self._frozen: Agent | None = None
        # The node whose next new rank is to be killed too, and the ranks that it had.
        self._second_kill: tuple[Agent, list[int]] | None = None

    @property
    def last_fault(self) -> str | None:
        return self.injections[-1].fault if self.injections else None

    @property
    def is_complete(self) -> bool:
        return not self.pending and not self._open

    def on_step(self, stepped: Stepped, step: int, now: float) -> Resume:
        is_new = step > self._furthest
        if self._open:
            injection, before = self._open
            injection.steps_redone += not is_new
            if is_new:
                injection.stall_s = max(injection.stall_s, now - self._moved_at)
                if stepped.generation != before.generation or self._is_a_spare(injection, before.world_size):
                    self._finish(injection)
        if is_new:
            self._furthest, self._moved_at = step, now
        if self._open or not self.pending or step < self.pending[0].step:
            return Resume()
        fault = self.pending.pop(0).fault
        target = self._inject(fault, stepped)
        self.injections.append(Injection(fault, step, target, len(self._job.living)))
        self._open = (self.injections[-1], stepped)
        return Resume(inject_nan=fault == "nan")

    def check(self) -> None:
        if self._second_kill and (new := set(self._second_kill[0].rank_pids) - set(self._second_kill[1])):
            self._second_kill = None
            with contextlib.suppress(ProcessLookupError):
                os.kill(min(new), signal.SIGKILL)

    def is_holding(self, stepped: Stepped, now: float) -> bool:
        """Whether to hold the job while a new node starts. A short drill would otherwise end before that."""
        if newcomer := self._newcomer:
            starts_alone = stepped.step is not None and not stepped.restart_together
            is_ready = len(self._job.arrived.intersection(newcomer.rank_pids)) >= self._ranks
            if not (is_ready if starts_alone else newcomer.has_logged("node_joined")):
                return True
            self._newcomer, self._resume_at = None, now + _SETTLING_S
            self._moved_at = self._resume_at
        return now < self._resume_at

    def _is_a_spare(self, injection: Injection, world_size: int) -> bool:
        """Whether the added node stays a spare, so that no regroup will follow."""
        sizes = [self._ranks] * len(self._job.living)
        return injection.fault == ADD and len(choose(sizes, self._pool)) * self._ranks == world_size

    def _finish(self, injection: Injection) -> None:
        self._open = None
        if self._frozen:
            self._frozen.kill()
            self._frozen = None
        self._on_injection(injection)

    def _inject(self, fault: str, stepped: Stepped) -> str:
        job = self._job
        if fault == "nan":
            return "rank 0"
        if fault == ADD:
            self._newcomer = job.add_node()
            return f"node {self._newcomer.number}"
        if fault not in NODE_LOSSES:
            # Pick another node than last time, because repeated faults would get it quarantined.
            self._last_victim = victim = self._choose(but=self._last_victim)
            if fault == "kill-twice":
                self._second_kill = (victim, victim.rank_pids)
            has_missed = fault == "flip-bit" and not victim.flip_bits(self._rng)
            os.kill(self._rng.choice(victim.rank_pids), signal.SIGSTOP if fault == "hang" else signal.SIGKILL)
            return "no snapshot to flip" if has_missed else f"a rank of node {victim.number}"
        if fault == "kill-two-nodes":  # The second holds the copy of the first one's snapshot.
            victims = self._working()[-2:]
            for each in victims:
                each.kill()
            self._newcomer = job.add_node() if len(victims) > 1 else None
            return f"nodes {' and '.join(str(each.number) for each in victims)}"
        elected = [event["node"] for event in job.events("elected")]
        coordinator = next((each for each in job.living if [each.name] == elected[-1:]), job.living[0])
        victim = coordinator if fault == "kill-coordinator" else self._choose(but=coordinator)
        if fault == "preempt":
            victim.preempt()
        elif fault == "freeze-node":
            victim.signal_all(signal.SIGSTOP)
            self._frozen = victim
        else:
            victim.kill()
        return f"node {victim.number}"

    def _choose(self, but: Agent | None) -> Agent:
        """Picks a node that trains, because losing a spare would not affect the job."""
        working = self._working()
        return self._rng.choice([agent for agent in working if agent is not but] or working)

    def _working(self) -> list[Agent]:
        # The coordinator places nodes in the order in which they joined.
        living = self._job.living
        return [living[index] for index in choose([self._ranks] * len(living), self._pool)]
