"""The rendezvous of a one-node job. Each round gets a new store, with no keys from the last."""

import os
import socket
from datetime import timedelta

from torch.distributed import TCPStore
from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousInfo, RendezvousStoreInfo


class Rendezvous(RendezvousHandler):
    def __init__(self, listener: socket.socket, run_id: str) -> None:
        # Held for the agent's whole life, so that nothing takes the port between rounds.
        self._listener = listener
        self._run_id = run_id
        self._closed = False

    def get_backend(self) -> str:
        return "outlast"

    @property
    def use_agent_store(self) -> bool:
        return True

    def next_rendezvous(self) -> RendezvousInfo:
        """The last round's store must be gone by now, or the two would share the incoming connections."""
        host, port = self._listener.getsockname()
        store = TCPStore(
            host,
            port,
            is_master=True,
            timeout=timedelta(seconds=60),
            wait_for_workers=False,
            # Without a bound socket it would listen on every address.
            master_listen_fd=os.dup(self._listener.fileno()),
        )
        return RendezvousInfo(
            store, rank=0, world_size=1, bootstrap_store_info=RendezvousStoreInfo(host, port)
        )

    def is_closed(self) -> bool:
        return self._closed

    def set_closed(self) -> None:
        self._closed = True

    def num_nodes_waiting(self) -> int:
        return 0

    def get_run_id(self) -> str:
        return self._run_id

    def shutdown(self) -> bool:
        self.set_closed()
        self._listener.close()
        return True
