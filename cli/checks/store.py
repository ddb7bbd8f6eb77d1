"""Tests every storage operation that a run needs, in a temporary folder."""

import contextlib
import os
import statistics
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from ...ops.background import for_each, in_background
from ...ops.errors import OutlastError, UsageError
from ...ops.quantities import format_duration, format_size
from ...storage import Journal, StorageError, Store
from ...storage.backends.local import LocalStore
from ...storage.backends.probe import IGNORED_CONDITION_ADVICE, probe
from .finding import Finding, checkpoint_bytes

_RACERS = 4
_RACES = 5
_FILES = 4
_FILE_BYTES = 16 * 1024**2
_SLOW_REQUEST_S = 0.5
_SLOW_BYTES_PER_S = 20 * 1024**2
# The usual time between a preemption notice and the node's shutdown.
_NOTICE_S = 30
_VERSIONS = Finding(
    "versioning",
    "warning",
    "a write got a version id, so the bucket keeps pruned checkpoints and every heartbeat",
    "Add a lifecycle rule that expires noncurrent versions and delete markers, or turn versioning off.",
)


def check_storage(store: Store, state_bytes: int | None) -> Iterator[Finding]:
    folder = f"doctor-{uuid.uuid4().hex[:12]}"
    checks: dict[str, Callable[[], Finding]] = {
        "access": lambda: _access(store, folder),
        "create-if-absent": lambda: _create_if_absent(store, folder),
        "throughput": lambda: _throughput(store, folder, state_bytes or checkpoint_bytes(store)),
        "run": lambda: _run(store),
    }
    has_access = True
    with _leaving_no_folder(store):
        try:
            for name, check in checks.items():
                try:
                    yield check() if has_access else Finding(name, "skipped", "it needs access")
                except OutlastError as error:
                    has_access = name != "access"
                    yield Finding.of(name, error)
            if store.keeps_versions:
                yield _VERSIONS
        finally:
            if has_access:
                with contextlib.suppress(StorageError):
                    store.delete_folder(folder)


def _access(store: Store, folder: str) -> Finding:
    key = f"{folder}/access"
    store.keys(folder)
    store.write(key, b"x")
    try:
        seconds = statistics.median(_timed(lambda: store.read(key)) for _ in range(5))
    finally:
        store.delete(key)
    found = f"can list, write, read and delete at {store.url}; a read takes {seconds * 1000:.0f} ms"
    if seconds > _SLOW_REQUEST_S:
        return Finding("access", "warning", found, "Elections wait on such reads. Use a nearer bucket.")
    return Finding("access", "ok", found)


def _create_if_absent(store: Store, folder: str) -> Finding:
    probe(store, folder)

    def wins(key: str) -> bool:
        try:
            return store.create(key, uuid.uuid4().bytes)
        except StorageError as error:
            if error.refused:
                raise
            return False  # S3 may answer the loser of a close race with a conflict.

    for race in range(_RACES):
        racers = [in_background(lambda race=race: wins(f"{folder}/race-{race}")) for _ in range(_RACERS)]
        if (winners := sum(racer.result() for racer in racers)) != 1:
            raise UsageError(
                f"{winners} of {_RACERS} writers won a race for one name.\n{IGNORED_CONDITION_ADVICE}"
            )
    return Finding("create-if-absent", "ok", f"one winner in each of {_RACES} races of {_RACERS} writers")


def _throughput(store: Store, folder: str, state_bytes: int | None) -> Finding:
    data, keys = os.urandom(_FILE_BYTES), [f"{folder}/file-{number}" for number in range(_FILES)]

    def read(key: str) -> None:
        if store.read(key) != data:
            raise UsageError("a file came back with other bytes.\nLook for a proxy that changes requests.")

    up = _FILES * _FILE_BYTES / _timed(lambda: for_each(lambda key: store.write(key, data), keys))
    down = _FILES * _FILE_BYTES / _timed(lambda: for_each(read, keys))
    found = f"writes {format_size(up)}/s, reads {format_size(down)}/s"
    if state_bytes:
        found += (
            f"; this node alone would save {format_size(state_bytes)} in {format_duration(state_bytes / up)}"
        )
    if state_bytes / up > _NOTICE_S if state_bytes else up < _SLOW_BYTES_PER_S:
        mend = (
            "The last save may not fit in a preemption's notice. Use a bucket in the nodes' region, "
            "spread the save over more nodes, or save more often."
        )
        return Finding("throughput", "warning", found, mend)
    return Finding("throughput", "ok", found)


def _run(store: Store) -> Finding:
    record = Journal(store).read()
    if not record:
        return Finding("run", "ok", "there is none yet, so `outlast run` would start one")
    newest = (
        f"its newest checkpoint is step {record.checkpoints[-1].step}"
        if record.checkpoints
        else "no checkpoint"
    )
    return Finding("run", "ok", f"{record.script}: {record.status}; {newest}")


def _timed(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


@contextlib.contextmanager
def _leaving_no_folder(store: Store) -> Iterator[None]:
    root = Path(store.url)
    missing = [path for path in (root, *root.parents) if not os.path.exists(path)]
    try:
        yield
    finally:
        for path in missing if isinstance(store, LocalStore) else ():
            with contextlib.suppress(OSError):
                path.rmdir()
