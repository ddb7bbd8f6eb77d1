"""Collectives that a rank can abandon when its agent requests a regroup."""

import collections
import concurrent.futures
import math
import struct
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import msgspec
import numpy as np
import torch

from ...ops.errors import is_out_of_memory
from ...ops.ipc.messages import Plan
from ...ops.ipc.rank_progress import Phase
from ..runtime.link import Abandoned, Link
from .backend import Backend, Forming, dispose

_POLL = timedelta(milliseconds=10)
_MAX_ENCLOSED_BYTES = 256 * 1024
_LENGTH = struct.Struct("<Q")


class PeerLost(Exception):
    """A collective failed. Tensors that it was given may still be written to, and must not be reused."""


class CollectiveTimeout(Abandoned):
    """A collective is near gloo's time limit. The ranks regroup with a longer one, and count no fault.

    There has to be a limit, because nothing else frees a send that was queued when its peer died.
    """


class Group:
    def __init__(self, plan: Plan, device: torch.device, link: Link) -> None:
        self.rank, self.world_size = plan.rank, plan.world_size
        self.device = device if device.type == "cuda" else torch.device("cpu")
        self._plan, self._link = plan, link
        self._backend: Backend | None = None
        self._collective_timeout_s = (
            link.collective_timeout_s if link.can_abandon_step and device.type != "cuda" else math.inf
        )
        self._collectives = 0
        self._unfinished = False
        self._recent_sizes = collections.deque([256], maxlen=16)

    @property
    def mark(self) -> str | None:
        """Identifies the group and counts its collectives. If all ranks' marks match, they can reuse it."""
        if self._unfinished:
            return None
        return f"{self._plan.generation}/{self.world_size}/{self._collectives}"

    def close(self) -> None:
        if self._backend:
            dispose(self._backend, broken=self._unfinished)
        self._backend, self._unfinished = None, True

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        self._run(lambda handle: handle.broadcast(tensor, source))

    def all_reduce(self, tensor: torch.Tensor) -> None:
        self._run(lambda handle: handle.allreduce([_real(tensor)]))

    def all_gather(self, rows: torch.Tensor, own: torch.Tensor) -> None:
        if self.device.type == "cpu":  # gloo's allgather takes twice as long.
            self.all_to_all(rows, torch.stack([own] * self.world_size), [], [])
        else:
            self._run(lambda handle: handle.allgather(list(_real(rows)), _real(own)))

    def all_to_all(
        self,
        incoming: torch.Tensor,
        outgoing: torch.Tensor,
        incoming_sizes: list[int],
        outgoing_sizes: list[int],
    ) -> None:
        self._run(lambda h: h.alltoall_base(_real(incoming), _real(outgoing), incoming_sizes, outgoing_sizes))

    def gather(self, value: Any, kind: Any) -> list[Any]:
        """All-gathers one small value from each rank, and decodes each as the type `kind`."""
        messages = self.gather_messages(msgspec.msgpack.encode(value))
        return [msgspec.msgpack.decode(message, type=kind) for message in messages]

    def can_enclose(self, size: int) -> bool:
        """Whether `size` bytes are cheaper to send inside the step report than in a separate collective."""
        return (
            self.device.type == "cpu"
            and self.world_size > 1
            and size * self.world_size <= _MAX_ENCLOSED_BYTES
        )

    def gather_messages(self, message: bytes) -> list[bytes]:
        """All-gathers the messages in one collective, or in two if one outgrows the current capacity."""
        if self.world_size == 1:
            return [message]
        while True:
            capacity = max(self._recent_sizes)
            framed = (_LENGTH.pack(len(message)) + message)[:capacity].ljust(capacity, b"\0")
            rows = torch.empty(self.world_size, capacity, dtype=torch.uint8, device=self.device)
            self.all_gather(rows, as_tensor(framed).to(self.device))
            received = [row.data for row in rows.cpu().numpy()]
            ends = [_LENGTH.size + _LENGTH.unpack_from(row)[0] for row in received]
            self._recent_sizes.append(max(ends) + min(max(ends), 1024) + 64)
            if max(ends) <= capacity:
                return [bytes(row[_LENGTH.size : end]) for row, end in zip(received, ends, strict=True)]

    def _run(self, start: Callable[[Any], Any]) -> None:
        self._unfinished = True
        try:
            if self._backend is None:
                self._backend = self._form()
            work = start(self._backend.handle)
            poll = _poll_nccl if self._backend.is_nccl else _poll_gloo
            self._wait(lambda: poll(work))
        except (RuntimeError, OSError) as error:
            if is_out_of_memory(error) or _is_from_loader(error):
                raise
            raise PeerLost(str(error)) from None
        self._collectives += 1
        self._unfinished = False

    def _form(self) -> Backend:
        forming = Forming(self._plan, self.device, timeout_s=2 * self._collective_timeout_s)
        try:
            self._wait(lambda: bool(concurrent.futures.wait([forming.backend], _POLL.total_seconds()).done))
        finally:
            forming.abandon()
        return forming.backend.result()

    def _wait(self, is_done: Callable[[], bool]) -> None:
        progress = self._link.progress
        phase, deadline = progress.phase, time.monotonic() + self._collective_timeout_s
        progress.show(Phase.AWAITING_PEERS)
        while not is_done():
            progress.show_alive()
            self._link.check()
            if time.monotonic() > deadline:
                self._link.collective_timeout_s *= 2
                raise CollectiveTimeout
        progress.show(phase)


def _is_from_loader(error: Exception) -> bool:
    # torch reports a dead loader worker from a signal handler, so the error can surface anywhere.
    return str(error).startswith("DataLoader worker")


def _poll_gloo(work: Any) -> bool:
    try:
        work.wait(_POLL)
    except RuntimeError as error:
        if _is_from_loader(error):
            raise
        if not work.is_completed():
            return False
        work.wait()  # Raises the collective's error, unless it succeeded just after the timed wait.
    return True


def _poll_nccl(work: Any) -> bool:
    # A timed wait would abort the communicator.
    if not work.is_completed():
        time.sleep(0)
        return False
    # A failed collective also counts as completed, and leaves garbage in its output.
    outcome = work.get_future_result()
    if outcome.done() and int(outcome.value()) != 0:
        raise RuntimeError("an NCCL collective failed")
    work.wait()
    return True


def as_tensor(data: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
