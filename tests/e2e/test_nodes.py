"""Nodes that come and go. `finish` compares every step with an undisturbed run on one rank."""

import contextlib
import functools
import os
import signal
import threading

import numpy as np
import psutil
import pytest
from msgspec.structs import replace

from outlast.storage import Journal, open_store
from outlast.storage.run.journal import Deposed
from rig.jobs import fault, listed, saved_steps
from rig.waiting import wait_until


def test_four_nodes_then_three_then_one_then_four_then_two(cluster):
    job = cluster("1:4", "--rdzv-conf=last_call_timeout=60")
    *_, fourth = job.start(4)
    job.wait_for_training(4)
    fourth.process.terminate()
    fourth.finish(75)
    job.wait_for_training(3)

    job.wait_for(lambda: job.coordinator is not fourth, "a coordinator that is alive")
    job.wait_for_placement()
    job.kill(job.coordinator, job.followers[0])
    job.wait_for_training(1)
    (survivor,) = job.living

    resizes = len(job.events("resized"))
    newcomers = [job.add(), job.add(ranks=2), job.add()]
    job.wait_for_training(5, on=job.living)
    assert [(each["nodes"], each["world_size"]) for each in job.events("resized")[resizes:]] == [(4, 5)]
    job.wait_for_metric("outlast_world_size", 5)
    job.wait_for_metric('outlast_faults_total{cause="node_lost"}', 2)

    for leaver in (survivor, newcomers[0]):
        leaver.process.terminate()
    survivor.finish(75)
    newcomers[0].finish(75)
    job.wait_for_training(3, on=job.living)
    job.finish()

    assert sorted(job.faults) == ["node_lost"] * 2 + ["preempted"] * 3
    assert job.events("resigned")[-1]["node"] == survivor.name
    assert not job.events("restored"), "the state always came from a peer"
    assert not any(step["replayed"] for step in job.said("step"))
    assert [end["ranks"] for end in job.said("end")] == [3] * 3
    (status,) = listed("status", job.url)
    assert (status["status"], status["faults"]) == ("finished", {"node_lost": 2, "preempted": 3})


def test_each_node_killed_in_turn_and_then_the_whole_pool(cluster):
    job = cluster("2:3", "--heartbeat-timeout=6s", save_every=10_000)
    job.start(4)
    job.wait_for(lambda: all(each.events("rank_started") for each in job.jobs), "the spare's rank")
    job.wait_for_training(3)
    (spare,) = [each for each in job.living if not each.said("step")]
    job.wait_for_metric("outlast_spare_nodes", 1)
    assert spare.get("/readyz")[0] == 503
    assert job.wait_for_event("spare")["node"] == spare.name

    job.kill(next(each for each in job.followers if each is not spare))
    job.wait_for_training(3, on=job.living)
    job.wait_for_placement()
    job.kill(job.coordinator)
    job.wait_for_training(2, on=job.living)
    job.wait_for_placement()

    waits = len(job.events("waiting"))
    job.kill(job.coordinator)
    job.wait_for_event("waiting", waits + 1)
    job.wait_for(lambda: listed("status", job.url)[0]["waiting"], "the status")
    (saved,) = saved_steps(job.url)[1:]
    assert saved == job.living[0].said("step")[-1]["number"], "below MIN, it saves and waits"
    job.add()
    job.wait_for_training(2, on=job.living)
    assert not job.events("restored")

    job.wait_for_placement()
    job.kill(*job.living)
    job.start(2)
    job.wait_for_training(2, on=job.living)
    job.finish()
    assert [event["step"] for event in job.events("restored")] == [saved]
    assert job.faults == ["node_lost"] * 5


def test_a_node_lost_in_a_transfer_a_recovery_and_the_last_step(cluster):
    faults = [
        # Rank 1 is replaced. Node 0 dies as it sends that the state, and node 2 as it is about to send it.
        fault("kill", 12, rank=None, node=1),
        fault("kill_node", 11, rank=None, node=0, where="transfer"),
        fault("kill_node", 11, rank=None, node=2, where="transfer"),
        fault("kill_node", 40, rank=None, node=3, where="update"),
    ]
    job = cluster("1:4", "--rdzv-conf=last_call_timeout=60", steps=40, save_every=30, faults=faults)
    for number in range(4):
        job.add(f"--node-rank={number}")
    job.wait_for(lambda: job.said("end"), "the end of training")
    job.wait_for(lambda: len(job.living) <= 1, "three nodes to go")
    job.finish()
    assert [each.process.returncode for each in job.jobs] == [-signal.SIGKILL, 0, *[-signal.SIGKILL] * 2]
    assert job.faults == ["crash", "node_lost", "node_lost", "node_lost"]
    assert not job.events("restored")


def test_a_node_lost_during_an_upload_and_then_an_outage_and_the_last_node_out(cluster, minio, relay):
    job = cluster("1:3", "--rdzv-conf=last_call_timeout=60", save_every=40)
    job.add()
    job.wait_for_event("elected")
    job.add()
    doomed, is_uploading = job.add(env={"AWS_ENDPOINT_URL": relay.endpoint}), threading.Event()

    def hold_its_share(method, path):
        if method == "PUT" and "/checkpoints/0000000040-" in path:
            is_uploading.set()
            doomed.process.wait()
            raise OSError("the request is lost with its node")

    relay.on_request = hold_its_share
    job.wait_for(is_uploading.is_set, "the upload")
    job.kill(doomed)
    lost_at = job.wait_for_event("fault")["step"]
    assert job.wait_for_event("checkpoint", 2)["step"] in (lost_at - 1, lost_at), "it is taken again at once"

    def folders():
        return [path.rpartition("/")[2] for path in minio.fs.ls(f"{job.url}/checkpoints")]

    job.wait_for(lambda: len(folders()) == len(saved_steps(job.url)), "the torn upload to be deleted")

    saved_at = functools.partial(job.coordinator.metric, "outlast_checkpoint_timestamp_seconds")
    with minio.frozen():
        job.wait_for_event("save_delayed", len(job.events("save_delayed")) + 1)
        before, step = saved_at(), job.step
        job.wait_for(lambda: job.step > step + 45, "training through the outage")
        assert saved_at() == before
    job.wait_for_checkpoint()
    job.wait_for(lambda: saved_at() > before, "the metric")

    last_two = job.living
    for each in last_two:
        each.process.terminate()
    for each in last_two:
        each.finish(75)
    assert saved_steps(job.url)[-1] == job.step
    assert listed("status", job.url)[0]["status"] == "preempted"
    job.add("--rdzv-conf=last_call_timeout=0")
    job.wait_for_training(1)
    job.finish()


def test_a_coordinator_frozen_mid_commit_commits_and_deletes_nothing(cluster, minio, relay):
    job = cluster("1:2", "--heartbeat-timeout=4s", "--keep-last=1", "--rdzv-conf=last_call_timeout=60")
    sleeper = job.add(env={"AWS_ENDPOINT_URL": relay.endpoint})
    job.wait_for_event("elected")
    successor = job.add()
    job.wait_for_checkpoint()
    manifests, is_frozen, is_woken = [], threading.Event(), threading.Event()

    def freeze_between_manifest_and_journal(method, path):
        if method == "PUT" and path.endswith("manifest.json"):
            # A prune that is under way would rightly go on after the sleep.
            wait_until(
                lambda: len(minio.fs.ls(f"{job.url}/checkpoints")) <= len(saved_steps(job.url)) + 1, "pruning"
            )
            manifests.append(path)
        elif method == "PUT" and "/journal/" in path and manifests and not is_frozen.is_set():
            job.freeze(sleeper)
            is_frozen.set()
            is_woken.wait()

    relay.on_request = freeze_between_manifest_and_journal
    job.wait_for(is_frozen.is_set, "the commit")
    job.wait_for_training(1, on=[successor])
    job.wait_for_checkpoint()
    commits, asked = sleeper.events("checkpoint"), len(relay.requests)
    is_woken.set()
    job.wake(sleeper)
    job.wait_for_training(2, on=job.jobs)
    job.finish()

    folder = manifests[0].split("/")[-2]
    assert not [event for event in job.events("checkpoint") if event["url"].endswith(folder)]
    assert [event for event in sleeper.events("checkpoint") if "-1t" in event["url"]] == commits
    (deleted,) = [path for method, path in relay.requests[asked:] if method in ("DELETE", "POST")]
    assert "/agents/" in deleted  # Its own certificate, as it exits.
    assert [event["node"] for event in job.events("elected")] == [sleeper.name, successor.name]
    assert job.faults == ["node_lost"]
    assert listed("verify", job.url)


@pytest.mark.soak
def test_a_node_frozen_through_a_rollback_does_not_bring_its_state_back(cluster):
    faults = [fault("poison_head", None, None, "told", node=0), fault("gate", 3, None, "replay", node=0)]
    job = cluster(
        "1:2", "--heartbeat-timeout=4s", "--rdzv-conf=last_call_timeout=60", save_every=10_000, faults=faults
    )
    first = job.add()
    job.wait_for_event("elected")
    sleeper = job.add()
    job.wait_for(lambda: job.step > 10, "step 10")
    job.freeze(sleeper)
    job.wait_for_training(1, on=[first])
    (job.folder / "told").touch()
    first.wait_for_gate()

    # Now the sleeper alone holds any state, and it is far beyond the only checkpoint.
    job.kill(first)
    done = len(sleeper.said("step"))
    job.wake(sleeper)
    job.wait_for_training(1, on=[sleeper])
    job.finish()
    assert [event["step"] for event in job.events("rollback")] == [0]
    assert [event["step"] for event in sleeper.events("restored")] == [0]
    assert next(step["number"] for step in sleeper.said("step")[done:] if step["world_size"] == 1) == 1


def test_the_world_size_divides_what_the_script_asks_for(cluster):
    job = cluster("1:4", "--world-size-divides=4")
    ones = job.start(3)
    job.wait_for(lambda: len(job.events("rank_started")) >= 3, "all ranks")
    job.wait_for_training(2)
    job.add(ranks=4)
    job.wait_for_training(4, on=job.jobs[-1:])
    job.jobs[-1].process.terminate()
    job.jobs[-1].finish(75)
    job.wait_for_training(2)
    job.finish()
    assert {step["world_size"] for step in job.said("step")} <= {1, 2, 4}
    assert not any(step["replayed"] for step in job.said("step"))
    assert sum(bool(each.said("end")) for each in ones) == 2


@pytest.mark.soak
def test_fifty_regroups_leak_nothing(cluster):
    flags = ["--max-restarts=99", "--heartbeat-timeout=3s", "--rdzv-conf=last_call_timeout=60"]
    job = cluster("2:3", *flags, pace_s=0.01, collective_timeout_s=10)
    steady = job.add("--node-rank=0")
    job.wait_for_event("elected")
    victims = [job.add("--node-rank=1"), job.add("--node-rank=2")]
    job.wait_for_training(3)

    def kill_ranks(times):
        for number in range(times):
            victim, recoveries = victims[number % 2], len(steady.events("recovered"))
            os.kill(victim.events("rank_started")[-1]["pid"], signal.SIGKILL)
            wait_until(lambda: len(steady.events("recovered")) > recoveries, "the recovery")  # noqa: B023

    def change_coordinator(times):
        """An entry of another's deposes it, and every node connects anew."""
        for _ in range(times):
            terms, journal = len(job.events("elected")), Journal(open_store(job.url))
            while len(job.events("elected")) == terms:
                record = journal.read()
                with contextlib.suppress(Deposed):
                    journal.append(replace(record, term=record.term + 1, coordinator=None))
                    job.wait_for_event("elected", terms + 1)
            job.wait_for_training(3)

    def usage_of(*pids):
        processes = list(map(psutil.Process, pids))
        return np.sum(
            [(each.num_fds(), each.num_threads(), each.memory_info().rss) for each in processes], axis=0
        )

    def usage():
        """Of the agents together, and of one rank. The least of several samples, as uploads come and go."""
        samples = []
        for _ in range(6):
            job.wait_for_training(3)
            samples.append([usage_of(*(each.process.pid for each in job.jobs)), usage_of(steady.pid_of(0))])
        return np.min(samples, axis=0)

    kill_ranks(6)
    change_coordinator(3)
    before = usage()
    kill_ranks(36)
    change_coordinator(14)
    # Each agent pools a few connections to storage. One of anything for each term would show.
    limits = before + np.array([[10, 3, 16 * 2**20], [2, 1, 8 * 2**20]])
    # A group whose send was queued when its peer died is freed at twice the collective timeout.
    wait_until(lambda: (usage() <= limits).all(), f"usage within {limits}", timeout_s=60)
    job.finish()
