"""Writes to the console so that neither a closed reader nor a stalled one can stop the agent."""

import collections
import contextlib
import os
import select
import threading

_ROOM_BYTES = 1024**2
_MAX_BYTES = 16 * _ROOM_BYTES


class ConsoleWriter:
    """With `queued`, a thread does the writing, and what does not fit in its queue is dropped."""

    def __init__(self, fd: int, queued: bool) -> None:
        self._fd, self._queued = fd, queued
        self._chunks: collections.deque[bytes] = collections.deque()
        self._size = 0
        self._changed = threading.Condition()
        if queued:
            threading.Thread(target=self._keep_writing, name="outlast-console", daemon=True).start()

    def put(self, data: bytes) -> None:
        if not self._queued:
            return self._write(data)
        with self._changed:
            if data and self._size < _MAX_BYTES:
                self._chunks.append(data)
                self._size += len(data)
                self._changed.notify_all()

    def wait_for_room(self, timeout_s: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self._size < _ROOM_BYTES, timeout_s)

    def wait_until_empty(self, timeout_s: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._size, timeout_s)

    def _keep_writing(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._chunks)
                data = self._chunks.popleft()
            self._write(data)
            with self._changed:
                self._size -= len(data)
                self._changed.notify_all()

    def _write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):
            while data:
                try:
                    data = data[os.write(self._fd, data) :]
                except BlockingIOError:
                    select.select([], [self._fd], [])


def is_mid_line(fd: int) -> bool:
    """Whether a regular file's last line is unfinished. False if the file is empty or cannot be read."""
    with contextlib.suppress(OSError), open(f"/proc/self/fd/{fd}", "rb", 0) as file:
        file.seek(-1, os.SEEK_END)
        return file.read(1) != b"\n"
    return False


def is_file(fd: int) -> bool:
    """Unlike a pipe or a terminal, a regular file has no reader that can close or stall."""
    return os.path.isfile(fd)
