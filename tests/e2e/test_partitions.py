"""Cuts in a real network. `finish` compares every step of every node with an undisturbed run."""

import itertools
import json
import subprocess

import pytest

from rig.jobs import OUTLAST
from rig.network import HUB_ADDRESS, Network
from rig.servers import Minio


@pytest.fixture
def network(tmp_path, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)  # An init() in this process leaves it at lo.
    network = Network()
    try:
        minio = Minio(tmp_path / "minio", inside=network.hub, host=HUB_ADDRESS)
        monkeypatch.setenv("AWS_ENDPOINT_URL", minio.endpoint)
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.setenv(name, HUB_ADDRESS)
        yield network
        minio.close()
    finally:
        network.close()


@pytest.mark.parametrize("every_cut", [False, pytest.param(True, marks=pytest.mark.soak)])
def test_no_cut_makes_two_histories_or_flaps(network, cluster, every_cut):
    """The first two cuts break gloo's connections. The simulator covers the others."""
    flags = ["--heartbeat-timeout=4s", "--rdzv-conf=last_call_timeout=60"]
    job = cluster("2:3", *flags, url="s3://runs/cut", pace_s=0.1)
    hosts = [network.add_host() for _ in range(3)]
    address = {job.add(address=None, prefix=inside): address for address, inside in hosts}
    job.wait_for_training(3, on=job.jobs)

    def stays_as_it_is(side):
        """For longer than any timeout that could set off another change."""
        job.wait_for_training(2, on=side)
        changes, step = job.events("elected", "resized", "fault"), job.step
        job.wait_for(lambda: job.step > step + 70, "seven seconds of training")
        job.wait_for_checkpoint()
        assert job.events("elected", "resized", "fault") == changes
        network.heal()
        job.wait_for_training(3, on=job.jobs)

    # A partition, with storage on both sides. The coordinator is left below MIN, and gives way.
    alone, majority = job.coordinator, job.followers
    for other in majority:
        network.cut(address[alone], address[other])
        network.cut(address[other], address[alone])
    stays_as_it_is(majority)
    assert [event["node"] for event in job.events("resigned")] == [alone.name]
    assert len(job.events("elected")) == 2

    # One way, between two nodes that both reach the coordinator.
    network.cut(*(address[each] for each in job.followers))
    stays_as_it_is([job.coordinator])
    assert "cannot connect to each other" in job.events("fault")[-1]["message"]

    if every_cut:
        # One way, from the coordinator to a node, which sees its heartbeat in storage and waits.
        deaf, other = job.followers
        warnings = len(deaf.events("warning"))
        network.cut(address[job.coordinator], address[deaf])
        stays_as_it_is([job.coordinator, other])
        assert any(
            "is alive, but does not answer" in each["message"] for each in deaf.events("warning")[warnings:]
        )
        assert len(job.events("elected")) == 2

        # From storage alone: first a node, and then the coordinator.
        for terms in (2, 3):
            cut = job.followers[0] if terms == 2 else job.coordinator
            network.cut(address[cut], HUB_ADDRESS, how="reject with tcp reset")
            stays_as_it_is([each for each in job.jobs if each is not cut])
            assert len(job.events("elected")) == terms
    job.finish()

    listing = subprocess.check_output([*network.hub, *OUTLAST, "events", job.url, "--json"], text=True)
    commits = [
        event["step"] for event in map(json.loads, listing.splitlines()) if event["kind"] == "checkpoint"
    ]
    assert all(earlier < later for earlier, later in itertools.pairwise(commits))
    assert set(job.faults) == {"node_lost"}
    assert not any(step["replayed"] for step in job.said("step"))
