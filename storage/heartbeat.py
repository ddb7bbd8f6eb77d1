"""What a node last said of itself, so that `outlast status` can show a run between checkpoints."""

import msgspec

from .store import Store

HEARTBEAT_EVERY_S = 2


class Heartbeat(msgspec.Struct, frozen=True, kw_only=True):
    term: int
    host: str
    pid: int
    time: float
    step: int
    total_steps: int | None
    loss: float | None
    world_size: int


def write_heartbeat(store: Store, heartbeat: Heartbeat) -> None:
    store.write(_key(heartbeat.term), msgspec.json.encode(heartbeat))


def read_heartbeat(store: Store, term: int) -> Heartbeat | None:
    try:
        return msgspec.json.decode(store.read(_key(term)) or b"", type=Heartbeat)
    except ValueError:
        return None


def delete_earlier_heartbeats(store: Store, term: int) -> None:
    for key in store.keys("nodes"):
        if key.endswith(".json") and key < _key(term):
            store.delete(key)


def _key(term: int) -> str:
    return f"nodes/{term:010}.json"
