"""Who stands for election, who asks storage, and whose silence counts. Each run checks all invariants."""

import pytest
from msgspec.structs import replace

from simulator import Job, Shape, faults

TUNED_S = 0.2


def in_many_timings(script, /, nodes=6, seeds=3, **shape):
    shape = Shape(**{"nodes": nodes, "max_nodes": nodes, "save_every": 10_000, "step_s": 0.5, **shape})
    return [Job(seed, shape).run(script) for seed in range(seeds)]


def training(job):
    """Returns the coordinator, its successors and the rest. Requests to storage are counted from here."""
    job.wait_for(lambda: len(job.agents) == job.shape.nodes, "the agents")
    job.wait_for_training(job.agents)
    job.wait_for(lambda: len(job.invariants.record.nodes) == job.shape.nodes, "the placement to be stored")
    job.wait_for(lambda: job.events("checkpoint"), "the first checkpoint")
    job.store.requests.clear()
    followers = [agent for agent in job.agents if not agent.is_coordinator]
    successors = followers[0].successors
    return job.coordinator, successors, [agent for agent in followers if agent not in successors]


def asked_storage(job):
    return [agent for agent in job.agents if job.store.requests[agent.host]]


def lost(job):
    return [event["node"] for event in job.events("fault") if event["cause"] == "node_lost"]


@pytest.mark.parametrize("nodes", [32, pytest.param(1024, marks=pytest.mark.soak)])
def test_the_requests_of_an_election_do_not_grow_with_the_nodes(nodes):
    def script(job):
        coordinator, (successor, *_), _ = training(job)
        coordinator.end()
        job.wait_for(lambda: len(job.events("resized")) > 1, "the next plan")
        assert asked_storage(job) == [successor] == [job.coordinator]
        assert job.store.requests.total() < 25
        job.wait_for_training(job.agents)
        assert lost(job) == [coordinator.host.name]
        job.last_step = job.furthest_batch + 2

    in_many_timings(script, nodes, seeds=1, min_nodes=nodes - 1, heartbeat_s=10)


@pytest.mark.parametrize("heartbeat_s", [TUNED_S, 10])
@pytest.mark.parametrize("fault", [faults.kill_agent, faults.lose_machine, faults.preempt])
def test_only_the_successor_goes_to_the_journal(fault, heartbeat_s):
    def script(job):
        coordinator, (successor, *others), rest = training(job)
        fault(job, coordinator)
        job.wait_for(lambda: len(job.events("elected")) > 1, "the election")
        job.wait_for_training([successor, *others, *rest])
        assert job.coordinator is successor
        assert set(asked_storage(job)) - {coordinator} == {successor}
        assert set(lost(job)) <= {coordinator.host.name}
        job.end_soon()

    in_many_timings(script, heartbeat_s=heartbeat_s, seeds=2)


@pytest.mark.parametrize("fault", [faults.kill_agent, faults.lose_machine])
def test_the_next_successor_stands_if_the_first_is_lost_too(fault):
    def script(job):
        coordinator, (first, second, _), _ = training(job)
        fault(job, first)
        coordinator.end()
        job.wait_for_training(job.agents)
        assert asked_storage(job) == [second] == [job.coordinator]
        assert set(lost(job)) == {coordinator.host.name, first.host.name}
        job.end_soon()

    in_many_timings(script)


def test_the_rest_race_for_the_journal_if_all_successors_are_lost():
    def script(job):
        coordinator, successors, rest = training(job)
        for agent in (coordinator, *successors):
            agent.end()
        job.wait_for_training(rest)
        assert len(job.events("elected")) == 2
        job.end_soon()

    in_many_timings(script)


@pytest.mark.parametrize("trouble", [{"failure_rate": 1}, {"delay_s": 60}])
def test_a_successor_without_storage_holds_nobody_back(trouble):
    def script(job):
        coordinator, (first, *_), _ = training(job)
        job.store.disturb(first.host, 20, **trouble)
        heals_at = job.scheduler.now + 20
        coordinator.end()
        job.wait_for(lambda: job.coordinator, "a new coordinator")
        assert job.coordinator is not first and job.scheduler.now < heals_at
        job.wait_for_training(job.agents)
        job.end_soon()

    in_many_timings(script, seeds=2, step_s=2)


def test_nodes_that_disagree_on_the_successor_still_elect_one():
    def script(job):
        coordinator, (first, *_), _ = training(job)
        agreed = first._uplink._successors
        first._uplink._successors = replace(agreed, peers=agreed.peers[::-1])
        coordinator.end()
        job.wait_for_training(job.agents)
        assert (len(job.events("elected")), lost(job)) == (2, [coordinator.host.name])
        job.end_soon()

    in_many_timings(script)


def test_a_node_that_has_lost_only_its_link_reconnects_without_storage():
    def script(job):
        coordinator, _, (victim, *_) = training(job)
        for link in victim.host.sockets:
            if link.peer.host is coordinator.host and not link.is_closed:
                link.reset()
        job.wait_for(lambda: lost(job), "the loss")
        job.wait_for_training(job.agents)
        assert (job.coordinator, asked_storage(job)) == (coordinator, [coordinator])
        job.end_soon()

    in_many_timings(script)


def test_successors_that_are_cut_off_leave_a_live_coordinator_in_place():
    def script(job):
        coordinator, successors, rest = training(job)
        for agent in successors:
            for other in (coordinator, *rest):
                job.network.cut(agent.host, other.host, 20)
        job.wait_for_training([coordinator, *rest])
        job.wait_for(lambda: len(job.events("warning")) == len(successors), "each to find it alive")
        job.wait_for_training(job.agents)
        assert len(job.events("elected")) == 1
        job.end_soon()

    in_many_timings(script, seeds=2)


def test_nodes_that_missed_the_end_of_the_run_exit_with_it():
    def script(job):
        coordinator, successors, rest = training(job)
        for agent in (*successors[:2], *rest):
            agent.host.frozen_until = job.scheduler.now + 20
        job.wait_for_training([coordinator, successors[2]])
        job.end_soon()

    for job in in_many_timings(script):
        assert job.invariants.record.term == 1


def test_a_tuned_job_drops_a_frozen_node_and_keeps_one_whose_loop_is_busy():
    def script(job):
        coordinator, (busy, frozen), _ = training(job)
        busy.node.stall_s = 3
        job.wait_for(lambda: not busy.node.stall_s, "the stall to end")
        coordinator.node.stall_s = 3 * TUNED_S
        job.wait_for(lambda: not coordinator.node.stall_s, "the stall to end")
        job.wait_for_training(job.agents)
        assert not job.events("fault")

        frozen.host.frozen_until = job.scheduler.now + 2 * TUNED_S
        job.wait_for(lambda: lost(job), "the loss")
        job.wait_for_training(job.agents)
        busy.node.stall_s = 12
        job.wait_for(lambda: lost(job)[1:], "the loss of a node whose loop is stuck")
        assert lost(job) == [frozen.host.name, busy.host.name]
        job.end_soon()

    in_many_timings(script, nodes=3, seeds=2, heartbeat_s=TUNED_S)
