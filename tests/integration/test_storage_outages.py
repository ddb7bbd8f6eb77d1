"""An outage that outlasts a request's own tries, wherever a run cannot go on without storage."""

import collections
import threading

import pytest
import torch

from outlast.daemon.net import opening
from outlast.ops.backoff import Backoff
from outlast.ops.errors import GaveUp
from outlast.storage import Journal, Run, StorageError, open_store
from outlast.storage.backends import bucket, retry
from outlast.storage.backends.patient import PatientStore
from outlast.storage.checkpoint import reader
from outlast.trainer import load
from rig.jobs import listed, saved_steps
from rig.relay import CUT_SHORT, RESET, Answer
from rig.trainers import assert_same_bits

TIMEOUT, BROKEN, BUSY = Answer(400, "RequestTimeout"), Answer(500, "InternalError"), Answer(503, "SlowDown")
# More failures than one request's tries.
OUTAGE = 6


@pytest.fixture
def url(minio, relay, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", relay.endpoint)
    monkeypatch.setattr("outlast.storage.checkpoint.layout.FILE_BYTES", 2**17)
    for module in (bucket, retry, opening):
        monkeypatch.setattr(module, "_BACKOFF", Backoff(0.001, 0.02))
    return minio.new_url()


def wide():
    """Its checkpoint has several files."""
    return torch.nn.Sequential(torch.nn.Linear(4, 2**13), torch.nn.Linear(2**13, 4))


def trained(trainer, steps):
    for _ in trainer.steps(steps):
        pass
    return trainer


def reads(relay):
    return collections.Counter(
        path for method, path in relay.requests if method == "GET" and path.endswith(".safetensors")
    )


@pytest.mark.parametrize(
    ("moment", "mishap"),
    [("", BROKEN), ("", RESET), ("PUT .*journal/", TIMEOUT), ("PUT .*checkpoints/", TIMEOUT)],
)
def test_plain_python_starts_and_saves_through_an_outage(make, url, relay, moment, mishap):
    fault = relay.inject(moment, mishap, times=OUTAGE)
    trained(make(run_url=url), 5)
    assert fault.fired == OUTAGE and saved_steps(url) == [0, 5]


def test_an_agent_opens_its_run_through_an_outage_that_starts_early_or_late(url, relay):
    store, warnings = open_store(url), []
    for number, nth in enumerate((0, 2, 7, 9, 10), 1):
        fault = relay.inject("", BROKEN, times=OUTAGE, after=nth)
        run = opening.retry_opening(lambda: Run.open(store, "train.py"), None, warnings.append)
        assert fault.fired == OUTAGE and len(warnings) == number
        run.check()
        store.delete_folder("journal")
    assert "InternalError" in warnings[0]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [("AWS_SECRET_ACCESS_KEY", "credentials were refused"), (None, "bucket absent does not exist")],
)
def test_a_mistake_is_not_waited_for(url, monkeypatch, setting, expected):
    if setting:
        monkeypatch.setenv(setting, "the-wrong-secret")
    store = open_store(url if setting else "s3://absent/run")
    for start in (
        lambda: opening.retry_opening(lambda: Run.open(store, "train.py"), None, pytest.fail),
        lambda: retry.retry_briefly(lambda: Run.open(store, "train.py"), pytest.fail),
        Journal(PatientStore(store, pytest.fail)).read,
    ):
        with pytest.raises(StorageError, match=expected):
            start()


def test_an_address_that_has_never_answered_gets_only_the_short_wait(url, relay, monkeypatch):
    monkeypatch.setattr(retry, "_AMBIGUOUS_GRACE_S", 0.2)
    monkeypatch.setattr(retry, "_OUTAGE_GRACE_S", 10**6)
    relay.inject("", RESET)
    store, warnings = open_store(url), []
    for start in (
        lambda: opening.retry_opening(lambda: Run.open(store, "train.py"), None, warnings.append),
        lambda: retry.retry_briefly(lambda: Run.open(store, "train.py"), warnings.append),
        Journal(PatientStore(store, warnings.append)).read,
    ):
        with pytest.raises(StorageError, match="AWS_ENDPOINT_URL"):
            start()
    assert len(warnings) == 3


@pytest.mark.parametrize("mishap", [TIMEOUT, CUT_SHORT, Answer(400, "ExpiredToken")])
def test_a_restore_repeats_only_the_file_that_failed(make, url, relay, mishap):
    trained(make(run_url=url, net=wide), 5)
    relay.requests.clear()
    fault = relay.inject(r"GET .*00001\.safetensors", mishap, times=OUTAGE)
    resumed = trained(make(run_url=url, net=wide), 7)
    *others, failed = sorted(reads(relay).values())
    assert fault.fired == OUTAGE and failed == OUTAGE + 1 and set(others) == {1}
    assert_same_bits(resumed, trained(make(net=wide), 7))
    (warning,) = [each["message"] for each in listed("events", url) if each["kind"] == "warning"]
    assert "(--save-timeout), because cannot read" in warning


@pytest.mark.parametrize("mishap", [BROKEN, CUT_SHORT])
def test_a_restore_gives_up_at_the_save_timeout_and_deletes_nothing(make, url, relay, monkeypatch, mishap):
    trained(make(run_url=url), 5)
    monkeypatch.setenv("OUTLAST_SAVE_TIMEOUT", "300ms")
    relay.inject("GET .*safetensors", mishap)
    with pytest.raises(GaveUp, match=r"No file could be read for .* \(--save-timeout\)"):
        trained(make(run_url=url), 7)
    assert saved_steps(url) == [0, 5]


def test_the_timeout_counts_from_the_last_file_that_was_read(url, relay, monkeypatch):
    store, clock = open_store(url), [0]
    store.write("stuck", b"at last")
    store.write("other", b"")
    monkeypatch.setattr("outlast.ops.system.now", lambda: clock[0])

    def read_another():
        patient.read("other")
        clock[0] += 9

    patient = PatientStore(store, lambda _: None, save_timeout_s=10, check=read_another)
    relay.inject("stuck", BROKEN, times=20)
    assert patient.read("stuck") == b"at last" and clock[0] > 30


def test_pretrained_weights_are_read_through_an_outage(make, url, relay):
    source = trained(make(run_url=url, net=wide), 5)
    fault = relay.inject(r"GET .*00001\.safetensors", BUSY, times=OUTAGE)
    new = make(net=wide, pretrained=url, lr=0)
    assert_same_bits(trained(new, 1), source)
    assert fault.fired == OUTAGE

    fault = relay.inject("GET .*journal", TIMEOUT, times=OUTAGE)
    model = wide()
    with pytest.warns(UserWarning, match=r"waiting for up to .*RequestTimeout"):
        assert load(url, model).step == 5
    torch.testing.assert_close(model.state_dict(), source.model.state_dict(), rtol=0, atol=0)
    assert fault.fired == OUTAGE


def test_a_reader_holds_no_more_files_than_its_limit_allows(make, url, relay, monkeypatch):
    trained(make(run_url=url, net=wide), 1)
    store = open_store(url)
    checkpoint = reader.Reader(store, Journal(store).read().checkpoints[-1])
    sizes = sorted(entry.size for entry in checkpoint.manifest.files.values())
    monkeypatch.setattr(reader, "_MAX_BYTES_IN_FLIGHT", sum(sizes[-2:]))
    threads, read = set(), store.read
    monkeypatch.setattr(store, "read", lambda *args: threads.add(threading.current_thread()) or read(*args))
    checkpoint.read()
    assert len(sizes) > 2 and len(threads) <= 2
