"""What S3's store makes of refusals, of new credentials, and of a limit on writes."""

import itertools
import json
import shlex

import pytest

from outlast.cli.checks.store import check_storage
from outlast.ops.backoff import Backoff
from outlast.storage import Journal, Run, StorageError, open_store
from outlast.storage.backends import bucket, clients
from outlast.storage.run.eventlog import EventLog, append_event, read_events
from rig.relay import LOST_REPLY, Answer, OneWriteASecond

LARGE = bytes(range(256)) * 2**12


@pytest.fixture
def store(minio, relay, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", relay.endpoint)
    monkeypatch.setattr(bucket, "_BACKOFF", Backoff(0, 0))
    return open_store(minio.new_url())


@pytest.fixture
def key_file(tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setattr(clients, "_RENEWAL_GAP_S", 0)
    return tmp_path / "credentials"


def error_of(call, *arguments):
    with pytest.raises(StorageError) as caught:
        call(*arguments)
    return caught.value


def test_a_run_opens_whichever_request_fails(minio, store, relay):
    Run.open(store, "train.py")
    store.delete_folder("journal")
    for nth in itertools.count():
        fault = relay.inject("", Answer(500, "InternalError") if nth % 2 else LOST_REPLY, times=1, after=nth)
        Run.open(store, "train.py")
        if not fault.fired:
            break
        assert Journal(store).read().term == 1 and not store.keys("nodes")
        store.delete_folder("journal")
    assert nth >= 8


def test_an_event_whose_reply_was_lost_is_stored_once(store, relay):
    fault = relay.inject("PUT", LOST_REPLY, times=1)
    append_event(store, 1, event(1))
    assert fault.fired and list(read_events(store)) == [event(1)]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (Answer(403, "AccessDenied", "Access Denied."), "denied on PutObject.\nGrant s3:PutObject"),
        (
            Answer(403, "AccessDenied", "test-secret-key may not perform: kms:GenerateDataKey on key/7"),
            ": *** may not perform: kms:GenerateDataKey on key/7.\nGrant kms:GenerateDataKey",
        ),
        (Answer(403, "AccessDenied", "an explicit deny in a VPC policy"), "explicit deny in a VPC policy"),
        (Answer(400, "KMS.DisabledException", "key/7 is disabled"), "key/7 is disabled"),
        (Answer(404, "NoSuchBucket"), "the bucket runs does not exist"),
    ],
)
def test_a_refusal_keeps_the_servers_reason(store, relay, answer, expected):
    store.write("first", b"")
    relay.inject("", answer)
    error = error_of(store.write, "file", b"")
    assert error.refused and not error.is_ambiguous and expected in str(error)


@pytest.mark.parametrize(
    "answer",
    [Answer(400, "ExpiredToken"), Answer(403, "InvalidAccessKeyId"), Answer(403, "AccessDenied")],
    ids=lambda answer: answer.code,
)
def test_both_clients_pick_up_a_rotated_key(minio, store, relay, key_file, answer):
    text, old = minio.new_key()
    key_file.write_text(text)
    store.write("small", b"")
    store.write("large", LARGE)
    key_file.write_text(minio.new_key()[0])
    relay.revoked[old] = answer
    assert store.read("large") == LARGE
    store.write("another", LARGE)
    assert len(relay.with_revoked_key) == 1


def test_a_key_that_worked_is_waited_for_and_one_that_never_did_is_a_mistake(minio, store, relay, key_file):
    text, old = minio.new_key()
    key_file.write_text(text)
    store.write("file", b"kept")
    relay.revoked[old] = Answer(403, "InvalidAccessKeyId")
    assert not error_of(store.read, "file").refused
    mistake = error_of(open_store(store.url).read, "file")
    assert mistake.refused and not mistake.is_ambiguous
    key_file.write_text(minio.new_key()[0])
    assert store.read("file") == b"kept"


def test_credentials_that_were_missing_are_looked_for_again(minio, store, key_file):
    error = error_of(store.write, "large", LARGE)
    assert "no usable credentials" in str(error) and error.refused and error.is_ambiguous
    key_file.write_text(minio.new_key()[0])
    store.write("large", LARGE)
    assert store.read("large") == LARGE


def test_a_credential_process_may_fail_and_what_it_says_is_not_shown(store, key_file, tmp_path):
    keys = {"Version": 1, "AccessKeyId": "test-access-key", "SecretAccessKey": "test-secret-key"}
    (script := tmp_path / "source.sh").write_text("echo hunter2 >&2; exit 1")
    key_file.write_text(f"[default]\ncredential_process = sh {script}\n")
    message = str(error_of(store.write, "file", b""))
    assert "custom-process, has failed" in message and "hunter2" not in message
    failed = tmp_path / "failed"
    script.write_text(f"mkdir {failed} && exit 1; echo {shlex.quote(json.dumps(keys))}")
    store.write("file", b"")
    assert failed.exists()


def event(step):
    return {"time": 0, "kind": "warning", "step": step}


def test_a_log_is_not_rewritten_within_a_second_and_loses_or_repeats_nothing(store, relay):
    relay.on_request = limit = OneWriteASecond()
    log = EventLog(store, 1)
    for step in range(3):
        log.add(event(step))
        log.flush()
    assert not limit.refused

    relay.inject("PUT", LOST_REPLY)
    log.add(event(3))
    error_of(log.flush)
    relay.on_request = lambda *_: None
    log.add(event(4))
    log.flush()
    assert list(read_events(store)) == [event(step) for step in range(5)]


def test_writes_to_one_key_are_spaced_once_the_store_has_refused_one(store, relay):
    relay.on_request = limit = OneWriteASecond()
    for beat in range(3):
        store.write("heartbeat", bytes([beat]))
    assert store.read("heartbeat") == bytes([2]) and len(limit.refused) == 1


def test_the_doctor_warns_of_a_versioned_bucket(minio, monkeypatch):
    monkeypatch.setattr("outlast.cli.checks.store._FILE_BYTES", 1)
    found = {each.check: each for each in check_storage(open_store(minio.new_versioned_url()), None)}
    assert found["versioning"].verdict == "warning" and "lifecycle rule" in found["versioning"].mend
