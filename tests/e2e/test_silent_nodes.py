"""Which silences cost a node its place. `finish` compares every step with an undisturbed run on one rank."""

import time

import psutil
import pytest

from rig.cluster import processes_of
from rig.jobs import fault

PAUSE_S = 2
FULL_START = "--rdzv-conf=last_call_timeout=60"


def test_a_busy_node_and_a_brief_pause_cost_nothing_by_default(cluster):
    job = cluster("1:2", FULL_START, faults=[fault("flood", 3, rank=None)], save_every=10_000)
    job.start(2)
    job.wait_for(lambda: len(job.said("injected")) == 2, "both agents to be flooded with output")
    job.wait_for_training(2)
    for node in job.jobs:
        job.freeze(node)
        agent = processes_of(node)[0]
        job.wait_for(lambda agent=agent: agent.status() == psutil.STATUS_STOPPED, "the pause")
        time.sleep(PAUSE_S)
        job.wake(node)
        job.wait_for_training(2)
    job.finish()
    assert (job.faults, len(job.events("elected")), len(job.events("resized"))) == ([], 1, 1)


@pytest.mark.soak
def test_a_tuned_job_drops_a_frozen_node_and_replaces_a_frozen_coordinator(cluster):
    job = cluster("1:3", FULL_START, "--heartbeat-timeout=200ms", "--monitor-interval=1s", save_every=10_000)
    job.start(3)
    job.wait_for_training(3)
    job.wait_for_placement()
    coordinator, (sleeper, last) = job.coordinator, job.followers
    job.freeze(sleeper)
    job.wait_for_training(2, on=job.living)
    assert "was silent for 0.2s" in job.wait_for_event("fault")["message"]

    job.wait_for_placement()
    job.freeze(coordinator)
    job.wait_for_training(1, on=[last])
    job.wake(sleeper)
    job.wake(coordinator)
    job.wait_for_training(3, on=job.jobs)
    job.finish()
    assert [event["node"] for event in job.events("fault")] == [sleeper.name, coordinator.name]
    assert [event["node"] for event in job.events("elected")] == [coordinator.name, last.name]
