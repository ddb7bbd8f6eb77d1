"""A short soak. `make soak` is the long one, and a seed that fails there belongs here."""

import pytest

from rig.chaos import Chaos


@pytest.mark.parametrize("seed", [12])
def test_bursts_of_faults_hang_nothing_lose_nothing_and_change_no_bit(cluster, minio, relay, seed):
    Chaos(cluster, minio, relay, seed).run(faults=12)
