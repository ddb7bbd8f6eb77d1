"""A `Store` in a local folder. It avoids fsspec, whose local writes are neither atomic nor durable."""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from .store import CHUNK_BYTES, MAX_READ_BYTES, Buffer, S, StorageError, Store

_ADVICE = {
    errno.ENOSPC: "Free some space, or lower --keep-last.",
    errno.EDQUOT: "Free some space, or lower --keep-last.",
    errno.ENOTDIR: "Part of that path is a file; name a folder.",
    errno.EEXIST: "Part of that path is a file; name a folder.",
}
# The errors that a network file system gives when its server is unreachable.
_OUTAGES = (errno.ESTALE, errno.EIO, errno.ETIMEDOUT, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENOTCONN)


class LocalStore(Store):
    def __init__(self, root: Path) -> None:
        self._root = root
        self.url = str(root)

    def read(self, key: str, max_bytes: int = MAX_READ_BYTES) -> bytes | None:
        path = self._root / key
        with self._explained("read"), contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            return file.read(min(os.fstat(file.fileno()).st_size, max_bytes + 1))
        return None

    def read_into(self, key: str, max_bytes: int, new_sink: Callable[[], S]) -> S | None:
        path, sink, left = self._root / key, new_sink(), max_bytes + 1
        with self._explained("read"), contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            while chunk := file.read(min(CHUNK_BYTES, left)):
                sink.write(chunk)
                left -= len(chunk)
            return sink
        return None

    def write(self, key: str, data: Buffer) -> None:
        with self._staged(key, data) as staged:
            staged.replace(self._root / key)

    def create(self, key: str, data: bytes) -> bool:
        with self._staged(key, data) as staged:
            try:
                os.link(staged, self._root / key)
            except FileExistsError:
                return False
        return True

    def keys(self, folder: str) -> list[str]:
        def fail(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                raise error

        with self._explained("list"):
            return sorted(
                os.path.relpath(os.path.join(parent, name), self._root)
                for parent, _, names in os.walk(self._root / folder, onerror=fail)
                for name in names
            )

    def sizes(self, folder: str) -> dict[str, int]:
        found = {}
        for key in self.keys(folder):
            with self._explained("list"), contextlib.suppress(FileNotFoundError):
                found[key] = (self._root / key).stat().st_size
        return found

    def delete(self, key: str) -> None:
        with self._explained("delete from"):
            (self._root / key).unlink(missing_ok=True)

    def delete_folder(self, folder: str) -> None:
        with self._explained("delete from"), contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self._root / folder)

    @contextlib.contextmanager
    def _staged(self, key: str, data: Buffer) -> Iterator[Path]:
        folder = (self._root / key).parent
        staged = folder / f".{uuid.uuid4().hex}.partial"
        with self._explained("write to"):
            _make_folder(folder)
            try:
                with staged.open("wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                yield staged
            finally:
                staged.unlink(missing_ok=True)
            _sync_folder(folder)

    @contextlib.contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            advice = _ADVICE.get(
                error.errno or 0, f"Check the folder, and its permissions for user {os.geteuid()}."
            )
            reason = (error.strerror or str(error)).lower()
            raise StorageError(
                f"cannot {verb} {self.url}: {reason}.\n{advice}", refused=error.errno not in _OUTAGES
            ) from error


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
