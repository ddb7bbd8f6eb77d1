"""The messages between an agent and the coordinator. A rank is identified by `number`, its local rank."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from ...ops.errors import ExitCode, GaveUp, OutlastError, UsageError
from ...ops.ipc.messages import Fault, FromRank, Held, ToRank
from ...ops.ipc.rank_progress import Phase, ScriptState
from ...storage.run.heartbeat import Progress
from ...storage.run.record import Peer
from ..control.uploader import CancelUpload, StartUpload, Stored, UploadFailed, UploadProgressed
from ..settings import MAX_RANKS

# Raise it when a message changes, so that the handshake refuses an agent that would misread it.
PROTOCOL_VERSION = 5
MAX_HANDSHAKE_BYTES = 64 * 1024


class HandshakeRequest(Struct, frozen=True, tag="Knock"):
    """The first message on a connection. It and HandshakeReply must not change between versions."""

    name: str
    # The node and term that the journal names. Empty and 0 for a coordinator at a fixed address.
    coordinator: str
    term: int
    # What all nodes of a job must have in common.
    traits: dict[str, str]


class HandshakeReply(Struct, frozen=True, tag="Answer"):
    is_coordinator: bool
    refusal: str = ""


class Join(Struct, frozen=True, tag=True, kw_only=True):
    """A node's first message. If its ranks outlived the last coordinator, their last messages follow."""

    peer: Peer
    ranks: Annotated[int, Meta(ge=1, le=MAX_RANKS)]
    node_rank: int | None
    arguments_digest: str
    is_shut_out: bool
    is_replaced: bool = False
    store_port: int
    memory_port: int = 0
    restarts: int
    step: int
    has_ranks: bool
    # Its ranks can form a group with any peers, not only those that they were started with.
    can_go_on: bool
    has_left_loop: bool
    # How many loops its ranks have been told to finish. It has several numbers if they differ.
    finished_loops: frozenset[int] = frozenset()


class ProofWritten(Struct, frozen=True, tag=True):
    """The answer to WriteProof."""


class Idle(Struct, frozen=True, tag=True):
    """The node runs no ranks, and has opened a new rendezvous store."""

    store_port: int
    held: tuple[Held, ...] = ()


class RankMessage(Struct, frozen=True, tag=True):
    number: int
    message: FromRank


class Failed(Struct, frozen=True, tag=True):
    number: int
    fault: Fault


class Done(Struct, frozen=True, tag=True):
    """A rank has exited with 0."""

    number: int
    step: int


class Leaving(Struct, frozen=True, tag=True, kw_only=True):
    exit_code: ExitCode
    reason: str
    # The step that the node's ranks are in, and how long the node can wait for its peers.
    step: int
    wait_s: float
    # Its ranks had all exited with 0 before the signal.
    was_done: bool
    # An earlier coordinator has counted the fault.
    is_repeat: bool = False


class NodeStatus(Struct, frozen=True, tag=True, kw_only=True):
    # Optimizer steps since the ranks started, for a script without a Trainer.
    step: int = 0
    script: ScriptState = ScriptState()
    # Each rank's phase, if none has made progress for a whole step timeout.
    stuck: dict[int, Phase] | None = None
    frozen: tuple[int, ...] = ()
    # The ids of the nodes that it cannot connect to.
    unreachable: frozenset[str] = frozenset()


class Ping(Struct, frozen=True, tag=True):
    """The node is alive, and has nothing else to send."""


class LogEvent(Struct, frozen=True, tag=True):
    """An event: from a node to be stored, or from the coordinator to be logged."""

    event: dict[str, Any]


class End(Struct, frozen=True, tag=True):
    """Why a node must exit. When a node sends it, it is an error that no restart can fix."""

    exit_code: ExitCode
    reason: str = ""
    traceback: str = ""
    may_be_local: bool = False

    @classmethod
    def of(cls, error: OutlastError) -> "End":
        traceback = error.traceback if isinstance(error, GaveUp) else ""
        return cls(error.exit_code, str(error), traceback, error.may_be_local)

    def as_error(self) -> OutlastError | None:
        if self.exit_code == ExitCode.GAVE_UP:
            error = GaveUp(self.reason, self.traceback)
        elif self.exit_code == ExitCode.USAGE:
            error = UsageError(self.reason)
        else:
            return None
        error.may_be_local = self.may_be_local
        return error


class WriteProof(Struct, frozen=True, tag=True):
    """Write an empty file of this name, so that the coordinator can check that both see the same storage."""

    name: Annotated[str, Meta(pattern="^[0-9a-f]{32}$")]

    @property
    def key(self) -> str:
        return f"nodes/.proof-{self.name}"


class Welcome(Struct, frozen=True, tag=True):
    run_id: str


class Peers(Struct, frozen=True, tag=True):
    peers: tuple[Peer, ...]


class Successors(Struct, frozen=True, tag=True):
    """The nodes that stand for election, in this order, if the coordinator of `term` is lost."""

    coordinator: Peer
    term: int
    peers: tuple[Peer, ...]


class JobStatus(Struct, frozen=True, tag=True, kw_only=True):
    """The job's progress. It also shows the nodes that the coordinator is alive."""

    progress: Progress = Progress()
    uses_trainer: bool = False
    # No rank has failed or finished.
    all_present: bool = False
    # The job is training, and the receiving node takes part.
    is_training: bool = False


class Start(Struct, frozen=True, tag=True, kw_only=True):
    group_rank: int
    nodes: int
    first_rank: int
    world_size: int
    restarts: int
    # None for ranks that start while the others train, and so have no peers to wait for.
    store: tuple[str, int] | None
    fixed_settings: list[dict[str, str]] = []


class Replace(Struct, frozen=True, tag=True):
    number: int
    wait_s: float
    restarts: int


class Kill(Struct, frozen=True, tag=True):
    number: int


class Halt(Struct, frozen=True, tag=True):
    """End all ranks, and reply with Idle."""

    for_good: bool = False


class WindDown(Struct, frozen=True, tag=True):
    """The run is being stopped. Ranks outside a training loop get SIGTERM."""


class SendToRank(Struct, frozen=True, tag=True):
    number: int
    message: ToRank


class ReportHang(Struct, frozen=True, tag=True):
    """Report this rank as hung, with its stack."""

    number: int
    what: str


class TryStorage(Struct, frozen=True, tag=True):
    """Asks a node to test storage, so the coordinator can learn whether only its own writes fail."""


class StorageWorks(Struct, frozen=True, tag=True):
    pass


class SitOut(Struct, frozen=True, tag=True):
    """Only this node's uploads fail, so it is dismissed. It may rejoin once it can write again."""


FromNode = (
    Join
    | ProofWritten
    | Idle
    | RankMessage
    | Failed
    | Done
    | Leaving
    | Stored
    | UploadProgressed
    | UploadFailed
    | StorageWorks
    | NodeStatus
    | Ping
    | LogEvent
    | End
)
ToNode = (
    WriteProof
    | Welcome
    | Peers
    | Successors
    | JobStatus
    | Start
    | Replace
    | Kill
    | Halt
    | WindDown
    | SendToRank
    | ReportHang
    | StartUpload
    | CancelUpload
    | TryStorage
    | SitOut
    | LogEvent
    | End
)
