"""What must be true before a checkpoint is committed, and what an upload survives."""

import os
import shutil
import threading

import pytest
import torch

from outlast.daemon.control import committer
from outlast.daemon.control.uploader import StartUpload, Uploader
from outlast.ops import OutlastError
from outlast.ops.ipc import framing
from outlast.ops.ipc.messages import Contents, Extent, Position, RankEvent, Share
from outlast.storage.backends.local import LocalStore
from outlast.storage.checkpoint import manifest
from outlast.storage.checkpoint.slot import new_slot
from outlast.storage.run import journal
from outlast.trainer.checkpoint import limits
from rig.jobs import listed, outlast, saved_steps
from rig.trainers import assert_same_bits, events
from rig.waiting import wait_until
from simulator.storage import Bucket


@pytest.fixture
def on_write(monkeypatch):
    """Calls `instead(key, data)` for each tensor file. It returns what to store, or None for nothing."""
    monkeypatch.setattr(committer, "_VISIBILITY_DELAYS_S", (0,))
    write = LocalStore.write

    def install(instead):
        def replacement(store, key, data):
            if (data := instead(key, data) if key.endswith(".safetensors") else data) is not None:
                write(store, key, data)

        monkeypatch.setattr(LocalStore, "write", replacement)

    return install


@pytest.mark.parametrize(("stored", "problem"), [(None, "is missing"), (b"cut", "has 3 bytes")])
def test_a_snapshot_whose_files_are_not_in_storage_is_not_committed(make, on_write, stored, problem):
    on_write(lambda key, data: stored if "0010-" in key else data)
    (trainer := make()).fit(15)
    assert saved_steps(trainer.url) == [0, 5, 15] and outlast("verify", trainer.url).code == 0
    (failure,) = events(trainer, "storage_failed")
    assert "step 10 is not committed" in failure["message"] and problem in failure["message"]


def test_storage_that_keeps_losing_files_ends_the_run_and_prunes_nothing(make, on_write):
    make().fit(10)
    on_write(lambda key, data: None)
    with pytest.raises(OutlastError, match="3 times in a row"):
        (trainer := make()).fit(100)
    assert saved_steps(trainer.url) == [0, 5, 10] and outlast("verify", trainer.url).code == 0


def test_frozen_parameters_that_have_vanished_are_stored_again(make):
    def net():
        model = torch.nn.Linear(4, 4)
        model.table = torch.nn.Parameter(torch.ones(2**19), requires_grad=False)
        return model

    trainer = make(net=net)
    for step in trainer.steps(15):
        if step.number == 7:
            wait_until(lambda: saved_steps(trainer.url) == [0, 5], "the commit")
            shutil.rmtree(trainer.url / "frozen")
    assert [event["step"] for event in events(trainer, "checkpoint_damaged")] == [0, 5]
    assert saved_steps(trainer.url) == [15] and outlast("verify", trainer.url).code == 0


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("can't start new thread"), KeyError("a bug")])
def test_any_error_in_an_upload_is_reported_and_the_upload_is_made_again(make, on_write, error):
    errors = [error]

    def fail_once(key, data):
        if "0005-" in key and errors:
            raise errors.pop()
        return data

    on_write(fail_once)
    (trainer := make()).fit(10)
    assert repr(error) in events(trainer, "storage_failed")[0]["message"]
    assert saved_steps(trainer.url) == [0, 5, 10] and events(trainer, "storage_recovered")


def test_a_cancelled_upload_starts_no_further_file_reports_nothing_and_leaves_nothing():
    store, started, may_go_on, reports = Bucket(), [], threading.Event(), []
    store.on_change = lambda key: (started.append(key), may_go_on.wait())
    files = {f"{number}.safetensors": Extent(0, 1) for number in range(100)}
    share = Share(
        position=Position(0, 0, 0), incident=False, files=files, checksums={}, contents=Contents(b"", {})
    )
    uploader = Uploader(store, reports.append, reports.append)
    os.ftruncate(slot := new_slot(), 1)
    uploader.hold(0, slot, share)
    uploader.start(StartUpload("checkpoints/x", (0,), False))
    wait_until(lambda: started, "the first file")
    uploader.cancel()
    may_go_on.set()
    wait_until(lambda: not store.files, "the removal")
    os.close(slot)
    assert len(set(started)) < 50 and reports == []


class Seen:
    text = ""

    def state_dict(self):
        return {"count": 1, "text": self.text}

    def load_state_dict(self, state):
        self.text = state["text"]


@pytest.mark.parametrize(
    ("module", "limit", "expected"),
    [
        (limits, "MAX_PLAIN_BYTES", r"cannot save state/seen/text: it takes 1\.0 MiB.* limit of 512\.0 KiB"),
        (manifest, "MAX_MANIFEST_BYTES", r"manifest of step 10 would take 1\.0 MiB.* limit of 512\.0 KiB"),
    ],
)
def test_state_past_a_limit_is_refused_before_it_is_committed(make, monkeypatch, module, limit, expected):
    monkeypatch.setattr(module, limit, 2**19)
    trainer = make(state={"seen": (seen := Seen())})
    trainer.after_update(lambda step: setattr(seen, "text", "x" * 2**20 * (step > 7)))
    with pytest.raises(OutlastError, match=expected):
        trainer.fit(14)
    assert saved_steps(trainer.url) == [0, 5]
    (resumed := make(state={"seen": Seen()})).fit(15)
    (calm := make(url="calm")).fit(15)
    assert_same_bits(resumed, calm)


def test_the_limit_counts_the_state_of_every_rank(monkeypatch):
    monkeypatch.setattr(limits, "MAX_PLAIN_BYTES", 100)
    own = b'{"dict":[["seen","%s"]]}' % (b"x" * 40)
    limits.check_plain_state(b"null", own, [len(own)])
    with pytest.raises(OutlastError, match=r"cannot save seen: .* each of 2"):
        limits.check_plain_state(b"null", own, [len(own)] * 2)


def test_a_journal_entry_or_a_message_that_could_not_be_read_is_not_written(make, monkeypatch):
    (trainer := make()).fit(5)
    monkeypatch.setenv("OUTLAST_KEEP_LAST", "100")
    # The refused commit never frees the slot, so the next save may wait all of this time.
    monkeypatch.setattr("outlast.trainer.checkpoint.cadence._UPLOAD_WAIT_S", 3)
    monkeypatch.setattr(journal, "MAX_ENTRY_BYTES", 4096)
    with pytest.raises(OutlastError, match=r"limit of 4\.0 KiB. Its largest part is `checkpoints`"):
        make().fit(500)
    assert listed("status", trainer.url)[0]["checkpoint_step"] > 5

    monkeypatch.setattr(framing, "MAX_MESSAGE_BYTES", 1024)
    with pytest.raises(
        OutlastError, match=r"RankEvent message would take 2\.0 KiB, past the limit of 1\.0 KiB"
    ):
        framing.frame(RankEvent("warning", 0, {"message": "x" * 2000}))
