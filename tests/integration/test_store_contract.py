"""What every store promises: a folder, and the three clouds' stores on their emulators."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from outlast.ops.background import for_each
from outlast.ops.backoff import Backoff
from outlast.storage import StorageError, open_store
from outlast.storage.backends import bucket
from rig.emulators import case, on
from rig.relay import CUT_SHORT, LOST_REPLY, RESET, Answer, AzureAnswer, GoogleAnswer
from rig.waiting import free_port

LARGE = bytes(range(256)) * 2**12
# The first of each is that cloud's throttling.
PASSING = {
    "minio": [
        Answer(503, "SlowDown"),
        Answer(500, "InternalError"),
        Answer(400, "RequestTimeout"),
        Answer(400, "KMS.ThrottlingException"),
        Answer(400, "IDPCommunicationError"),
        Answer(400, "IncompleteBody"),
        Answer(409, "ConditionalRequestConflict"),
    ],
    "gcs": [
        GoogleAnswer(429, "rateLimitExceeded"),
        GoogleAnswer(403, "userRateLimitExceeded"),
        GoogleAnswer(503, "backendError", "an invalid state"),
        GoogleAnswer(409, "conflict"),
    ],
    "azure": [
        AzureAnswer(503, "ServerBusy"),
        AzureAnswer(500, "OperationTimedOut"),
        AzureAnswer(500, "InternalError"),
    ],
}
FROM_A_PROXY = [Answer(502), Answer(504), Answer(408), Answer(429)]
FINAL = {
    "minio": [Answer(400, "InvalidArgument"), Answer(501, "NotImplemented")],
    "gcs": [GoogleAnswer(400, "invalid"), GoogleAnswer(501, "notImplemented")],
    "azure": [AzureAnswer(409, "BlobImmutableDueToPolicy"), AzureAnswer(412, "LeaseIdMissing")],
}
EXPIRED = {
    "minio": Answer(400, "ExpiredToken"),
    "gcs": GoogleAnswer(401, "authError", "Invalid Credentials"),
    "azure": AzureAnswer(401, "InvalidAuthenticationInfo"),
}
on_every_cloud = on("minio", "gcs", "azure")


@pytest.fixture(params=[case(name) for name in ("folder", "minio", "gcs", "azure")])
def any_store(request, tmp_path, monkeypatch):
    if request.param == "folder":
        return open_store(tmp_path)
    server = request.getfixturevalue(f"{request.param}_server")
    for name, value in server.settings(server.endpoint).items():
        monkeypatch.setenv(name, value)
    return open_store(server.new_url())


@pytest.fixture
def store(cloud, monkeypatch):
    monkeypatch.setattr(bucket, "_BACKOFF", Backoff(0, 0))
    monkeypatch.setattr("outlast.storage.backends.spacing.WriteSpacing.wait_for_turn", lambda *_: None)
    return open_store(cloud.url)


def error_of(call, *arguments):
    with pytest.raises(StorageError) as caught:
        call(*arguments)
    return caught.value


def test_one_of_several_racing_writers_wins(any_store):
    with ThreadPoolExecutor(6) as pool:
        for number in range(10):
            won = list(pool.map(any_store.create, [f"race/{number}"] * 6, [bytes([n]) for n in range(6)]))
            assert won.count(True) == 1
            assert any_store.read(f"race/{number}") == bytes([won.index(True)])


def test_a_read_is_cut_off_past_its_limit(any_store):
    any_store.write("some", b"0123456789")
    any_store.write("empty", b"")
    assert [any_store.read("some", limit) for limit in (3, 10, 99)] == [b"0123", b"0123456789", b"0123456789"]
    assert (any_store.read("empty"), any_store.read("absent")) == (b"", None)


def test_each_change_shows_at_once_to_another_client(any_store):
    other = open_store(any_store.url)
    assert other.keys("a") == [] and other.read("a/1") is None
    for key in ("a/1", "a/deep/2", "ab/3"):
        any_store.write(key, b"old")
    assert other.sizes("a") == {"a/1": 3, "a/deep/2": 3}
    any_store.write("a/1", b"newer")
    any_store.delete("a/deep/2")
    any_store.delete("a/deep/2")
    assert other.sizes("a") == {"a/1": 5} and other.read("a/1") == b"newer"
    any_store.delete_folder("a")
    assert (other.keys("a"), other.keys("ab")) == ([], ["ab/3"])
    assert any_store.create("a/1", b"again")


def test_a_prefix_is_taken_as_it_is(any_store):
    odd = open_store(f"{any_store.url}/é +%41#1&{{b}}[*]")
    assert odd.create("a/1", b"x") and not odd.create("a/1", b"y")
    assert (odd.keys("a"), odd.read("a/1")) == (["a/1"], b"x")
    assert any_store.keys("é +%41#1&{b}[*]") == ["é +%41#1&{b}[*]/a/1"]


def test_a_large_file_comes_back_whole(any_store):
    """It is past the sizes at which gcsfs and Azure's client would send it in parts."""
    data = random.Random(0).randbytes(2**20 + 1) * 65
    assert any_store.create("a/large", data)
    assert any_store.sizes("a") == {"a/large": len(data)}
    is_whole = any_store.read("a/large", len(data)) == data
    assert is_whole and len(any_store.read("a/large", 2**24)) == 2**24 + 1


@pytest.mark.soak
def test_a_listing_goes_past_its_first_page(any_store):
    keys = [f"many/{number:04}" for number in range(5001 if any_store.url.startswith("az:") else 1001)]
    for_each(lambda key: any_store.write(key, b""), keys)
    assert any_store.keys("many") == keys


@on_every_cloud
def test_a_download_shows_its_progress(store):
    store.write("file", LARGE * 20)
    calls = []
    store.on_progress = lambda: calls.append(None)
    store.read("file")
    assert len(calls) >= 3


@on_every_cloud
def test_no_call_fails_for_one_passing_error(cloud, store):
    for number, mishap in enumerate([PASSING[cloud.name][0], RESET, LOST_REPLY]):
        folder = f"folder-{number}"
        for call, arguments, expected in [
            (store.write, (f"{folder}/a", LARGE), None),
            (store.create, (f"{folder}/b", b"ours"), True),
            (store.create, (f"{folder}/a", b"too late"), False),
            (store.create, (f"{folder}/b", b"ours"), False),
            (store.read, (f"{folder}/a",), LARGE),
            (store.sizes, (folder,), {f"{folder}/a": len(LARGE), f"{folder}/b": 4}),
            (store.delete, (f"{folder}/b",), None),
        ]:
            fault = cloud.relay.inject("", mishap, times=1)
            assert call(*arguments) == expected and fault.fired, (mishap, call)


@on_every_cloud
def test_each_passing_error_is_tried_again(cloud, store):
    for answer in PASSING[cloud.name] + FROM_A_PROXY:
        fault = cloud.relay.inject("", answer, times=1)
        assert store.read("absent") is None and fault.fired, answer


@on_every_cloud
def test_a_body_that_breaks_off_is_read_again(cloud, store):
    store.write("file", LARGE)
    fault = cloud.relay.inject("GET", CUT_SHORT, times=1)
    assert store.read("file") == LARGE and fault.fired


@on_every_cloud
def test_a_passing_error_that_lasts_is_an_outage_and_is_then_reported_at_once(cloud, store):
    store.write("file", b"")
    for number, mishap in enumerate(PASSING[cloud.name] + FROM_A_PROXY):
        fault = cloud.relay.inject("", mishap)
        error = error_of(store.write, f"file-{number}", LARGE)
        assert not error.refused and not error.is_ambiguous, mishap
        assert fault.fired == (1 if number else 4)


@on_every_cloud
def test_a_final_error_is_not_tried_again_and_keeps_the_servers_reason(cloud, store):
    for answer in FINAL[cloud.name]:
        fault = cloud.relay.inject("", answer)
        error = error_of(store.create, "file", b"")
        assert error.refused and not error.is_ambiguous and fault.fired == 1, answer
        assert answer.message in str(error)


@on_every_cloud
def test_credentials_that_expire_are_an_outage_unless_they_never_worked(cloud, store):
    store.write("file", b"kept")
    fault = cloud.relay.inject("", EXPIRED[cloud.name], times=1)
    assert store.read("file") == b"kept" and fault.fired
    cloud.relay.inject("", EXPIRED[cloud.name])
    assert not error_of(store.read, "file").refused
    mistake = error_of(open_store(store.url).read, "file")
    assert mistake.refused and "the credentials were refused" in str(mistake)
    cloud.relay.on_request = lambda *_: None
    assert store.read("file") == b"kept"


@on_every_cloud
def test_a_missing_bucket_is_not_an_empty_run(store):
    absent = open_store(store.url.replace("://runs/", "://absent/"))
    for error in (error_of(absent.keys, "journal"), error_of(absent.write, "file", b"")):
        assert error.refused and "absent does not exist" in str(error)


@on_every_cloud
def test_a_silent_endpoint_may_be_a_mistake_or_an_outage(cloud, store, monkeypatch):
    ((setting, value),) = cloud.server.settings(f"http://127.0.0.1:{free_port()}").items()
    monkeypatch.setenv(setting, value)
    error = error_of(store.read, "file")
    assert error.is_ambiguous and not error.refused and setting in str(error)


@on_every_cloud
def test_sixteen_requests_go_out_at_once(cloud, store):
    for number in range(16):
        store.write(f"folder/{number}", b"")
    together = threading.Barrier(16, timeout=10)
    cloud.relay.on_request = lambda method, _: together.wait() and None if method == "DELETE" else None
    store.delete_folder("folder")
    assert not together.broken and not store.keys("folder")
