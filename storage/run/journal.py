"""The journal: numbered entries, each written with create-if-absent. The highest holds the current record."""

import re

import msgspec
import xxhash

from ...ops import system
from ...ops.errors import OutlastError, UsageError
from ...ops.quantities import format_size
from ...ops.schema.stored import FORMAT_VERSION
from ..backends.store import Store
from .record import SNAPSHOT_FOLDER, RunRecord

KEPT_ENTRIES = 100
MAX_ENTRY_BYTES = 64 * 1024**2
_ENTRY_KEY = re.compile(r"journal/(\d{10})\.json")


class Deposed(OutlastError):
    """Another writer has taken the journal over."""


class _Version(msgspec.Struct):
    format: int


class _Entry(_Version):
    writer: str
    time: float
    record_hash: str
    record: msgspec.Raw


class Journal:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._writer = system.unique_id()
        self._number = 0

    def read(self) -> RunRecord | None:
        """Returns the newest record, or None if there is no run. The next `append` follows that entry."""
        while numbers := self._numbers():
            if entry := self._entry(numbers[-1]):  # It may be pruned between the two calls.
                self._number = numbers[-1]
                return self._record(entry, self._number)
        if self._store.keys("checkpoints") and not self._numbers():
            raise OutlastError(
                f"{self._store.url} has checkpoints but no journal, so it is not known which are whole.\n"
                "Put the journal folder back, or use another URL for a new run."
            )
        return None

    def read_existing(self) -> RunRecord:
        if record := self.read():
            return record
        run, inside, _ = self._store.url.rpartition("/checkpoints/")
        if inside and self._store.read("manifest.json"):
            raise UsageError(f"{self._store.url} is one checkpoint of a run.\nGive the run's URL: {run}")
        raise UsageError(f"there is no run at {self._store.url}.\nGive the URL that `outlast run` used.")

    def append(self, record: RunRecord) -> None:
        """Safe to call again after a StorageError, with the same record or a newer one."""
        body = msgspec.json.encode(record)
        entry = _Entry(FORMAT_VERSION, self._writer, system.wall_time(), _hash(body), msgspec.Raw(body))
        data = msgspec.json.encode(entry)
        if len(data) > MAX_ENTRY_BYTES:
            raise _too_large(record, len(data))
        while True:
            number = self._number + 1
            if self._store.create(_key(number), data):
                break
            # The existing entry may be ours, if an earlier write succeeded and its reply was lost.
            taken = self._entry(number)
            if not taken or taken.writer != self._writer:
                raise self._deposed()
            if taken.record_hash == entry.record_hash:
                break
            self._confirm(number)
        for old in self._confirm(number)[:-KEPT_ENTRIES]:
            self._store.delete(_key(old))

    def check(self) -> None:
        """Raises Deposed if another writer has appended since this one did."""
        newest = self._numbers()[-1:]
        if newest and newest[0] > self._number:
            entry = self._entry(newest[0])
            if not entry or entry.writer != self._writer:
                raise self._deposed()

    def _confirm(self, number: int) -> list[int]:
        # A stalled writer can create an entry whose number its successor has already used and pruned.
        numbers = self._numbers()
        if numbers[-1:] != [number]:
            raise self._deposed()
        self._number = number
        return numbers

    def _deposed(self) -> Deposed:
        return Deposed(
            f"another process has taken over the run at {self._store.url}, so this one has stopped.\n"
            "That was another `outlast run`, or an `outlast stop` or `rollback` that found this one silent."
        )

    def _numbers(self) -> list[int]:
        return [int(match[1]) for key in self._store.keys("journal") if (match := _ENTRY_KEY.fullmatch(key))]

    def _entry(self, number: int) -> _Entry | None:
        data = self._store.read(_key(number), MAX_ENTRY_BYTES)
        if data is None:
            return None
        if len(data) > MAX_ENTRY_BYTES:
            raise self._damaged(number, f"it is larger than {MAX_ENTRY_BYTES} bytes")
        try:
            version = msgspec.json.decode(data, type=_Version).format
            if not 1 <= version <= FORMAT_VERSION:
                raise UsageError(
                    f"{self._store.url} is in format {version}, and this Outlast reads formats 1 to "
                    f"{FORMAT_VERSION}.\nUpgrade Outlast."
                )
            return msgspec.json.decode(data, type=_Entry)
        except (ValueError, RecursionError) as error:
            raise self._damaged(number, str(error)) from None

    def _record(self, entry: _Entry, number: int) -> RunRecord:
        if _hash(bytes(entry.record)) != entry.record_hash:
            raise self._damaged(number, "its checksum does not match")
        try:
            record = msgspec.json.decode(entry.record, type=RunRecord)
        except (ValueError, RecursionError) as error:
            raise self._damaged(number, str(error)) from None
        if not all(map(SNAPSHOT_FOLDER.fullmatch, record.folders())):
            raise self._damaged(number, "it names a folder outside the run")
        return record

    def _damaged(self, number: int, reason: str) -> OutlastError:
        return OutlastError(
            f"the journal entry {self._store.url_of(_key(number))} is damaged: {reason}.\n"
            "Delete that file to go on from the entry before it."
        )


def _too_large(record: RunRecord, size: int) -> UsageError:
    largest = max(record.__struct_fields__, key=lambda name: len(msgspec.json.encode(getattr(record, name))))
    return UsageError(
        f"the run's journal entry would take {format_size(size)}, past the limit of "
        f"{format_size(MAX_ENTRY_BYTES)}. Its largest part is `{largest}`.\n"
        "The committed checkpoints are safe. Go on in a new run with pretrained=, and a larger --keep-every."
    )


def _key(number: int) -> str:
    return f"journal/{number:010}.json"


def _hash(data: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)
