"""Holds a new connection back until its node has shown that it writes to the coordinator's storage.

A node on a copy of the run's folder finds the coordinator too, and its uploads would go to the copy.
"""

import contextlib
import socket
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field

from ...ops import system
from ...ops.background import in_background
from ...storage.backends.store import StorageError, Store
from ...storage.run.record import Peer
from ..net.message_socket import MessageSocket
from ..net.protocol import FromNode, Join, NodeStatus, Ping, ProofWritten, WriteProof


@dataclass
class Arrival:
    channel: MessageSocket
    # All that the node has sent meanwhile. The first is its Join.
    messages: list[FromNode] = field(default_factory=list)
    shares_storage: bool | None = None
    proof: WriteProof | None = None
    reading: Future[bool] | None = None


class StorageCheck:
    def __init__(
        self, store: Store, known: Iterable[Peer], timeout_s: float, wake: Callable[[], None]
    ) -> None:
        """The `known` nodes have passed the check in an earlier term."""
        self._store, self._timeout_s, self._wake = store, timeout_s, wake
        self._results = {peer.id: True for peer in known}
        self._arrivals: list[Arrival] = []

    @property
    def channels(self) -> list[MessageSocket]:
        return [arrival.channel for arrival in self._arrivals]

    def add(self, connection: socket.socket) -> None:
        self._arrivals.append(Arrival(MessageSocket(connection, FromNode)))

    def poll(self) -> Iterator[Arrival]:
        """Yields those that have a result. After a storage error, a node times out and connects again."""
        for arrival in list(self._arrivals):
            channel = arrival.channel
            for message in channel.receive():
                self._receive(arrival, message)
            join = arrival.messages[0] if arrival.messages else None
            if isinstance(join, Join) and self._check(arrival, join.peer):
                self._arrivals.remove(arrival)
                yield arrival
            elif not channel.is_open or channel.silent_s > self._timeout_s:
                self._arrivals.remove(arrival)
                channel.close()

    def _receive(self, arrival: Arrival, message: FromNode) -> None:
        if isinstance(message, ProofWritten) and (proof := arrival.proof):
            arrival.reading = in_background(lambda: self._read(proof))
            arrival.reading.add_done_callback(lambda _: self._wake())
        elif isinstance(message, Join) or (arrival.messages and not isinstance(message, NodeStatus | Ping)):
            arrival.messages.append(message)

    def _check(self, arrival: Arrival, peer: Peer) -> bool:
        if arrival.reading and arrival.reading.done():
            with contextlib.suppress(StorageError):
                self._results[peer.id] = arrival.reading.result()
        arrival.shares_storage = self._results.get(peer.id)
        if arrival.shares_storage is None and not arrival.proof:
            arrival.proof = WriteProof(system.unique_id())
            arrival.channel.send(arrival.proof)
        return arrival.shares_storage is not None

    def _read(self, proof: WriteProof) -> bool:
        is_there = self._store.read(proof.key) is not None
        with contextlib.suppress(StorageError):
            self._store.delete(proof.key)
        return is_there
