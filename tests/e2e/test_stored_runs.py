"""A run that a release has stored opens, whole, in this one. Never make such a fixture anew."""

import importlib.util
import json
import shutil
import sys
from pathlib import Path

import msgspec
import pytest
import safetensors.torch
import torch

from outlast.ops.schema.stored import FORMAT_VERSION
from outlast.storage.checkpoint.manifest import Manifest
from outlast.storage.run.record import RunRecord
from rig.jobs import OUTLAST, listed, outlast

STORED = Path(__file__).parents[1] / "stored_runs"


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def url(request, tmp_path):
    return shutil.copytree(STORED / f"format-{request.param}", tmp_path / "stored")


def exported(url, *flags):
    file = f"{url}.safetensors"
    assert outlast("export", url, file, *flags).code == 0
    return safetensors.torch.load_file(file)


def newest_entry(url):
    return json.loads(max((url / "journal").iterdir()).read_text())


@pytest.mark.parametrize("name", ["", "-phases"])
def test_no_field_has_been_added_without_a_new_format(name):
    """An older release would drop it in silence, unless the format's number makes it refuse the run."""
    url = STORED / f"format-{FORMAT_VERSION}{name}"
    manifest = json.loads(max(url.glob("checkpoints/*/manifest.json")).read_text())
    for stored, kind in ((newest_entry(url)["record"], RunRecord), (manifest, Manifest)):
        assert json.loads(msgspec.json.encode(msgspec.json.decode(json.dumps(stored), type=kind))) == stored


def test_every_command_reads_it(url):
    (status,) = listed("status", url)
    assert (status["status"], status["step"], status["faults"]) == ("finished", 12, {"nan": 6})
    assert status["skips"][0] == {"start": 16, "end": 24} and 0 < status["goodput"] < 1
    kept = [(each["step"], each["best"]) for each in listed("checkpoints", url)]
    assert kept == [(4, False), (8, True), (12, False)]
    kinds = [event["kind"] for event in listed("events", url)]
    assert (kinds.count("incident"), kinds[-1]) == (3, "finished") and "warning" not in kinds
    assert outlast("verify", url).code == 0
    assert outlast("report", url, "-o", url / "report.html").code == 0
    assert "validation/ema/loss" in (url / "report.html").read_text()


def test_it_is_replayed_and_then_resumed_as_if_it_had_been_made_today(url, node):
    script = STORED / "train.py"
    assert "sample" in node.start([*OUTLAST, "replay", url, script, "12"]).finish(70).stdout
    jobs = [
        node.start([sys.executable, "-u", script, "20"], env={"OUTLAST_RUN_URL": str(each)}, incubated=True)
        for each in (url, node.url)
    ]
    assert [[event["step"] for event in job.finish().events("restored")] for job in jobs] == [[12], []]
    assert newest_entry(url)["format"] == FORMAT_VERSION
    for flags in ([], ["--ema"], ["--step=best"]):
        # The fixture was computed on another machine.
        torch.testing.assert_close(exported(url, *flags), exported(node.url, *flags), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("loop", "package"), [("phases", "torch"), ("hugging-face", "transformers"), ("lightning", "lightning")]
)
def test_a_run_of_another_loop_is_resumed_as_if_it_had_been_made_today(node, tmp_path, loop, package):
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed")
    url = shutil.copytree(STORED / f"format-2-{loop}", tmp_path / "stored")
    command = [*OUTLAST, "run", "--nproc-per-node=2", "--metrics-port=0", *["--protect"] * (loop != "phases")]
    jobs = [
        node.start([*command, f"--run-url={each}", STORED / "loops.py", loop], each, incubated=True)
        for each in (url, node.url)
    ]
    resumed, new = (job.finish() for job in jobs)
    assert resumed.events("restored")[-1]["step"] == 5 and not new.events("restored")
    assert outlast("verify", url).code == 0
    torch.testing.assert_close(exported(url), exported(node.url), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("mode", "released"),
    [("exact", "ac7192da2d54ff3a"), ("all-reduce", "0d72f000a0e5f0e2"), ("ddp", "c9b5014a3dcbc5bc")],
)
def test_three_ranks_add_gradients_in_the_order_of_the_first_release(node, mode, released):
    """The hashes are what 0.1 prints. Never replace them."""
    flags = "--nproc-per-node=3", "--metrics-port=0", f"--run-url={node.url}"
    command = [*OUTLAST, "run", *flags, STORED / "sums.py", mode]
    job = node.start(command, node.url, env={"CUDA_VISIBLE_DEVICES": ""}, incubated=True).finish()
    assert f"weights {released}" in job.stdout
