"""Outlast as a user gets it: built, installed elsewhere, and run from another folder."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest

from rig.jobs import OUTLAST, SCRIPTS, fault, listed
from rig.servers import ROOT, lacking


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_protected_job_and_the_demo_run_installed(tmp_path, monkeypatch, source):
    monkeypatch.delenv("PYTHONPATH", raising=False)  # It could point at this checkout.
    checkout, venv, elsewhere = tmp_path / "checkout", tmp_path / "venv", tmp_path / "elsewhere"
    shutil.copytree(
        ROOT, checkout, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "outlast-runs")
    )
    pip, offline = [sys.executable, "-m", "pip"], ["--no-deps", "--no-index", "--no-build-isolation"]
    if source == "wheel":
        run(*pip, "wheel", *offline, "-w", tmp_path, checkout)
        (requirement,) = tmp_path.glob("*.whl")
    elif not shutil.which("git"):
        lacking("git is not installed")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
            run("git", *arguments, cwd=checkout)
        requirement = f"git+{checkout.as_uri()}"

    # The new environment borrows the dependencies, but not the hook that points at this checkout.
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    (site_packages,) = venv.glob("lib/python*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    run(venv / "bin/python", "-m", "pip", "install", *offline, "--ignore-installed", requirement)
    shutil.rmtree(checkout)
    (elsewhere / "storage").mkdir(parents=True)
    (elsewhere / "trainer.py").write_text("raise SystemExit('the user has a trainer.py of their own')")
    where = run(venv / "bin/python", "-c", "import outlast.ops; print(outlast.ops.__file__)", cwd=elsewhere)
    assert where.startswith(str(venv))

    options = json.dumps({"faults": [fault("kill", 4)]})
    protected = ["run", "--protect", "--metrics-port=0", SCRIPTS / "lightning_fit.py", options]
    run(venv / "bin/outlast", *protected, cwd=tmp_path)
    (status,) = listed("status", tmp_path / "outlast-runs/lightning_fit")
    assert (status["status"], status["faults"]) == ("finished", {"crash": 1})
    if source == "git":  # The same files, so one demo is enough.
        return
    shown = run(venv / "bin/outlast", "demo", "--steps=40", cwd=elsewhere)
    calm, stormy = re.findall(r"^weights after .* (\w{32})$", shown, re.M)
    assert calm == stormy
    faults = ["add-node", "kill-rank", "nan", "add-node", "kill-coordinator", "hang", "preempt"]
    assert re.findall(r"^ +\d+ +([a-z-]+) .* s +\d+$", shown, re.M) == faults
    assert "The model writes" in shown
    assert sorted(os.listdir(elsewhere)) == ["storage", "trainer.py"]


def test_the_readmes_example_is_the_one_that_runs(node):
    example = ROOT / "examples/quickstart.py"
    assert example.read_text() in (ROOT / "README.md").read_text()
    job = node.start([*OUTLAST, "run", "--nproc-per-node=2", "--metrics-port=0", example]).finish()
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", job.stdout)]
    assert losses[-1] < losses[0]
    assert listed("status", node.folder / "outlast-runs/quickstart")[0]["step"] == 1000
