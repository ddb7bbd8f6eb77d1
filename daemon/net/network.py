"""This agent's way to other agents: whom it trusts, and how it connects and listens."""

import socket
from collections.abc import Callable, Sequence

from ...ops import system
from ...storage.backends.store import Store
from ...storage.run.record import Peer
from .connections import TlsListener, connect
from .protocol import Successors
from .trust import PublishedTrust, SecretTrust, Trust

# In a job of up to so many nodes, each knows all the others in advance.
_FEW_NODES = 16
_LEARN_AFTER_S = (2, 10)


class Network:
    def __init__(self, trust: Trust, refused: Callable[[str, str], None]) -> None:
        self._trust, self._refused = trust, refused

    def connect(self, address: tuple[str, int], timeout_s: float) -> socket.socket:
        return connect(self._trust, address, timeout_s)

    def guard(self, listener: socket.socket) -> TlsListener:
        return TlsListener(listener, self._trust, self._refused)

    def close(self, timeout_s: float) -> None:
        pass


class SecretNetwork(Network):
    def __init__(self, secret: bytes, refused: Callable[[str, str], None]) -> None:
        super().__init__(SecretTrust(secret), refused)


class RunNetwork(Network):
    def __init__(self, store: Store, me: Peer, refused: Callable[[str, str], None]) -> None:
        self._me, self._published = me, PublishedTrust(store, me.id)
        super().__init__(self._published, refused)
        self.publish, self.has_published = self._published.publish, self._published.has_published

    def expect(self, peers: Sequence[Peer], successors: Successors | None) -> None:
        """Prepares for the connections that the next election or recovery would make."""
        everyone, first = [peer.id for peer in peers], successors.peers if successors else ()
        if len(peers) <= _FEW_NODES:
            return self._published.learn(everyone, everyone, after_s=0)
        callers = everyone if self._me in first else ()
        # Not at once, so that the reads do not fall into the election or resize that has changed the nodes.
        self._published.learn(callers, [peer.id for peer in first], system.uniform(*_LEARN_AFTER_S))

    def close(self, timeout_s: float) -> None:
        self._published.withdraw(timeout_s)
