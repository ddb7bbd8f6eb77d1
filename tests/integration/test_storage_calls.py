"""Every storage call of a save, a prune and a rollback is made to fail, or is a process's last."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import threading
import time

import pytest

from outlast.cli.commands.rollback import _roll_back
from outlast.cli.common.requests import ask, new_request
from outlast.daemon.control.committer import Committer
from outlast.daemon.control.effects import Commit
from outlast.daemon.control.run_state import Rules, RunState
from outlast.ops.backoff import Backoff
from outlast.ops.ipc.messages import Contents, Extent, Hello, Position, Share
from outlast.ops.schema.stored import TensorEntry
from outlast.storage import Journal, Run, StorageError, Store
from outlast.storage.backends import retry
from outlast.storage.backends.local import LocalStore
from outlast.storage.checkpoint.manifest import Upload, verify
from outlast.storage.checkpoint.slot import new_slot, sources_in
from outlast.storage.run import journal
from outlast.storage.run.eventlog import EventLog, read_events
from outlast.storage.run.record import Retention
from outlast.storage.run.status import status_of

HELLO = Hello(identity={}, target="", total_steps=9, micro_size=1, save_every=1)


class FaultyStore(LocalStore):
    """Calls `inject` before or after its nth call has taken effect. It deletes key by key, as S3 does."""

    delete_folder = Store.delete_folder

    def __init__(self, root, nth, after, inject):
        super().__init__(root)
        self.calls, lock = 0, threading.Lock()

        def with_fault(call):
            def run(*arguments):
                with lock:
                    self.calls += 1
                    if self.calls != nth:
                        return call(*arguments)
                    if after:
                        call(*arguments)
                    inject()

            return run

        for name in ("read", "read_into", "write", "create", "keys", "delete"):
            setattr(self, name, with_fault(getattr(self, name)))


class Writer:
    def __init__(self, store):
        self.run = Run.open(store, "train.py")
        rules = Rules(script="train.py", retention=Retention(keep_last=2))
        events = EventLog(store, self.run.record.term)
        self.run_state = RunState(self.run, rules, lambda kind, step, **_: events.add(event(kind, step)))
        self.run_state.accept_hello(HELLO)
        self.committer = Committer(self.run_state, events)

    def save(self, step):
        """With frozen parameters that are new to every other checkpoint."""
        frozen = {"w": TensorEntry("U8", (0,), ())} if self.run_state.frozen_digest != f"{step // 2}" else {}
        names = ["0.safetensors", "1.safetensors", *["frozen-0.safetensors"] * len(frozen)]
        share = Share(
            position=Position(self.run.record.timeline, step, step),
            incident=False,
            files=dict.fromkeys(names, Extent(0, 1)),
            checksums={},
            contents=Contents(b"null", {}, (), f"{step // 2}", frozen),
        )
        with open(new_slot(), "wb", buffering=0) as slot:
            slot.write(bytes([step]))
            folder = self.run.new_folder(step, incident=False)
            upload = Upload(self.run.store, folder, sources_in(slot.fileno(), share.files))
            files = retry.retry(upload.attempt, on_failure=lambda _: None)
        self.committer.commit(Commit(folder, share, files, started=0))
        self.committer.catch_up()


def event(kind, step):
    return {"time": time.time(), "kind": kind, "step": step}


def story(store, confirm):
    """`confirm` is given an index of STATES, once that state has been acknowledged."""
    writer = Writer(store)
    writer.save(3)
    confirm(1)
    writer.run_state.roll_back("live", 2, from_step=3)
    writer.committer.journal().result()
    confirm(2)
    writer.save(4)
    confirm(3)
    writer.run_state.close(0, 4, "stopped")
    writer.committer.journal().result()
    ask(store, new_request("rollback", 2), lambda record: _roll_back(2, record), timeout_s=60)
    confirm(4)


# After each part of the story: the timeline, and the steps of the checkpoints.
STATES = [(0, [1, 2]), (0, [2, 3]), (1, [2]), (1, [2, 4]), (2, [2])]


def fail():
    raise StorageError("injected", refused=False)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("after", [False, True], ids=["before", "after"])
@pytest.mark.parametrize("inject", [fail, die])
def test_the_run_opens_whole_whichever_call_has_a_fault(tmp_path, monkeypatch, inject, after):
    monkeypatch.setattr(journal, "KEPT_ENTRIES", 3)
    monkeypatch.setattr(retry, "_BACKOFF", Backoff(0, 0))
    monkeypatch.setattr(os, "fsync", lambda _: None)
    fork, reached = multiprocessing.get_context("fork"), set()
    for nth in itertools.count(1):
        first = Writer(intact := LocalStore(root := tmp_path / str(nth)))
        first.save(1)
        first.save(2)
        confirmed, calls = fork.RawValue("i"), fork.RawValue("i", nth)

        def live(nth=nth, root=root, confirmed=confirmed, calls=calls):
            store = FaultyStore(root, nth, after, inject)
            with contextlib.suppress(StorageError):
                story(store, lambda part: setattr(confirmed, "value", part))
            calls.value = store.calls

        (process := fork.Process(target=live)).start()
        process.join()
        has_fired = calls.value >= nth
        assert process.exitcode == (-signal.SIGKILL if inject is die and has_fired else 0)

        record = Journal(intact).read()
        state = (record.timeline, [ref.step for ref in record.checkpoints])
        assert state in STATES[confirmed.value : confirmed.value + 2], f"at call {nth}"
        reached.add(STATES.index(state))
        for ref in record.checkpoints:
            verify(intact, ref)
        assert status_of(intact)["checkpoint_step"] == state[1][-1]
        assert "warning" not in [each["kind"] for each in read_events(intact)]

        (heir := Writer(intact)).save(5)
        stored = {key.rpartition("/")[0] for key in (*intact.keys("checkpoints"), *intact.keys("frozen"))}
        assert stored == heir.run.record.folders(), "what was left half done is swept up"
        if not has_fired:
            break
    assert nth > 50 and reached >= ({0, 1, 2, 3, 4} if inject is die else {0, 4})
