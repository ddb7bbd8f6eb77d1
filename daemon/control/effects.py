"""What the control core asks its driver to do, and how it names nodes and ranks."""

from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from ...ops.ipc.messages import Share, ToRank
from ...storage.checkpoint.manifest import FileEntry
from .uploader import CancelUpload, StartUpload


class NodeId(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def store(self) -> tuple[str, int]:
        """The address of the node's rendezvous store, which the ranks use if this node has rank 0."""
        ...

    @property
    def memory(self) -> tuple[str, int]:
        """The address at which the node's agent serves the state in its memory."""
        ...


Node = TypeVar("Node", bound=NodeId)


@dataclass(eq=False)
class RankId(Generic[Node]):
    """One rank process, identified by its node and local rank. A replacement gets a new RankId."""

    node: Node
    number: int


@dataclass(frozen=True)
class Send(Generic[Node]):
    rank: RankId[Node]
    message: ToRank


@dataclass(frozen=True)
class Upload(Generic[Node]):
    """An order for a node's Uploader, whose reports go to `ControlCore.receive_upload`."""

    node: Node
    order: StartUpload | CancelUpload


@dataclass(frozen=True)
class Commit:
    """Commit a checkpoint whose files are all uploaded. `share` describes the whole snapshot."""

    folder: str
    share: Share
    files: dict[str, FileEntry]
    started: float


@dataclass(frozen=True)
class FlushJournal:
    pass


@dataclass(frozen=True)
class Remove:
    """Delete the folder of an upload that storage refused, before the run ends."""

    folder: str


# For `Committer.perform`, which reports the end of a Commit or a FlushJournal to `ControlCore.completed`.
StorageEffect = Commit | FlushJournal | Remove
Effect = Send[Node] | Upload[Node] | StorageEffect
