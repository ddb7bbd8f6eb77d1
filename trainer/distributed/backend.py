"""Forms and disposes of the connections of one generation, and implements them with gloo."""

import concurrent.futures
import json
import socket
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ...ops.background import in_background
from ...ops.ipc.messages import Plan
from . import sockets

POLL = timedelta(milliseconds=10)
# Effectively no limit, because the agent detects hangs.
LONGEST_COLLECTIVE = timedelta(days=20)
_FORMING_TIMEOUT = timedelta(minutes=2)
_GREETING_TIMEOUT = timedelta(seconds=10)

_leftovers: list[concurrent.futures.Future[Any]] = []


class Backend(ABC):
    """A process group that is separate from torch's default one, so that forming it can be abandoned."""

    handle: Any

    @abstractmethod
    def is_done(self, work: Any) -> bool:
        """Waits a moment at most. Raises if the collective has failed."""

    @abstractmethod
    def interrupt(self) -> None:
        """Fails the collectives under way, as far as that needs no peer."""

    def dispose(self) -> None:
        # Destroying a group waits for its pending collectives.
        def drop() -> None:
            self.handle = None

        leave_running(in_background(drop))


class Gloo(Backend):
    def __init__(self, store: dist.Store, plan: Plan, timeout_s: float) -> None:
        """`timeout_s` is for each collective."""
        before = sockets.open_connections()
        self.handle = dist.ProcessGroupGloo(store, plan.rank, plan.world_size, _FORMING_TIMEOUT)  # type: ignore
        self.handle.set_timeout(timedelta(seconds=min(timeout_s, LONGEST_COLLECTIVE.total_seconds())))
        # The script may have opened other connections meanwhile, so keep only those that end at a peer.
        new = sockets.open_connections() - before
        store.set(f"connections/{plan.rank}", json.dumps([[each.local, each.remote] for each in new]))
        lists = store.multi_get([f"connections/{rank}" for rank in range(plan.world_size)])
        far_ends = {(remote, local) for listed in lists for local, remote in json.loads(listed)}
        self._connections = {each for each in new if (each.local, each.remote) in far_ends}

    def is_done(self, work: Any) -> bool:
        try:
            work.wait(POLL)
        except RuntimeError as error:
            if is_from_loader(error):
                raise
            if not work.is_completed():
                return False
            work.wait()  # Raises the collective's error, unless it succeeded just after the timed wait.
        return True

    def interrupt(self) -> None:
        sockets.cut(self._connections)
        self._connections = set()


class Forming:
    """Connects on a background thread, so that the rank can give up on a peer that never joins."""

    def __init__(self, plan: Plan, name: str, connect: Callable[[dist.Store], Backend]) -> None:
        self._plan, self._name, self._connect = plan, name, connect
        self._is_abandoned = threading.Event()
        self.backend = in_background(self._form)

    def abandon(self) -> None:
        """If the connections are made after all, they are disposed of."""
        self._is_abandoned.set()
        self.backend.add_done_callback(lambda done: done.exception() or in_background(done.result().dispose))

    def _form(self) -> Backend:
        plan = self._plan
        # Test the connection first, because TCPStore would keep retrying a dead host and flood the log.
        socket.create_connection(plan.store, _FORMING_TIMEOUT.total_seconds()).close()
        client = dist.TCPStore(*plan.store, timeout=_GREETING_TIMEOUT)
        client.set_timeout(_FORMING_TIMEOUT)
        store = dist.PrefixStore(f"outlast/{plan.term}/{plan.generation}/{self._name}", client)
        self._await_everyone(store)
        if plan.rank == 0:
            for key in client.list_keys():
                if key.startswith("outlast/") and _generation_of(key) < (plan.term, plan.generation):
                    client.delete_key(key)
        return self._connect(store)

    def _await_everyone(self, store: dist.Store) -> None:
        """A barrier that can be abandoned. gloo and NCCL would wait for a dead peer until their time-out."""
        here, pause_s = store.add("here", 1), 0.0005
        while here < self._plan.world_size:
            if self._is_abandoned.wait(pause_s):
                raise RuntimeError("the generation was abandoned")
            here, pause_s = store.add("here", 0), min(1.2 * pause_s, 0.05)


def _generation_of(key: str) -> tuple[int, ...]:
    return tuple(map(int, key.split("/")[1:3]))


def is_from_loader(error: BaseException) -> bool:
    # torch reports a dead loader worker from a signal handler, so the error can surface anywhere.
    return str(error).startswith("DataLoader worker")


def leave_running(thread: concurrent.futures.Future[Any]) -> None:
    _leftovers[:] = [*(each for each in _leftovers if not each.done()), thread]


def await_disposals(timeout_s: float) -> None:
    """A thread that is still inside torch when the interpreter exits can abort the process."""
    concurrent.futures.wait(_leftovers, timeout_s)
