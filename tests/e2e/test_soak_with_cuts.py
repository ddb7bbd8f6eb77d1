"""Each kind of job under chaos, with every node in a network namespace of its own."""

import contextlib
import os
import subprocess
import sys

import pytest

from rig.chaos import SEEDS, Chaos
from rig.fixed_size_chaos import KINDS, FixedSizeChaos
from rig.network import HUB_ADDRESS, Network
from rig.relay import Relay
from rig.servers import ROOT, with_only_loopback

pytestmark = pytest.mark.soak


@pytest.mark.parametrize("kind", ["trainer", *KINDS])
@pytest.mark.parametrize("seed", SEEDS[::4])
def test_fifty_faults_and_cuts(request, tmp_path, kind, seed):
    if "HAS_OWN_NETWORK" not in os.environ:  # The test's own process has to be on the nodes' network.
        flags = ["-sq", "-m", "soak", "--timeout=3000", f"--basetemp={tmp_path}/inner", "-pno:cacheprovider"]
        command = [*with_only_loopback(), sys.executable, "-m", "pytest", *flags, request.node.nodeid]
        code = subprocess.call(command, cwd=ROOT, env=os.environ | {"HAS_OWN_NETWORK": "1"})
        assert code == 0
        return
    os.environ.update(NO_PROXY=f"127.0.0.1,{HUB_ADDRESS}", no_proxy=f"127.0.0.1,{HUB_ADDRESS}")
    node, cluster, minio = map(request.getfixturevalue, ("node", "cluster", "minio"))
    with (
        contextlib.closing(Network(is_hub=True)) as network,
        contextlib.closing(Relay(minio.endpoint, HUB_ADDRESS)) as relay,
    ):
        parts = cluster, minio, relay, f"{kind} {seed}", network
        chaos = Chaos(*parts) if kind == "trainer" else FixedSizeChaos(kind, node, *parts)
        chaos.run(faults=50)
    print(f"{kind}, seed {seed}: {chaos.fired.total()} faults, {dict(chaos.fired)}")
