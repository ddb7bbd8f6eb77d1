"""Scripted faults in the simulator, each under many timings. Every run also checks all invariants."""

import collections

import pytest
from msgspec.structs import replace

from outlast.daemon.control.planner import Planner
from simulator import Job, Shape, Violation, faults
from simulator.job import SCRIPTS

CUT_S = 30


def in_many_timings(script, /, **shape):
    return [Job(seed, Shape(**shape)).run(script) for seed in range(8)]


def training(job):
    job.wait_for(lambda: len(job.agents) == job.shape.nodes, "the agents")
    job.wait_for_training(job.agents)
    job.wait_for(lambda: len(job.invariants.record.nodes) == job.shape.nodes, "the placement to be stored")
    return job.coordinator, [agent for agent in job.agents if not agent.is_coordinator]


def stays_as_it_is(job, side):
    """Those agents train alone, with no further change until the cut heals. Then all train again."""
    heals_at = job.scheduler.now + CUT_S
    job.wait_for_training(side)
    changes, checkpoints = job.events("elected", "resized", "fault"), len(job.events("checkpoint"))
    assert job.scheduler.now < heals_at - 10
    job.sleep(heals_at - job.scheduler.now - 0.1)
    assert job.events("elected", "resized", "fault") == changes
    assert len(job.events("checkpoint")) > checkpoints
    job.wait_for_training(job.agents)
    job.end_soon()


def numbers(job):
    return [number for number, _ in job.steps]


def test_a_coordinator_left_below_the_minimum_by_a_partition_gives_way():
    def script(job):
        alone, majority = training(job)
        for other in majority:
            job.network.cut(alone.host, other.host, CUT_S)
        stays_as_it_is(job, majority)
        assert [event["node"] for event in job.events("resigned")] == [alone.host.name]

    for job in in_many_timings(script, min_nodes=2, step_s=0.5):
        assert len(job.events("elected")) == 2


def test_a_node_that_cannot_reach_a_live_coordinator_waits_and_says_so():
    def script(job):
        coordinator, (cut_off, other) = training(job)
        job.network.cut(coordinator.host, cut_off.host, CUT_S)
        stays_as_it_is(job, [coordinator, other])

    for job in in_many_timings(script, min_nodes=2, step_s=0.5):
        assert any("is alive, but does not answer" in each["message"] for each in job.events("warning"))
        assert len(job.events("elected")) == 1


@pytest.mark.parametrize("is_coordinator", [False, True])
def test_a_node_cut_from_storage_sits_out_until_it_can_write(is_coordinator):
    def script(job):
        coordinator, followers = training(job)
        cut_off = coordinator if is_coordinator else followers[0]
        job.store.disturb(cut_off.host, CUT_S, failure_rate=1)
        stays_as_it_is(job, [agent for agent in job.agents if agent is not cut_off])

    for job in in_many_timings(script, min_nodes=2, step_s=0.5):
        assert len(job.events("elected")) == 1 + is_coordinator
        assert [event["cause"] for event in job.events("fault")] == ["node_lost"]


def test_a_node_frozen_through_a_rollback_does_not_bring_its_state_back():
    def script(job):
        first, (sleeper,) = training(job)
        job.wait_for(lambda: len(job.steps) > 10, "step 10")
        sleeper.host.frozen_until = job.scheduler.now + 15
        job.wait_for_training([first])
        faults.poison_weights(job, first)
        job.wait_for(lambda: job.invariants.record.timeline == 1, "the rollback")
        # Now the sleeper alone holds any state, and it is far beyond the only checkpoint.
        first.end()
        done = len(job.steps)
        job.wait_for_training([sleeper])
        assert next(number for number, hosts in job.steps[done:] if hosts == {sleeper.host}) == 1
        job.end_soon()

    for job in in_many_timings(script, nodes=2, save_every=10_000):
        assert [event["step"] for event in job.events("rollback")] == [0]


@pytest.mark.parametrize("fault", [faults.kill_rank, faults.kill_agent, faults.lose_machine, faults.preempt])
@pytest.mark.parametrize("is_coordinator", [False, True])
def test_one_fault_in_a_plain_job_costs_no_finished_step(fault, is_coordinator):
    def script(job):
        coordinator, followers = training(job)
        job.sleep(job.chance.random())
        victim = coordinator if is_coordinator else followers[0]
        fault(job, victim)
        job.wait_for(lambda: job.events("fault"), "the fault")
        job.wait_for_training(
            [each for each in job.agents if each is not victim or fault is faults.kill_rank]
        )
        job.end_soon()

    for job in in_many_timings(script):
        assert not job.events("restored")
        assert numbers(job) == sorted(numbers(job))


@pytest.mark.parametrize("script", ["plain", "collective before the loop", "sharded"])
def test_a_pool_that_is_preempted_whole_saves_its_last_step(script):
    def preempt_all(job):
        training(job)
        job.sleep(job.chance.random())
        faults.preempt_all(job, None)
        job.wait_for(lambda: not job.agents, "all to exit")
        record = job.invariants.record
        assert (record.status, record.checkpoints[-1].step) == ("preempted", job.steps[-1][0])
        job.end_soon()
        job.start_agent()

    for job in in_many_timings(preempt_all, script=script, save_every=10_000):
        assert numbers(job) == list(range(1, job.last_step + 1))


@pytest.mark.parametrize("script", ["plain", "sharded"])
def test_a_save_is_answered_by_a_checkpoint_and_a_stop_saves_the_last_step(script):
    def save_and_stop(job):
        training(job)
        asked_at = job.steps[-1][0]
        faults.operator_save(job, None)
        job.wait_for(lambda: not job.operators, "the answer")
        assert job.invariants.record.checkpoints[-1].step >= asked_at
        faults.operator_stop(job, None)
        job.wait_for(lambda: not (job.agents or job.operators), "all to exit")
        record = job.invariants.record
        assert (record.status, record.checkpoints[-1].step) == ("stopped", job.steps[-1][0])
        job.end_soon()
        job.start_agent()

    in_many_timings(save_and_stop, script=script, save_every=10_000)


def test_a_recovery_during_an_outage_leaves_the_slots_to_their_upload(monkeypatch):
    def kill_a_rank_in_an_outage(job):
        _, followers = training(job)
        job.store.disturb(None, 5, failure_rate=1)
        job.wait_for(lambda: job.events("storage_failed"), "the upload to fail")
        job.sleep(1)
        faults.kill_rank(job, followers[0])
        job.wait_for(lambda: job.events("recovered"), "the recovery")
        assert not job.events("storage_recovered")
        job.wait_for(lambda: job.events("storage_recovered"), "the outage to end")
        job.end_soon()

    in_many_timings(kill_a_rank_in_an_outage)
    plan = Planner.plan
    monkeypatch.setattr(Planner, "plan", lambda *arguments: replace(plan(*arguments), uploading=False))
    with pytest.raises(Violation, match="no slot is written during its upload"):
        in_many_timings(kill_a_rank_in_an_outage)


def test_the_restart_that_takes_in_a_node_is_time_lost_to_a_resize():
    def lost_s(job):
        return collections.Counter(job.coordinator.tally.lost_s)

    def script(job):
        training(job)
        job.sleep(1)
        before = lost_s(job)
        job.start_agent()
        job.wait_for_training(job.agents)
        job.sleep(1)
        added = lost_s(job) - before
        assert added["resize"] > added["checkpoint"]
        job.end_soon()

    in_many_timings(script, script="sharded", nodes=2, save_every=1000)


@pytest.mark.parametrize("kind", SCRIPTS)
def test_a_preempted_machine_that_vanishes_within_its_last_step_blocks_no_peer(kind):
    def script(job):
        survivor, (leaving,) = training(job)
        job.sleep(job.chance.random())
        faults.preempt(job, leaving)
        job.sleep(0.02)
        faults.lose_machine(job, leaving)
        job.wait_for_training([survivor])
        job.end_soon()

    in_many_timings(script, script=kind, nodes=2)


@pytest.mark.parametrize("loops", [1, 2])
def test_a_job_ends_although_its_last_plan_reached_only_some_nodes_before_a_handover(monkeypatch, loops):
    cuts, issue = [], Planner.issue

    def script(job):
        coordinator, others = training(job)
        # A simulated script has one loop, so its agents are made to remember an earlier one of this phase.
        for rank in (rank for agent in job.agents for rank in agent.node.active) if loops == 2 else ():
            hello = rank.hello
            rank.remember(replace(rank._model.plan, action="finish"))
            rank.remember(replace(hello, loop=1))

        def cut_before_the_finish(planner, plan):
            # It cannot hand over before the last checkpoint is stored, which is when the others finish.
            if plan.action == "save" and coordinator in job.agents:
                faults.preempt(job, coordinator)
            if plan.action == "finish" and coordinator in job.agents:
                cuts.append(job)
                job.network.cut(coordinator.host, others[0].host, CUT_S)
            issue(planner, plan)

        monkeypatch.setattr(Planner, "issue", cut_before_the_finish)
        job.end_soon()

    assert in_many_timings(script, save_every=1000, replaces_nodes=True) == cuts


@pytest.mark.parametrize("kind", SCRIPTS)
def test_a_dead_node_and_its_replacement_are_not_two_that_could_train_without_a_third(kind):
    def script(job):
        needed, (lost,) = training(job)
        for _ in range(2):
            faults.kill_rank(job, needed)
            job.wait_for_training([needed, lost])
        faults.lose_machine(job, lost)
        job.sleep(0.1)
        job.start_agent()
        job.wait_for(lambda: len(job.events("node_joined")) == 3, "the replacement")
        faults.kill_rank(job, needed)
        job.wait_for_training(job.agents)
        assert [event["cause"] for event in job.events("fault")].count("crash") == 3
        job.end_soon()

    in_many_timings(script, script=kind, nodes=2, min_nodes=2)
