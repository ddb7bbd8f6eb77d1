import itertools

import pytest
from msgspec.structs import replace

from outlast.ops import OutlastError
from outlast.ops.ipc.messages import Contents, Position
from outlast.storage import Journal, Run, StorageError, open_store
from outlast.storage.backends.local import LocalStore
from outlast.storage.checkpoint.manifest import Upload, verify, write_manifest
from outlast.storage.run import journal
from outlast.storage.run.record import Retention, RunRecord, committed


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    return open_store(request.getfixturevalue("minio").new_url() if request.param == "s3" else tmp_path)


def save(run, step):
    sources = {f"{rank}.safetensors": lambda rank=rank: bytes([step, rank]) for rank in range(2)}
    folder = run.new_folder(step, False)
    files = Upload(run.store, folder, sources).attempt()
    ref = write_manifest(run.store, folder, Position(0, step, 0), Contents(b"null", {}), files)
    run.record = committed(run.record, ref, Retention(keep_last=1), save_every=1)
    run.flush()


def test_a_deposed_writer_commits_and_deletes_nothing(store):
    old = Run.open(store, "train.py")
    save(old, 1)
    new = Run.open(store, "train.py")
    with pytest.raises(journal.Deposed):
        save(old, 2)
    old.prune()
    assert Journal(store).read() == new.record
    verify(store, new.record.checkpoints[0])


def test_a_writer_that_slept_through_pruning_is_still_deposed(store, monkeypatch):
    monkeypatch.setattr(journal, "KEPT_ENTRIES", 3)
    old, new = Run.open(store, "train.py"), Run.open(store, "train.py")
    for step in range(5):
        save(new, step)
    assert len(store.keys("journal")) == 3
    with pytest.raises(journal.Deposed):
        save(old, 9)
    assert Journal(store).read() == new.record


class Failing(LocalStore):
    """Its nth call fails, before or after it has taken effect."""

    def __init__(self, root, nth, after):
        super().__init__(root)
        calls = itertools.count()

        def failing(call):
            def run(*arguments):
                if next(calls) != nth:
                    return call(*arguments)
                if after:
                    call(*arguments)
                raise StorageError("injected", refused=False)

            return run

        for name in ("read", "write", "create", "keys", "delete", "delete_folder"):
            setattr(self, name, failing(getattr(self, name)))


def test_a_large_file_whose_crc_is_refused_is_sent_signed_instead(minio, relay, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", relay.endpoint)
    store, data = open_store(minio.new_url()), bytes(range(256)) * 2**13
    store.write("first", data)
    monkeypatch.setattr("outlast.storage.backends.s3._crc_of", lambda _: "AAAAAA==")
    store.write("second", data)
    store.write("third", data)
    assert [path.rpartition("/")[2] for _, path in relay.requests] == ["first", "second", "second", "third"]
    assert store.read("first") == store.read("second") == store.read("third") == data


@pytest.mark.parametrize("changed", [False, True])
def test_an_append_whose_reply_was_lost_can_be_made_again(tmp_path, changed):
    writer, record = Journal(Failing(tmp_path, 0, after=True)), RunRecord(run_id="a")
    with pytest.raises(StorageError):
        writer.append(record)
    writer.append(record := replace(record, timeline=int(changed)))
    assert Journal(LocalStore(tmp_path)).read() == record


def test_a_failed_listing_is_not_an_empty_run(tmp_path):
    save(Run.open(LocalStore(tmp_path), "train.py"), 1)
    with pytest.raises(StorageError):
        Journal(Failing(tmp_path, 0, after=False)).read()


def test_checkpoints_beside_an_empty_journal_are_an_error(store):
    save(Run.open(store, "train.py"), 1)
    store.delete_folder("journal")
    with pytest.raises(OutlastError, match="checkpoints but no journal"):
        Run.open(store, "train.py")


@pytest.mark.parametrize(
    ("was", "now", "expected"),
    [
        (b'"term":1', b'"term":3', "checksum"),
        (b"}}", b"", "is damaged"),
        (b'"format":2', b'"format":3', "Upgrade"),
    ],
)
def test_a_journal_entry_that_cannot_be_trusted_stops_the_run(tmp_path, was, now, expected):
    Run.open(LocalStore(tmp_path), "train.py")
    (entry,) = (tmp_path / "journal").iterdir()
    entry.write_bytes(entry.read_bytes().replace(was, now))
    with pytest.raises(OutlastError, match=expected):
        Run.open(LocalStore(tmp_path), "train.py")


def test_another_script_is_refused_before_it_can_depose_anyone(store):
    save(run := Run.open(store, "train.py"), 1)
    with pytest.raises(OutlastError, match=r"script: was train\.py, now other\.py"):
        Run.open(store, "other.py")
    save(run, 2)


def test_a_store_that_ignores_the_condition_is_refused(tmp_path):
    class Careless(LocalStore):
        def create(self, key, data):
            self.write(key, data)
            return True

    with pytest.raises(OutlastError, match="ignores create-if-absent"):
        Run.open(Careless(tmp_path), "train.py")


def test_urls_are_taken_as_people_type_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for typed in ("~/my run/", "my run", f"file://{tmp_path}/my%20run", f" {tmp_path}//my run "):
        assert open_store(typed).url == f"{tmp_path}/my run"
    assert open_store("S3://bucket//a b/").url == "s3://bucket/a b"
