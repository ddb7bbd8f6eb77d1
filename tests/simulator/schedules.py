"""Draws a job and its faults from a seed."""

import random

from .faults import FAULTS
from .job import HEARTBEAT_TIMEOUT_S, SCRIPTS, Job, Shape

_STEPS = 8


def simulate(seed, trace=None):
    """Returns the finished job, or raises Violation."""
    chance = random.Random(f"shape {seed}")
    shape = Shape(
        script=chance.choice(["plain", *SCRIPTS]),
        nodes=chance.choice([2, 2, 3]),
        min_nodes=chance.randint(1, 2),
        max_nodes=chance.randint(2, 3),
        ranks=chance.choice([1, 1, 2]),
        steps=_STEPS,
        step_s=chance.choice([0.05, 0.15, 0.3]),
        replaces_nodes=True,
    )
    return Job(seed, shape, trace).run(_inject_at_random)


def _inject_at_random(job):
    chance = job.chance
    job.sleep((1 + _STEPS * job.shape.step_s) * chance.random())
    for _ in range(chance.randint(1, 6)):
        # Half of the faults are aimed at the coordinator.
        if agents := job.agents + [job.coordinator] * len(job.agents) * bool(job.coordinator):
            fault, agent = chance.choice(FAULTS), chance.choice(agents)
            job.trace(agent.host, "FAULT", fault.__name__)
            job.fired[fault.__name__] += fault(job, agent) is not False
        # Most occur during the recovery from the one before, and some just as it has made a decision.
        if chance.random() < 0.3:
            job.invariants.journal_changed.wait_once(HEARTBEAT_TIMEOUT_S)
        else:
            job.sleep(chance.choice([0.02, 0.3, 1, HEARTBEAT_TIMEOUT_S]) * chance.random())
