"""The buffers that a node holds, each with one shard of a state, and the room for them."""

import itertools
import mmap
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import xxhash

from ...ops import memfd
from ...ops.ipc.memory_messages import Lease
from ...ops.ipc.messages import Held
from ...ops.quantities import format_size
from ...storage.checkpoint.slot import reserve

# Given the share of the node's memory to leave free, the bytes that may still be taken.
Room = Callable[[float], int]
# A snapshot stays while training goes on, so it must leave room for that to grow. A salvage need not.
FREE_SHARE = {"snapshot": 0.2, "salvage": 0.0}
BUFFER_NAME = "outlast-state"
_HASHED_AT_ONCE = 8 * 1024**2
_numbers = itertools.count()


@dataclass
class Contents:
    held: Held
    index: bytes
    # As of when the buffer was filled. It is there once `is_hashed` is set.
    checksum: int = 0
    is_hashed: threading.Event = field(default_factory=threading.Event)


class Buffer:
    """Its memory is freed once no thread uses it."""

    def __init__(self, size: int, origin: Literal["rank", "copy", "fetch"], start: tuple[int, int]) -> None:
        self.number, self.size, self.origin, self.start = next(_numbers), size, origin, start
        # None while it is being filled for the first time.
        self.contents: Contents | None = None
        self.fd = memfd.create(BUFFER_NAME)
        weakref.finalize(self, os.close, self.fd)
        reserve(self.fd, max(size, 1))
        self.data = memoryview(mmap.mmap(self.fd, max(size, 1)))[:size]

    def checksum(self) -> int:
        """The index has a checksum of its own."""
        digest = xxhash.xxh3_64()
        for start in range(0, self.size, _HASHED_AT_ONCE):
            digest.update(self.data[start : start + _HASHED_AT_ONCE])
        return digest.intdigest()

    def seal(self, held: Held, index: bytes, checksum: int | None = None) -> Contents:
        """Without a `checksum`, call `hash` next."""
        self.contents = contents = Contents(held, index, checksum or 0)
        if checksum is not None:
            contents.is_hashed.set()
        return contents

    def hash(self, contents: Contents) -> None:
        contents.checksum = self.checksum()
        contents.is_hashed.set()

    def is_intact(self, contents: Contents) -> bool:
        return contents.is_hashed.wait() and self.checksum() == contents.checksum


class Buffers:
    """Any thread may use it."""

    def __init__(self, room: Room, limit_bytes: int | None) -> None:
        self._room, self._limit_bytes = room, limit_bytes
        # It is replaced and never changed, so that the agent's loop can read it without waiting.
        self._all: tuple[Buffer, ...] = ()
        self._lock = threading.RLock()

    @property
    def held(self) -> tuple[Held, ...]:
        return tuple({contents.held: None for each in self._all if (contents := each.contents)})

    @property
    def size(self) -> int:
        return sum(each.size for each in self._all)

    def find(self, held: Held) -> tuple[Buffer, Contents] | None:
        sealed = ((each, contents) for each in self._all if (contents := each.contents))
        return next((pair for pair in sealed if pair[1].held == held), None)

    def add(
        self, size: int, origin: Literal["rank", "copy", "fetch"], start: tuple[int, int], source: str
    ) -> Buffer:
        """Raises MemoryError."""
        with self._lock:
            if size > self._free_bytes(source):  # Another node still has what was fetched from it.
                self._keep(lambda each: each.origin != "fetch" or not each.contents)
            if size > self._free_bytes(source):  # A new state is worth more than one from before a restart.
                self._keep(lambda each: each.start >= start or not each.contents)
            if size > (free := self._free_bytes(source)):
                raise MemoryError(f"it takes {format_size(size)}, and {format_size(max(0, free))} is free")
            self._all += (buffer := Buffer(size, origin, start),)
            return buffer

    def drop(self, buffer: Buffer) -> None:
        self._keep(lambda each: each is not buffer)

    def drop_older(self, lease: Lease) -> None:
        def is_needed(buffer: Buffer) -> bool:
            if buffer.start >= lease.start:
                return True
            return buffer.contents is not None and buffer.contents.held.label.position == lease.keep

        self._keep(is_needed)

    def _keep(self, is_kept: Callable[[Buffer], bool]) -> None:
        with self._lock:
            self._all = tuple(filter(is_kept, self._all))

    def _free_bytes(self, source: str) -> int:
        free = self._room(FREE_SHARE[source])
        return free if self._limit_bytes is None else min(free, self._limit_bytes - self.size)
