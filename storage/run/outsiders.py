"""Nodes that reach storage but not the coordinator register here, in case they can train without it."""

import contextlib

import msgspec

from ...ops import system
from ..backends.store import StorageError, Store
from .record import Peer

_FOLDER = "outsiders"


class Outsider(msgspec.Struct, frozen=True):
    peer: Peer
    # How many outsiders this node can reach, itself included.
    company: int
    time: float


class Outsiders:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._seen: dict[str, Outsider] = {}

    def enter(self, peer: Peer, company: int) -> None:
        self._store.write(_key(peer), msgspec.json.encode(Outsider(peer, company, system.wall_time())))

    def leave(self, peer: Peer) -> None:
        self._store.delete(_key(peer))

    def living(self) -> list[Outsider]:
        """The outsiders whose entries have changed since the last call."""
        earlier, self._seen = self._seen, {}
        for key in self._store.keys(_FOLDER):
            try:
                self._seen[key] = msgspec.json.decode(self._store.read(key) or b"", type=Outsider)
            except ValueError:
                continue
        return [now for key, now in self._seen.items() if earlier.get(key, now) != now]

    def clear(self) -> None:
        """Deletes all entries, to remove those of dead nodes. Live nodes write theirs again."""
        with contextlib.suppress(StorageError):
            self._store.delete_folder(_FOLDER)


def _key(peer: Peer) -> str:
    return f"{_FOLDER}/{peer.id}.json"
