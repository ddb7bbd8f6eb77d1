"""Forms and disposes of the gloo or NCCL connections of one generation."""

import concurrent.futures
import json
import os
import signal
import socket
import threading
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ...ops.background import in_background
from ...ops.ipc.messages import Plan
from . import sockets

_FORMING_TIMEOUT = timedelta(minutes=2)
_GREETING_TIMEOUT = timedelta(seconds=10)
# Effectively no limit, because the agent detects hangs.
_COLLECTIVE_TIMEOUT = timedelta(days=20)
_ABORT_TIMEOUT_S = 10
_NCCL_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"

_disposals: list[concurrent.futures.Future[None]] = []


@dataclass
class Backend:
    """A process group that is separate from torch's default one, so that forming it can be abandoned."""

    handle: Any
    is_nccl: bool
    connections: set[sockets.Connection] = field(default_factory=set)


class Forming:
    """Connects on a background thread, so that the rank can give up on a peer that never joins."""

    def __init__(self, plan: Plan, device: torch.device, timeout_s: float) -> None:
        """`timeout_s` is for each of gloo's collectives."""
        self._plan, self._device = plan, device
        self._timeout = timedelta(seconds=min(timeout_s, _COLLECTIVE_TIMEOUT.total_seconds()))
        self._is_abandoned = threading.Event()
        self.backend = in_background(self._form)

    def abandon(self) -> None:
        self._is_abandoned.set()

    def _form(self) -> Backend:
        plan = self._plan
        # Test the connection first, because TCPStore would keep retrying a dead host and flood the log.
        socket.create_connection(plan.store, _FORMING_TIMEOUT.total_seconds()).close()
        client = dist.TCPStore(*plan.store, timeout=_GREETING_TIMEOUT)
        client.set_timeout(_FORMING_TIMEOUT)
        store = dist.PrefixStore(f"outlast/{plan.term}/{plan.generation}", client)
        self._await_everyone(store)
        if plan.rank == 0:
            for key in client.list_keys():
                if key.startswith("outlast/") and _generation_of(key) < (plan.term, plan.generation):
                    client.delete_key(key)
        if self._device.type == "cuda":
            return _form_nccl(store, plan, self._device)
        return _form_gloo(store, plan, self._timeout)

    def _await_everyone(self, store: dist.Store) -> None:
        """A barrier that can be abandoned. gloo and NCCL would wait for a dead peer until their time-out."""
        here, pause_s = store.add("here", 1), 0.0005
        while here < self._plan.world_size:
            if self._is_abandoned.wait(pause_s):
                raise RuntimeError("the generation was abandoned")
            here, pause_s = store.add("here", 0), min(1.2 * pause_s, 0.05)


def _generation_of(key: str) -> tuple[int, ...]:
    return tuple(map(int, key.split("/")[1:3]))


def _form_gloo(store: dist.Store, plan: Plan, timeout: timedelta) -> Backend:
    before = sockets.open_connections()
    handle: Any = dist.ProcessGroupGloo(store, plan.rank, plan.world_size, _FORMING_TIMEOUT)  # type: ignore
    handle.set_timeout(timeout)
    # The script may have opened other connections meanwhile, so keep only those that end at a peer.
    new = sockets.open_connections() - before
    store.set(f"connections/{plan.rank}", json.dumps([[each.local, each.remote] for each in new]))
    lists = store.multi_get([f"connections/{rank}" for rank in range(plan.world_size)])
    far_ends = {(remote, local) for listed in lists for local, remote in json.loads(listed)}
    return Backend(handle, False, {each for each in new if (each.local, each.remote) in far_ends})


def _form_nccl(store: dist.Store, plan: Plan, device: torch.device) -> Backend:
    nccl: Any = dist.ProcessGroupNCCL  # type: ignore
    torch.cuda.set_device(device)
    # By default NCCL's watchdog kills a rank whose peer has died. 2 has it abort the communicator only.
    was = os.environ.get(_NCCL_ERROR_HANDLING, "1")
    os.environ[_NCCL_ERROR_HANDLING] = "2"
    try:
        handle = nccl(store, plan.rank, plan.world_size, _COLLECTIVE_TIMEOUT)
    finally:
        os.environ[_NCCL_ERROR_HANDLING] = was
    # NCCL connects at the first collective, and that should block this thread and not the main one.
    handle.allreduce([torch.zeros(1, device=device)]).wait()
    return Backend(handle, True)


def dispose(backend: Backend, broken: bool) -> None:
    if backend.is_nccl:
        try:
            in_background(backend.handle.abort).result(_ABORT_TIMEOUT_S)
        except Exception:
            os.kill(os.getpid(), signal.SIGKILL)  # The device is stuck. The agent will start a new rank.
    elif broken:
        sockets.cut(backend.connections)

    # Destroying a group waits for its pending collectives.
    def drop() -> None:
        backend.handle = None

    _disposals[:] = [*(each for each in _disposals if not each.done()), in_background(drop)]


def await_disposals(timeout_s: float) -> None:
    """A thread that is still inside torch when the interpreter exits can abort the process."""
    concurrent.futures.wait(_disposals, timeout_s)
