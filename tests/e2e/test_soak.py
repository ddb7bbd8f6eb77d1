"""The long tests, which `make soak` runs. SOAK_SEEDS picks the seeds, as in `100-120` or `7`."""

import json
import random
import time

import pytest

from outlast.cli.drills.schedule import ADD, FAULTS
from outlast.storage import open_store
from rig.chaos import SEEDS, Chaos
from rig.jobs import OUTLAST, SCRIPTS, listed, outlast

pytestmark = pytest.mark.soak


@pytest.mark.parametrize("seed", SEEDS)
def test_fifty_faults_of_every_kind(cluster, minio, relay, seed):
    chaos = Chaos(cluster, minio, relay, seed)
    chaos.run(faults=50)
    print(f"seed {seed}: {chaos.fired.total()} faults, {dict(chaos.fired)}")


@pytest.mark.parametrize("seed", SEEDS)
def test_twenty_faults_strike_a_sharded_model(node, seed):
    layout, draw = ("fsdp", "hsdp", "fsdp_tp", "zero", "pipeline", "tp")[seed % 6], random.Random(seed)
    # A second NaN before a checkpoint would rightly skip data.
    faults = ["nan", *draw.choices([each for each in FAULTS if each not in ("nan", ADD)], k=19)]
    options = {"layout": layout, "steps": 300, "guard": layout in ("zero", "pipeline"), "eager": seed % 2}
    flags = "--nnodes=2", "--nproc-per-node=2", f"--seed={seed}", f"--faults={','.join(faults)}"
    job = node.start([*OUTLAST, "drill", *flags, SCRIPTS / "meshes.py", json.dumps(options)])
    assert job.process.wait(timeout=3000) == 0, job.stdout + job.stderr
    assert "Identical, bit for bit." in job.stdout


def test_a_long_run_stays_small(node, minio, relay):
    job = node.run(ranks=1, url=minio.new_url(), script="long.py", steps=100_000, save_every=100)
    assert job.process.wait(timeout=3000) == 0, job.stderr
    assert len(job.events("checkpoint")) == 1001

    sizes = {
        folder: [each["size"] for each in minio.fs.find(f"{job.url}/{folder}", detail=True).values()]
        for folder in ("journal", "events", "history", "checkpoints")
    }
    assert len(sizes["journal"]) == 100 and max(sizes["journal"]) < 8 * 1024
    assert sum(sizes["events"]) < 512 * 1024 and len(listed("checkpoints", job.url)) == 3
    assert len(open_store(job.url).keys("nodes")) == 1

    started = time.monotonic()
    status = node.start([*OUTLAST, "status", job.url], env={"AWS_ENDPOINT_URL": relay.endpoint}).finish()
    status_s = time.monotonic() - started
    assert "100000 of 100000" in status.stdout and len(relay.requests) == 3
    assert outlast("report", job.url, "-o", report := node.folder / "report.html").code == 0
    assert report.stat().st_size < 512 * 1024
    print({folder: (len(of), sum(of)) for folder, of in sizes.items()})
    print(f"status: {status_s:.2f} s; report: {time.monotonic() - started - status_s:.1f} s")
