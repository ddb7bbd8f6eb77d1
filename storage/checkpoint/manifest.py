"""A checkpoint's folder: safetensors files, and a manifest that maps each tensor to its files."""

import io
import re
from collections.abc import Callable
from typing import Annotated, Any, Generic

import msgspec
import xxhash
from msgspec.structs import replace

from ...ops import system
from ...ops.background import for_each
from ...ops.errors import OutlastError, UsageError
from ...ops.ipc.messages import Contents, Position
from ...ops.quantities import format_size
from ...ops.schema.stored import FORMAT_VERSION, CheckpointRef, FrozenRef, TensorEntry
from ..backends.store import Buffer, S, Store

MANIFEST = "manifest.json"
# Marks the files of frozen parameters. They go in a separate folder, which later checkpoints share.
FROZEN_PREFIX = "frozen-"
MAX_MANIFEST_BYTES = MAX_FILE_BYTES = 256 * 1024**2
_FILE_NAME = re.compile(r"[\w-]{1,64}\.safetensors", re.ASCII)


class Damaged(OutlastError):
    """A checkpoint's file is missing, or is not what was written."""


class FileEntry(msgspec.Struct, frozen=True):
    size: Annotated[int, msgspec.Meta(ge=0, le=MAX_FILE_BYTES)]
    hash: str


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: int
    timeline: int
    step: int
    cursor: int
    files: dict[str, FileEntry]
    tensors: dict[str, TensorEntry]
    # The state, with names in place of its tensors.
    tree: msgspec.Raw
    rank_trees: tuple[msgspec.Raw, ...] = ()


def describe(data: Buffer) -> FileEntry:
    return FileEntry(len(data), xxhash.xxh3_128_hexdigest(data))


class Measured(Generic[S]):
    """Passes a file on to another sink, and describes it."""

    def __init__(self, sink: S) -> None:
        self.sink, self._size, self._hash = sink, 0, xxhash.xxh3_128()

    def write(self, data: bytes) -> None:
        self._size += len(data)
        self._hash.update(data)
        self.sink.write(data)

    def describe(self) -> FileEntry:
        return FileEntry(self._size, self._hash.hexdigest())


class _Nowhere:
    def write(self, data: bytes) -> None:
        pass


class Upload:
    """Writes one node's files of a snapshot. After a failure, `attempt` goes on from where it stopped."""

    def __init__(
        self,
        store: Store,
        folder: str,
        sources: dict[str, Callable[[], Buffer]],
        between_files: Callable[[], None] = lambda: None,
    ) -> None:
        """`between_files` is called before and after each file. It may raise to stop the upload."""
        self.written: dict[str, FileEntry] = {}
        self._store, self._folder, self._sources = store, folder, sources
        self._between_files = between_files

    def attempt(self) -> dict[str, FileEntry]:
        for_each(self._write, sorted(self._sources.keys() - self.written.keys()))
        return self.written

    def remove(self) -> None:
        for_each(self._store.delete, [_key_of(self._folder, name) for name in self.written])

    def _write(self, name: str) -> None:
        self._between_files()
        data = self._sources[name]()
        self._store.write(_key_of(self._folder, name), data)
        self.written[name] = describe(data)
        self._between_files()


def find_missing(store: Store, folder: str, files: dict[str, FileEntry]) -> str | None:
    """Describes the first of a snapshot's files that storage does not show at its size."""
    expected = {_key_of(folder, name): entry.size for name, entry in files.items()}
    sizes: dict[str, int] = {}
    for parent in sorted({key.rpartition("/")[0] for key in expected}):
        sizes |= store.sizes(parent)
    for key, size in sorted(expected.items()):
        if key not in sizes:
            return f"{store.url_of(key)} is missing"
        if sizes[key] != size:
            return f"{store.url_of(key)} has {sizes[key]} bytes, not {size}"
    return None


def find_missing_frozen(store: Store, frozen: FrozenRef) -> str | None:
    try:
        return find_missing(
            store, frozen.folder, _read_manifest(store, frozen.folder, frozen.manifest_hash).files
        )
    except Damaged as error:
        return str(error)


def _key_of(folder: str, name: str) -> str:
    return f"{frozen_twin(folder) if name.startswith(FROZEN_PREFIX) else folder}/{name}"


def frozen_twin(folder: str) -> str:
    return f"frozen/{folder.partition('/')[2]}"


def write_manifest(
    store: Store,
    folder: str,
    position: Position,
    contents: Contents,
    files: dict[str, FileEntry],
    frozen: FrozenRef | None = None,
) -> CheckpointRef:
    """`frozen` is the earlier upload of the frozen parameters, for contents that leave them out."""

    def write(to: str, names: list[str], **parts: Any) -> bytes:
        step, cursor, timeline = position.step, position.cursor, position.timeline
        listed = {name: files[name] for name in sorted(names)}
        manifest = Manifest(
            format=FORMAT_VERSION, timeline=timeline, step=step, cursor=cursor, files=listed, **parts
        )
        data = msgspec.json.encode(manifest)
        if len(data) > MAX_MANIFEST_BYTES:
            raise UsageError(
                f"the manifest of step {step} would take {format_size(len(data))}, past the limit of "
                f"{format_size(MAX_MANIFEST_BYTES)}.\nIt lists {len(manifest.tensors)} tensors, and holds "
                "all state that is not in tensors. Keep large state in a few tensors or NumPy arrays."
            )
        store.write(f"{to}/{MANIFEST}", data)
        return data

    frozen_files = [name for name in files if name.startswith(FROZEN_PREFIX)]
    if contents.frozen_tensors:
        data = write(
            frozen_twin(folder), frozen_files, tensors=contents.frozen_tensors, tree=msgspec.Raw(b"null")
        )
        frozen = FrozenRef(frozen_twin(folder), describe(data).hash, contents.frozen_digest)
    data = write(
        folder,
        list(files.keys() - frozen_files),
        tensors=contents.tensors,
        tree=msgspec.Raw(contents.tree),
        rank_trees=tuple(map(msgspec.Raw, contents.rank_trees)),
    )
    return CheckpointRef(
        folder=folder,
        step=position.step,
        cursor=position.cursor,
        time=round(system.wall_time(), 3),
        size=len(data) + sum(entry.size for entry in files.values()),
        manifest_hash=describe(data).hash,
        validated=position.validated,
        scores=position.scores,
        frozen=frozen,
    )


def read_manifest(store: Store, ref: CheckpointRef) -> Manifest:
    """Reads the manifest, and adds the files and tensors of the checkpoint's frozen parameters."""
    own = _read_manifest(store, ref.folder, ref.manifest_hash)
    if not ref.frozen:
        return own
    frozen = _read_manifest(store, ref.frozen.folder, ref.frozen.manifest_hash)
    return replace(own, files=own.files | frozen.files, tensors=own.tensors | frozen.tensors)


def _read_manifest(store: Store, folder: str, expected_hash: str) -> Manifest:
    key = f"{folder}/{MANIFEST}"
    data = _read_checked(store, key, io.BytesIO, expected_hash).getvalue()
    try:
        manifest = msgspec.json.decode(data, type=Manifest)
    except (ValueError, RecursionError) as error:
        raise Damaged(f"{store.url_of(key)} cannot be read: {error}") from None
    used = {piece.file for entry in manifest.tensors.values() for piece in entry.pieces}
    if not used <= manifest.files.keys() or not all(map(_FILE_NAME.fullmatch, manifest.files)):
        raise Damaged(f"{store.url_of(key)} names a file outside its checkpoint")
    return manifest


def read_file(store: Store, ref: CheckpointRef, name: str, entry: FileEntry, new_sink: Callable[[], S]) -> S:
    """The sink gets the bytes before they are checked, so use nothing that it has made if this raises."""
    folder = ref.frozen.folder if ref.frozen and name.startswith(FROZEN_PREFIX) else ref.folder
    return _read_checked(store, f"{folder}/{name}", new_sink, entry.hash, entry.size)


def verify(store: Store, ref: CheckpointRef) -> None:
    """Reads every file in full, and raises Damaged if one is missing or corrupt."""
    files = read_manifest(store, ref).files

    def check(name: str) -> None:
        read_file(store, ref, name, files[name], _Nowhere)

    for_each(check, files)


def _read_checked(
    store: Store, key: str, new_sink: Callable[[], S], expected_hash: str, expected_size: int | None = None
) -> S:
    max_bytes = MAX_MANIFEST_BYTES if expected_size is None else expected_size
    measured = store.read_into(key, max_bytes, lambda: Measured(new_sink()))
    if measured is None:
        raise Damaged(f"{store.url_of(key)} is missing")
    found = measured.describe()
    if found.size > max_bytes:
        raise Damaged(f"{store.url_of(key)} is larger than {max_bytes} bytes")
    if expected_size is not None and found.size != expected_size:
        raise Damaged(f"{store.url_of(key)} has {found.size} bytes, not {expected_size}")
    if found.hash != expected_hash:
        raise Damaged(f"{store.url_of(key)} does not match its checksum")
    return measured.sink
