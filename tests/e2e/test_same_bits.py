import os
import signal

import psutil
import pytest

from rig.jobs import fault, listed
from rig.servers import with_unresolvable_hostname
from rig.waiting import is_gone, wait_until


@pytest.mark.parametrize("ranks", [2, 3, 6])
def test_the_number_of_ranks_changes_no_bit(node, undisturbed, ranks):
    job = node.run(ranks=ranks, workers=1).finish()
    assert job.weights == undisturbed().weights
    losses = {step["number"]: step["loss"] for step in job.said("step")}
    assert losses == {step["number"]: step["loss"] for step in undisturbed().said("step")}
    assert [end["ranks"] for end in job.said("end")] == [ranks] * ranks
    assert not job.faults


@pytest.mark.parametrize("ranks", [2, 3], ids=["all-reduce", "slices"])
def test_gradients_and_state_that_span_several_buckets(node, undisturbed, ranks):
    wide = {"width": 800_000, "steps": 2, "smooth": True}
    job = node.run(ranks=ranks, faults=[fault("kill", 2, rank=0)], **wide).finish()
    assert job.faults == ["crash"]
    assert job.weights == undisturbed(**wide).weights


def test_a_hostname_that_does_not_resolve_is_no_obstacle(node, undisturbed):
    job = node.run(prefix=with_unresolvable_hostname(), faults=[fault("kill", 14, rank=1)]).finish()
    assert job.faults == ["crash"]
    assert job.weights == undisturbed().weights


def test_plain_python_gives_the_same_bits_and_hands_its_run_to_an_agent(node, undisturbed):
    first = node.python(steps=17, faults=[fault("nan", 4), fault("poison", 12, where="body")]).finish()
    assert first.faults == ["nan", "nan"]
    second = node.run().finish()
    assert min(step["number"] for step in second.said("step")) == 18
    assert second.weights == undisturbed().weights


def test_every_kind_of_fault_against_s3_changes_no_bit(node, minio, undisturbed):
    faults = [
        fault("kill", 4, rank=1),
        fault("freeze", 8, rank=0),
        fault("nan", 13, rank=1),
        fault("poison", 16, rank=0, where="body"),
        fault("gate", 26, rank=0),
    ]
    url = minio.new_url()
    first = node.run("--step-timeout=5s", url=url, workers=2, faults=faults)
    first.wait_for_gate()
    first.wait_for_event("checkpoint", step=20)
    wait_until(lambda: any(e["step"] == 20 for e in listed("events", url)), "the events to be stored")
    first.process.kill()
    assert first.faults == ["crash", "hang", "nan", "nan"]
    assert [event["step"] for event in first.events("rollback")] == [10]

    second = node.run(ranks=3, url=url + "/", workers=2, faults=faults).finish()
    assert [event["step"] for event in second.events("restored")] == [20]
    assert second.weights == undisturbed().weights
    stored = [event["cause"] for event in listed("events", url) if event["kind"] == "fault"]
    assert stored == [*first.faults, "node_lost"]
    (status,) = listed("status", url)
    assert (status["status"], status["step"]) == ("finished", 40)
    assert status["faults"] == {"crash": 1, "hang": 1, "nan": 2, "node_lost": 1}


def test_survivors_keep_their_state_wherever_a_rank_dies(node, undisturbed):
    faults = [
        fault("kill", 1, rank=0),
        fault("kill", 6, rank=2, where="backward"),
        fault("kill", 12, rank=0, where="update"),
        fault("raise", 18, rank=1, where="body"),
        fault("terminate", 23, rank=1),
        fault("kill", 27, rank=0),
        fault("kill", 27, rank=1),
        fault("kill", 40, rank=2, where="update"),
    ]
    job = node.run(ranks=3, own_group=True, faults=faults).finish()
    assert len(job.said("injected")) == len(faults)
    assert job.faults == ["crash"] * len(faults)
    assert len(job.events("rank_started")) == 3 + len(faults)
    assert not job.events("restored")
    assert job.weights == undisturbed().weights
    assert [end["ranks"] for end in job.said("end")] == [3, 3, 3]


def test_a_fault_during_recovery_and_the_loss_of_every_rank(node, undisturbed):
    faults = [
        fault("gate", 14, rank=0),
        fault("gate", 25, rank=None, where="body"),
        fault("kill", 0, 1, "end"),
    ]
    job = node.run(faults=faults)
    job.wait_for_gate()
    os.kill(job.pid_of(1), signal.SIGKILL)
    job.wait_for(lambda: len(job.events("rank_started")) == 3, "the replacement")
    server = psutil.Process(job.pid_of(0)).parent()
    os.kill(job.pid_of(1), signal.SIGKILL)
    server.kill()
    job.wait_for(lambda: len(job.events("rank_started")) == 4, "the second replacement")
    job.open_gate(14)
    job.wait_for_gate(3)
    for pid in [job.pid_of(rank) for rank in (0, 1)]:
        os.kill(pid, signal.SIGKILL)
    job.finish()

    assert job.faults == ["crash"] * 5
    restored = job.events("restored")
    assert [event["step"] for event in restored] == [20, 40]
    assert all(event["files_from_memory"] for event in restored)
    assert {step["number"] for step in job.said("step") if step["replayed"]} == set(range(21, 26))
    assert job.weights == undisturbed().weights
    assert all(is_gone(event["pid"]) for event in job.events("rank_started"))


def test_a_script_with_a_collective_before_its_loop_is_restarted_whole(node, undisturbed):
    job = node.run(barrier_first=True, faults=[fault("gate", 14, rank=None)])
    job.wait_for_gate(2)
    psutil.Process(job.pid_of(1)).kill()
    assert job.finish().faults == ["crash"]
    assert "collective before its loop" in job.events("warning")[0]["message"]
    assert [(event["source"], event["step"]) for event in job.events("restored")] == [("salvage", 13)]
    assert job.weights == undisturbed().weights


def test_replicas_that_drift_apart_are_not_saved(node, undisturbed):
    job = node.run(faults=[fault("drift", 13, rank=1, where="body")]).finish()
    assert job.faults == ["diverged"] and listed("status", node.url)[0]["faults"] == {"diverged": 1}
    assert "ranks 0 and 1 differ in model/sometimes" in job.events("fault")[0]["message"]
    assert [event["step"] for event in job.events("rollback")] == [10]
    assert job.weights == undisturbed().weights


def test_regrouping_leaks_nothing_in_the_survivor_or_the_agent(node):
    kills = [fault("kill", step, rank=1) for step in range(6, 40, 2) if step % 5]
    faults = [fault("gate", 4), *kills, fault("gate", 44)]
    job = node.run(save_every=3, steps=44, faults=faults, collects_garbage=False)
    usage = []
    for count, step in enumerate((4, 44), 1):
        job.wait_for_gate(count)
        job.wait_for_event("checkpoint", step - step % 3)
        usage.append([psutil.Process(pid).num_fds() for pid in (job.process.pid, job.pid_of(0))])
        job.open_gate(step)
    job.finish()
    assert len(job.faults) == len(kills)
    # One descriptor lost in each round would pass these bounds.
    assert all(after - before < len(kills) / 2 for before, after in zip(*usage, strict=True))
    threads = [step["threads"] for step in job.said("step") if step["rank"] == 0]
    assert min(threads[-3:]) - threads[2] < len(kills) / 2
