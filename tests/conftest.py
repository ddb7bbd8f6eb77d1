import contextlib
import functools
import json
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("rig")

from rig.isolation import is_offline, isolate  # noqa: E402

isolate()

from rig.cluster import Cluster  # noqa: E402
from rig.emulators import Azurite, FakeGcs  # noqa: E402
from rig.gpus import DEVICES  # noqa: E402
from rig.jobs import Node  # noqa: E402
from rig.relay import Relay  # noqa: E402
from rig.servers import Minio  # noqa: E402
from rig.trainers import make_trainer  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=HealthCheck,
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    """tests/e2e/test_offline.py runs these, in a network namespace."""
    if not is_offline():
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("offline")])
        items[:] = [item for item in items if not item.get_closest_marker("offline")]


@pytest.fixture
def node(tmp_path):
    node = Node(tmp_path)
    yield node
    node.close()


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """The finished job of one rank that meets no fault."""
    jobs = {}

    def run(expected_faults=False, **options):
        key = json.dumps(options, sort_keys=True)
        if key not in jobs:
            node = Node(tmp_path_factory.mktemp("undisturbed"))
            try:
                jobs[key] = node.run(ranks=1, **options).finish()
            finally:
                node.close()
            assert bool(jobs[key].faults) == expected_faults
        return jobs[key]

    return run


@pytest.fixture(scope="session")
def minio_server(tmp_path_factory):
    server = Minio(tmp_path_factory.mktemp("minio"))
    yield server
    server.close()


@pytest.fixture
def minio(minio_server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio_server.endpoint)
    return minio_server


@pytest.fixture(scope="session")
def gcs_server():
    with contextlib.closing(FakeGcs()) as server:
        yield server


@pytest.fixture(scope="session")
def azure_server(tmp_path_factory):
    with contextlib.closing(Azurite(tmp_path_factory.mktemp("azurite"))) as server:
        yield server


@pytest.fixture
def cloud(request, monkeypatch):
    """The server that the test's parameter names, behind a relay. See `rig.emulators.on`."""
    server = request.getfixturevalue(f"{request.param}_server")
    with contextlib.closing(Relay(server.endpoint)) as relay:
        for name, value in server.settings(relay.endpoint).items():
            monkeypatch.setenv(name, value)
        yield SimpleNamespace(name=request.param, server=server, relay=relay, url=server.new_url())


@pytest.fixture
def relay(minio):
    relay = Relay(minio.endpoint)
    yield relay
    relay.close()


@pytest.fixture
def cluster(request, node, undisturbed):
    clusters = []

    def reference(step):
        """The hash of the undisturbed state after each step, up to this one at least."""
        job = undisturbed(steps=(step // 800 + 1) * 800, save_every=10_000, hashes=True)
        return {each["number"]: each["hash"] for each in job.said("step")}

    def make(nnodes, *flags, url=None, **options):
        url = url or request.getfixturevalue("minio").new_url()
        clusters.append(Cluster(node, url, reference, nnodes, *flags, hashes=True, **options))
        return clusters[-1]

    yield make
    for each in clusters:
        each.close()


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture
def make(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    # However slow the disk, checkpoints then fall on the steps that the tests expect.
    monkeypatch.setattr("outlast.trainer.checkpoint.cadence._UPLOAD_WAIT_S", 120)
    return functools.partial(make_trainer, tmp_path)
