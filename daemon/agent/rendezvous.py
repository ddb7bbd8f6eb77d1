"""Outlast's rendezvous: it waits for the coordinator's order to start, and each start gets a new store."""

import os
import socket
from datetime import timedelta

from torch.distributed import TCPStore
from torch.distributed.elastic.rendezvous import (
    RendezvousGracefulExitError,
    RendezvousHandler,
    RendezvousInfo,
    RendezvousStoreInfo,
)

from ...ops.telemetry.endpoints import listen
from ..net.protocol import Start
from ..settings import Settings
from .supervisor import Supervisor


class Rendezvous(RendezvousHandler):
    start: Start

    def __init__(self, listener: socket.socket, settings: Settings, supervisor: Supervisor) -> None:
        self._listener, self._settings, self._supervisor = listener, settings, supervisor
        self._is_used = self._closed = False

    def get_backend(self) -> str:
        return "outlast"

    @property
    def use_agent_store(self) -> bool:
        return True

    def next_rendezvous(self) -> RendezvousInfo:
        """The previous store must be closed by now, or both would accept connections on one socket."""
        if self._is_used and not self._settings.master_port:
            # Use a new port, so that a frozen rank of an earlier start cannot write to the new store.
            with self._listener as old:
                self._listener = listen(old.getsockname()[0], 0, "--master-port")
        self._is_used = True
        host, port = self._listener.getsockname()[:2]
        store = TCPStore(
            host,
            port,
            is_master=True,
            timeout=timedelta(seconds=60),
            wait_for_workers=False,
            # Without a bound socket it would listen on every address.
            master_listen_fd=os.dup(self._listener.fileno()),
        )
        if not (start := self._supervisor.await_start(port)):
            raise RendezvousGracefulExitError("this node is to exit")
        self.start = start
        return RendezvousInfo(
            store, start.group_rank, start.nodes, RendezvousStoreInfo(*start.store or (host, port))
        )

    def is_closed(self) -> bool:
        return self._closed

    def set_closed(self) -> None:
        self._closed = True

    def num_nodes_waiting(self) -> int:
        return self._supervisor.spare_nodes

    def get_run_id(self) -> str:
        return self._settings.rendezvous_id or self._supervisor.run_id

    def shutdown(self) -> bool:
        self.set_closed()
        self._listener.close()
        return True
