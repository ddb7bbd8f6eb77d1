"""How far a loader has been read."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import msgspec

from .reader import Loaded, Mark, Resume


class StreamPosition(msgspec.Struct, frozen=True, array_like=True):
    last_worker: int = -1
    marks: dict[int, Mark] = {}


_STREAM = msgspec.msgpack.Decoder(StreamPosition)


@dataclass
class Position:
    epoch: int = -1
    # The global batches of this epoch that are done.
    steps: int = 0
    # An encoded StreamPosition for each of the layout's ranks, so that another rank can take it over.
    streams: dict[int, bytes] = field(default_factory=dict)
    # Accelerate has dispatched its last batch. It could not be opened there.
    is_over: bool = False
    # What differs by rank: the generators of the sampler, the data set and the workers.
    own: dict[str, bytes] = field(default_factory=dict)

    def copy(self) -> "Position":
        return dataclasses.replace(self, streams=dict(self.streams), own=dict(self.own))

    def advance(self, rank: int, loaded: Loaded) -> None:
        """`rank` is the layout's rank whose batch has been handed out."""
        self.own |= loaded.kept
        if loaded.mark:
            marks = self._stream(rank).marks | {loaded.worker: loaded.mark}
            self.streams[rank] = msgspec.msgpack.encode(StreamPosition(loaded.worker, marks))

    def resume_stream(self, rank: int, workers: int) -> Resume:
        stream = self._stream(rank)
        return Resume((stream.last_worker + 1) % max(workers, 1), dict(self.own), stream.marks)

    def _stream(self, rank: int) -> StreamPosition:
        return _STREAM.decode(self.streams[rank]) if rank in self.streams else StreamPosition()


class Committed:
    """The position after the last step, as the two parts of a State that hold it."""

    # A fault in a step turns it back.
    is_rewound = True

    def __init__(self, on_load: Callable[[], None]) -> None:
        self.position, self._on_load = Position(), on_load
        self.own = _Own(self)

    def state_dict(self) -> bytes:
        position = self.position
        return msgspec.msgpack.encode((position.epoch, position.steps, position.streams, position.is_over))

    def load_state_dict(self, saved: bytes) -> None:
        self.position = Position(*msgspec.msgpack.decode(saved), own=self.position.own)
        self._on_load()


class _Own:
    def __init__(self, committed: Committed) -> None:
        self._committed = committed

    def state_dict(self) -> dict[str, bytes]:
        return dict(self._committed.position.own)

    def load_state_dict(self, saved: Mapping[str, bytes] | None) -> None:
        self._committed.position.own = dict(saved or {})
