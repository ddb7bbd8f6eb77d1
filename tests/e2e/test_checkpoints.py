import shutil
import signal
from pathlib import Path

import pytest
import safetensors.torch
import torch

from outlast.storage import Journal, open_store
from outlast.storage.checkpoint.reader import Reader
from rig.jobs import fault, listed, outlast
from rig.servers import with_small_mount


def truncate(path):
    path.write_bytes(path.read_bytes()[:-7])


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-3] ^= 1
    path.write_bytes(data)


def folders(url):
    return {checkpoint["step"]: Path(checkpoint["url"]) for checkpoint in listed("checkpoints", url)}


def tensor_file(folder):
    return max(folder.glob("*.safetensors"))


def weights_at(url, step):
    store = open_store(url)
    (ref,) = (ref for ref in Journal(store).read().checkpoints if ref.step == step)
    return Reader(store, ref).read(only="model")


@pytest.fixture
def finished_run(node, undisturbed):
    shutil.copytree(undisturbed().url, node.url)
    return node.url


def test_damaged_checkpoints_are_passed_over_with_a_warning(node, undisturbed):
    node.run("--keep-last=9").finish()
    at = folders(node.url)
    truncate(tensor_file(at[40]))
    tensor_file(at[30]).unlink()
    flip_a_bit(tensor_file(at[20]))
    checked = outlast("verify", node.url)
    assert checked.code == 70 and "3 of 5 checkpoints" in checked.err

    job = node.run().finish()
    warnings = job.events("checkpoint_damaged")
    assert [(event["step"], event["level"]) for event in warnings] == [(s, "warning") for s in (40, 30, 20)]
    for event, reason in zip(warnings, ("bytes, not", "is missing", "checksum"), strict=True):
        assert reason in event["message"]
    assert [event["step"] for event in job.events("restored")] == [10]
    assert job.weights == undisturbed().weights
    assert outlast("verify", node.url).code == 0


def test_with_no_whole_checkpoint_it_stops_and_deletes_nothing(node, finished_run):
    for folder in folders(finished_run).values():
        flip_a_bit(folder / "manifest.json")
    before = set((finished_run / "checkpoints").rglob("*"))
    job = node.run()
    assert "no whole one" in job.error(70)
    assert not job.said("step")
    assert set((finished_run / "checkpoints").rglob("*")) == before


def test_a_finished_run_restores_and_yields_nothing(node, finished_run, undisturbed):
    job = node.run(ranks=3).finish()
    assert not job.said("step") and not job.events("checkpoint")
    assert job.weights == undisturbed().weights


def test_a_changed_model_is_refused_with_the_difference(node, finished_run):
    before = listed("checkpoints", finished_run)
    error = node.run(width=20, lr=0.5).error(2)
    assert "shape of head.weight: was [2, 16] float32, now [2, 20] float32" in error
    assert "lr of parameter group 0: was 0.01, now 0.5" in error
    assert "does not fit this script" in node.run("--accept-changes", width=20).error(2)
    assert listed("checkpoints", finished_run) == before
    assert "finished\nstep        40 of 40, loss" in outlast("status", finished_run).out
    assert outlast("verify", finished_run).code == 0


def test_retention_keeps_the_last_k_and_every_mth(node):
    stale = node.url / "checkpoints/0000000007-0t0123abcd"
    job = node.run("--keep-last=2", "--keep-every=3", save_every=4, faults=[fault("gate", 1)])
    job.wait_for_event("started")
    stale.mkdir(parents=True)
    (stale / "00000-00000.safetensors").write_text("an upload that an earlier term never committed")
    job.open_gate(1)
    job.finish()
    committed = [event["step"] for event in job.events("checkpoint")]
    assert committed == list(range(0, 41, 4))
    for_good = {min(step for step in committed if step >= multiple) for multiple in (12, 24, 36)}
    assert list(folders(node.url)) == sorted(for_good | set(committed[-2:]))
    assert set((node.url / "checkpoints").iterdir()) == set(folders(node.url).values())


def test_a_save_interval_saves_between_the_steps_of_the_cadence(node):
    job = node.run("--save-interval=200ms", steps=10**6, save_every=10**5)
    job.wait_for(lambda: len(job.events("checkpoint")) >= 3, "two timed saves")
    assert 0 < job.events("checkpoint")[1]["step"] < job.events("checkpoint")[2]["step"] < 10**5


def test_training_goes_on_through_an_outage_and_a_crash_in_it(node, minio, undisturbed):
    faults = [fault("gate", 15), fault("kill", 24, rank=1), fault("gate", 35)]
    job = node.run("--keep-last=9", url=minio.new_url(), faults=faults, awaits_uploads_until=19)
    job.wait_for_gate()
    job.wait_for_event("checkpoint", step=10)
    with minio.frozen():
        job.open_gate(15)
        job.wait_for_gate(2)
        assert [event["step"] for event in job.events("checkpoint")] == [0, 10]
        assert job.wait_for_event("save_delayed")["step"] == 30
    job.open_gate(35)
    job.finish()
    assert job.faults == ["crash"]
    # Uploaded fifteen steps late, and after the death of a rank that wrote part of it.
    torch.testing.assert_close(weights_at(job.url, 20), weights_at(undisturbed().url, 20), rtol=0, atol=0)
    assert outlast("verify", job.url).code == 0
    assert job.weights == undisturbed().weights


def test_a_disk_that_fills_up_gives_one_error_and_keeps_what_was_committed(node):
    disk, copy = node.folder / "disk", node.folder / "copy"
    disk.mkdir()
    copy_afterwards = ["sh", "-c", '"$@"; code=$?; cp -r disk/run copy; exit $code', "sh"]
    prefix = [*with_small_mount(disk, "5m"), *copy_afterwards]
    job = node.run(
        "--save-timeout=2s", url=disk / "run", prefix=prefix, ballast=500_000, awaits_uploads_until=19
    )
    error = job.error(70)
    assert "no space left" in error and "checkpoint of step 10 is safe" in error
    assert len(job.events("storage_failed")) == 1
    assert job.said("step")[-1]["number"] == 40
    assert list(folders(copy)) == [0, 10]
    assert outlast("verify", copy).code == 0


def test_a_second_agent_is_refused_beside_a_live_one_and_fences_off_a_frozen_one(node, undisturbed):
    first = node.run(faults=[fault("gate", 15)])
    first.wait_for_gate()
    first.wait_for_event("checkpoint", step=10)
    assert f"is going on, in process {first.process.pid}" in node.run(lr=0.5).error(2)

    first.process.send_signal(signal.SIGSTOP)
    second = node.run().finish()
    before = listed("checkpoints", node.url)
    first.process.send_signal(signal.SIGCONT)
    first.open_gate(15)
    assert "taken over" in first.error(70)
    assert listed("checkpoints", node.url) == before
    assert outlast("verify", node.url).code == 0
    assert second.weights == undisturbed().weights


def test_export_gives_the_final_weights_in_both_formats(node, finished_run, undisturbed):
    assert outlast("export", finished_run, node.folder / "new folder/w.safetensors").code == 0
    assert outlast("export", finished_run, node.folder / "w.pt").code == 0
    loaded = torch.load(node.folder / "w.pt", weights_only=True)
    assert loaded["head.weight"].flatten().tolist() == undisturbed().said("end")[0]["head"]
    torch.testing.assert_close(safetensors.torch.load_file(node.folder / "new folder/w.safetensors"), loaded)

    truncate(tensor_file(folders(finished_run)[40]))
    result = outlast("export", finished_run, node.folder / "w.pt")
    assert "step 30" in result.out and "passing over" in result.err


def test_the_reading_verbs_print_for_people(finished_run):
    assert "step        40 of 40" in outlast("status", f"{finished_run}/").out
    assert "finished" in outlast("events", finished_run).out.splitlines()[-1]
    assert len(outlast("checkpoints", finished_run).out.splitlines()) == 4
    assert outlast("verify", finished_run).out == "step 20: ok\nstep 30: ok\nstep 40: ok\n"
