"""Jobs and commands on Google's and Azure's stores."""

import json

import pytest

from outlast.storage import open_store
from rig.emulators import on
from rig.jobs import OUTLAST, listed, outlast, saved_steps
from rig.relay import NOT_HTTP
from rig.servers import ROOT
from rig.trainers import assert_same_bits

FOLDERS = ("journal", "checkpoints", "events", "history", "nodes")


def succeed(*arguments):
    result = outlast(*arguments)
    assert result.code == 0, result.out + result.err
    return result.out


@on("gcs", "azure")
def test_a_trainer_resumes_with_the_same_bits_and_its_run_can_be_read(cloud, make, tmp_path):
    make(run_url=cloud.url).fit(10)
    resumed = make(run_url=cloud.url)
    assert [step.number for step in resumed.steps(20)] == list(range(11, 21))
    (calm := make()).fit(20)
    assert_same_bits(resumed, calm)

    assert listed("status", cloud.url)[0]["status"] == "finished" and saved_steps(cloud.url)[-1] == 20
    assert "restored" in {event["kind"] for event in listed("events", cloud.url)}
    succeed("verify", cloud.url)
    succeed("export", cloud.url, tmp_path / "weights.safetensors")
    succeed("report", cloud.url, "--output", tmp_path / "report.html")
    assert (tmp_path / "weights.safetensors").exists() and cloud.url in (tmp_path / "report.html").read_text()


@pytest.mark.soak
@on("gcs", "azure")
def test_a_job_loses_its_coordinator_is_steered_and_ends_with_the_same_bits(cloud, cluster):
    job = cluster(
        "1:2", "--rdzv-conf=last_call_timeout=60", "--keep-last=99", url=cloud.url, save_every=10_000
    )
    job.start(2)
    job.wait_for_training(2)
    saved = json.loads(succeed("save", job.url, "--json"))["step"]
    job.wait_for_placement()
    job.kill(job.coordinator)
    job.wait_for_training(1)
    succeed("rollback", job.url, f"--step={saved}")
    assert job.wait_for_event("restored")["step"] == saved
    job.wait_for_training(1)
    job.finish()
    assert job.faults == ["node_lost"] and len(job.events("elected")) == 2
    succeed("verify", job.url)


@pytest.mark.soak
@on("gcs", "azure")
def test_a_bucket_is_checked_and_its_run_is_stopped_and_resumed(cloud, node):
    succeed("doctor", cloud.url)
    job = node.run(url=cloud.url, endless=True, pace_s=0.05)
    job.wait_for_step(3)
    stopped = json.loads(succeed("stop", cloud.url, "--json"))["step"]
    assert not job.finish().said("end") and saved_steps(cloud.url)[-1] == stopped
    assert node.python(url=cloud.url, endless=True).wait_for_event("restored")["step"] == stopped


@pytest.mark.soak
@on("gcs", "azure")
def test_a_run_that_was_copied_from_a_folder_is_replayed(cloud, node):
    stored, store = ROOT / "tests/stored_runs", open_store(cloud.url)
    for path in (stored / "format-1").rglob("*"):
        if path.is_file():
            store.write(str(path.relative_to(stored / "format-1")), path.read_bytes())
    assert (
        "sample" in node.start([*OUTLAST, "replay", cloud.url, stored / "train.py", "12"]).finish(70).stdout
    )


@pytest.mark.soak
@on("gcs", "azure")
def test_a_script_is_drilled(cloud, node):
    flags = ["--nnodes=1", "--faults=kill-rank", f"--run-url={cloud.url}"]
    node.start([*OUTLAST, "drill", *flags, "-m", "outlast.cli.commands.demo_job", "20"]).finish()
    assert any("checkpoints" in path for _, path in cloud.relay.requests)


@pytest.mark.soak
@on("azure")
def test_a_sas_is_in_no_log_and_no_stored_file(cloud, node):
    sas = cloud.server.new_sas()
    env = {"AZURE_STORAGE_CONNECTION_STRING": cloud.server.connection_string(cloud.relay.endpoint, sas=sas)}
    job = node.run(url=cloud.url, ranks=1, env=env, endless=True, pace_s=0.05)
    job.wait_for_step(3)
    cloud.relay.inject("PUT .*checkpoints", NOT_HTTP)
    job.wait_for_event("storage_failed")
    cloud.relay.on_request = lambda *_: None
    (node.folder / "stop").touch()
    job.finish()
    store = open_store(cloud.url)
    keys = ["settings.json", *(key for folder in FOLDERS for key in store.keys(folder))]
    stored = b"".join(store.read(key) for key in keys).decode(errors="replace")
    assert "sig=***" in stored and sas.rpartition("sig=")[2] not in stored + job.stdout + job.stderr
