"""Collectives that a rank can abandon when its agent requests a regroup.

Small messages always go through gloo, so they never wait for a device. Tensors on a GPU go through NCCL.
"""

import collections
import concurrent.futures
import contextlib
import math
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import torch

from ...ops.errors import is_device_error, is_out_of_memory
from ...ops.ipc.messages import Plan
from ...ops.ipc.rank_progress import Phase
from ..runtime.link import Abandoned, Link
from . import nccl
from .backend import POLL, Backend, Forming, Gloo, is_from_loader
from .queues import StreamQueue, ThreadQueue

_MAX_ENCLOSED_BYTES = 256 * 1024
_LENGTH = struct.Struct("<Q")


class PeerLost(Exception):
    """A collective failed. Tensors that it was given may still be written to, and must not be reused."""


class CollectiveTimeout(Abandoned):
    """A collective is near gloo's time limit. The ranks regroup with a longer one, and count no fault.

    There has to be a limit, because nothing else frees a send that was queued when its peer died.
    """


@dataclass(eq=False)
class Pending:
    backend: Backend
    work: Any

    def is_done(self) -> bool:
        if self.work is not None and self.backend.is_done(self.work):
            self.work = None  # It holds the collective's tensors.
        return self.work is None


class Group:
    def __init__(self, plan: Plan, device: torch.device, link: Link) -> None:
        self.rank, self.world_size = plan.rank, plan.world_size
        self.node_sizes = plan.node_sizes or (plan.world_size,)
        self.device = device if device.type == "cuda" else torch.device("cpu")
        self.uses_nccl = nccl.process_group_class(self.device) is not None
        self._plan, self._link = plan, link
        # By whether it is NCCL.
        self._backends: dict[bool, Backend] = {}
        self._timeout_s = link.collective_timeout_s if link.can_abandon_step else math.inf
        self._collectives = 0
        self._pending: list[Pending] = []
        self._thread: ThreadQueue | None = None
        self._stream: StreamQueue | None = None
        self._is_broken = self._is_unconfirmed = False
        self._recent_sizes = collections.deque([256], maxlen=16)

    @property
    def mark(self) -> str | None:
        """Identifies the group and counts its collectives. If all ranks' marks match, they can reuse it."""
        if self._is_broken or self._pending or self._thread:
            return None
        return f"{self._plan.generation}/{self.world_size}/{self._collectives}"

    def interrupt(self) -> None:
        """Makes the group unusable. Unlike `close`, it never waits for a peer."""
        self._is_broken = True
        if self._thread:
            self._thread.close()
        for backend in self._backends.values():
            backend.interrupt()

    def close(self) -> None:
        if self.mark is None:
            self.interrupt()
        backends, self._backends, self._pending, self._is_broken = self._backends, {}, [], True
        for backend in backends.values():
            backend.dispose()

    def start_all_reduce(self, tensor: torch.Tensor) -> Pending:
        return self._start(lambda handle: handle.allreduce([_real(tensor)]), self.uses_nccl)

    def start_all_to_all(
        self,
        incoming: torch.Tensor,
        outgoing: torch.Tensor,
        incoming_sizes: list[int],
        outgoing_sizes: list[int],
    ) -> Pending:
        arguments = _real(incoming), _real(outgoing), incoming_sizes, outgoing_sizes
        return self._start(lambda handle: handle.alltoall_base(*arguments), self.uses_nccl)

    def chain(self, pending: Pending) -> None:
        """Inside `enqueue`, puts the operations that follow after the collective."""
        if self._stream:
            with self._blaming_peers():
                pending.work.wait()  # Only the stream waits.
            return
        for each in self._pending:  # Also the earlier ones, to free their tensors.
            if not (self._thread and self._thread.is_current):
                self._wait_until(each.is_done)
            with self._blaming_peers():
                while not each.is_done():
                    if self._is_broken:
                        raise Abandoned

    def enqueue(self, call: Callable[[], Any], inputs: Sequence[torch.Tensor], is_early: bool) -> None:
        """Runs `call`, which starts collectives, after earlier calls. If `is_early`, it does not wait."""
        self._backend(self.uses_nccl)
        if self.device.type == "cuda":
            self._stream = self._stream or StreamQueue(self.device)
            self._stream.put(call, inputs)
        elif is_early or self._thread:
            self._thread = self._thread or ThreadQueue()
            self._thread.put(call)
        else:
            call()

    def wait(self) -> None:
        """Waits for all that has been started or enqueued."""
        if self._thread:
            self._thread.close()
            self._wait_until(self._thread.is_done)
            self._thread = None
        while self._pending:
            self._wait_until(self._pending[0].is_done)
            del self._pending[0]
        if self._stream:
            self._stream.join()

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        """Call `confirm` before the result is used."""
        self._start(lambda handle: handle.broadcast(tensor, source), self.uses_nccl)
        self.wait()

    def broadcast_bytes(self, data: bytes, size: int, source: int) -> bytes:
        tensor = (
            as_tensor(data) if self.rank == source else torch.empty(size, dtype=torch.uint8, device="cpu")
        )
        self._start(lambda handle: handle.broadcast(tensor, source), is_nccl=False)
        self.wait()
        return tensor.numpy().tobytes()

    def confirm(self) -> None:
        """A peer that aborts NCCL leaves garbage here, with no error. It then answers no further gather."""
        if self._is_unconfirmed:
            self.gather_messages(b"")

    def gather(self, value: Any, kind: Any) -> list[Any]:
        """All-gathers one small value from each rank, and decodes each as the type `kind`."""
        messages = self.gather_messages(msgspec.msgpack.encode(value))
        return [msgspec.msgpack.decode(message, type=kind) for message in messages]

    def can_enclose(self, size: int) -> bool:
        """Whether `size` bytes on the host are cheaper to send inside a message than on their own."""
        return self.world_size > 1 and size * self.world_size <= _MAX_ENCLOSED_BYTES

    def gather_messages(self, message: bytes) -> list[bytes]:
        """All-gathers the messages in one collective, or in two if one outgrows the current capacity."""
        if self.world_size == 1:
            return [message]
        while True:
            capacity = max(self._recent_sizes)
            rows = self._gather_rows((_LENGTH.pack(len(message)) + message)[:capacity].ljust(capacity, b"\0"))
            ends = [_LENGTH.size + _LENGTH.unpack_from(row)[0] for row in rows]
            self._recent_sizes.append(max(ends) + min(max(ends), 1024) + 64)
            if max(ends) <= capacity:
                self._is_unconfirmed = False
                return [bytes(row[_LENGTH.size : end]) for row, end in zip(rows, ends, strict=True)]

    def _gather_rows(self, own: bytes) -> list[memoryview]:
        received = bytearray(len(own) * self.world_size)
        incoming, outgoing = (
            torch.frombuffer(each, dtype=torch.uint8) for each in (received, bytearray(own) * self.world_size)
        )
        # gloo's allgather takes twice as long.
        self._start(lambda handle: handle.alltoall_base(incoming, outgoing, [], []), is_nccl=False)
        self.wait()
        return [memoryview(received)[start : start + len(own)] for start in range(0, len(received), len(own))]

    def _start(self, start: Callable[[Any], Any], is_nccl: bool) -> Pending:
        backend = self._backend(is_nccl)
        with self._blaming_peers():
            self._pending.append(pending := Pending(backend, start(backend.handle)))
        self._collectives += 1
        self._is_unconfirmed |= is_nccl
        return pending

    def _backend(self, is_nccl: bool) -> Backend:
        if self._is_broken:
            raise Abandoned
        if is_nccl not in self._backends:
            plan, device, timeout_s = self._plan, self.device, 2 * self._timeout_s
            if is_nccl:
                forming = Forming(plan, "nccl", lambda store: nccl.Nccl(store, plan, device))
            else:
                forming = Forming(plan, "gloo", lambda store: Gloo(store, plan, timeout_s))
            try:
                self._wait_until(
                    lambda: bool(concurrent.futures.wait([forming.backend], POLL.total_seconds())[0])
                )
            except BaseException:
                forming.abandon()
                raise
            with self._blaming_peers():
                self._backends[is_nccl] = forming.backend.result()
        return self._backends[is_nccl]

    def _wait_until(self, is_done: Callable[[], bool]) -> None:
        progress = self._link.progress
        phase, deadline = progress.phase, time.monotonic() + self._timeout_s
        progress.show(Phase.AWAITING_PEERS)
        with self._blaming_peers():
            while not is_done():
                progress.show_alive()
                self._link.check()
                if time.monotonic() > deadline:
                    self._link.collective_timeout_s *= 2
                    raise CollectiveTimeout
        progress.show(phase)

    @contextlib.contextmanager
    def _blaming_peers(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._is_broken = True
            is_own = is_out_of_memory(error) or is_device_error(error) or is_from_loader(error)
            if is_own or not isinstance(error, RuntimeError | OSError):
                raise
            raise PeerLost(str(error)) from None


def as_tensor(data: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
