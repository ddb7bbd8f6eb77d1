"""The messages between a rank and its agent.

A rank that is not training sends Ready. Once all ranks have, each gets a Plan, carries it out, and sends
Ready again.
"""

from typing import Any, Literal

from msgspec import Struct

from ..schema.stored import CheckpointRef, MeshShape, Ranking, Row, Scores, Span, Split, TensorEntry

Address = tuple[str, int]


class Position(Struct, frozen=True):
    """Identifies a rank's state."""

    timeline: int
    step: int
    cursor: int
    # The term and generation that computed the state. States are bit-identical only if this matches too.
    made_in: tuple[int, int] = (0, 0)
    # Validation changes the state too, through schedules and early stopping.
    validated: bool = False
    scores: Scores = (None, None)


class Shard(Struct, frozen=True, array_like=True):
    """The part of the state that a rank holds: number `index` of `count`."""

    index: int = 0
    count: int = 1

    @classmethod
    def of(cls, rank: int, world_size: int, shards: int | None) -> "Shard":
        count = shards or world_size
        return cls(rank % count, count)


class Transfer(Struct, frozen=True):
    """The rank `source` sends its shard to the ranks that lack it."""

    shard: Shard
    source: int
    receivers: tuple[int, ...]


class Fault(Struct, frozen=True, kw_only=True):
    """Something that went wrong in the attempt at `step`."""

    kind: Literal[
        "crash", "hang", "oom", "nan", "poisoned", "spike", "diverged", "damaged", "peer", "node_lost"
    ]
    step: int
    message: str
    # The step's data range, and the start cursors of its non-finite micro-batches.
    batch: Span | None = None
    suspects: tuple[int, ...] = ()
    # For an OOM that smaller micro-batches could fix: the first step that may use them.
    split_from: int | None = None
    rank: int | None = None
    node: str | None = None
    # No rank can start on that node any more.
    is_node_broken: bool = False
    traceback: str = ""
    stack: str = ""
    # Stored in a separate file: every rank's stack for a hang, and memory usage for an OOM.
    report: str = ""


class Hello(Struct, frozen=True, tag=True, kw_only=True):
    """A rank has entered a training loop."""

    identity: dict[str, str]
    # The names in it whose values a restore overwrites, so that --accept-changes cannot apply them.
    restored_names: tuple[str, ...] = ()
    # Such as "1000 steps". On resume, it distinguishes a finished loop from one with a new target.
    target: str
    total_steps: int
    # None if the loop cannot split its micro-batches.
    micro_size: int | None
    save_every: int
    # The script's ranks cannot start one at a time, so a fault restarts them all.
    restart_together: bool = False
    # False if its steps use torch's own collectives, which block until every rank has joined.
    can_abandon_step: bool = True
    # The number of distinct shards of the state: 1 if it is replicated, None if each rank has its own.
    shards: int | None = 1
    mesh: MeshShape = MeshShape()
    # The type of the device that it trains on, and the number of GPUs that it sees.
    device: str = "cpu"
    gpus: int = 0
    # How many loops this process has finished, and how many phases of the run lie before this loop's.
    loop: int = 0
    phase: int = 0
    # Where a new phase begins, if its Trainer or Guard has already trained in an earlier one.
    start: Position | None = None
    # Before a restart, the rank can copy its state to the agent's memory.
    salvages: bool = False
    # It can store a batch that is skipped, for `outlast replay`.
    saves_incidents: bool = True
    validates: bool = False
    ranking: Ranking | None = None
    # All settings, for display. Unlike `identity`, they may change when the run is resumed.
    settings: dict[str, str] = {}


class Label(Struct, frozen=True, kw_only=True):
    """Names a state in the agents' memory. It is whole if each of its shards is on some node."""

    run_id: str
    # A salvage was copied just before a restart, and a snapshot during training.
    source: Literal["salvage", "snapshot"]
    position: Position
    phase: int
    skips: tuple[Span, ...]
    splits: tuple[Split, ...]
    shards: int


class Held(Struct, frozen=True, array_like=True):
    """One shard of a state in memory."""

    label: Label
    shard: int


class InMemory(Struct, frozen=True):
    label: Label
    # For each shard, the numbers of the nodes in `addresses` that hold it.
    holders: tuple[tuple[int, ...], ...]
    addresses: tuple[Address, ...]


class Ready(Struct, frozen=True, tag=True, kw_only=True):
    # None if the rank has no state yet, or was interrupted while it changed its state.
    position: Position | None
    # The last step that peers can finish without this rank.
    served_step: int
    # Identifies the process group and counts its collectives. The group is reused if all marks are equal.
    group_mark: str | None = None
    fault: Fault | None = None
    finished: bool = False
    # The skips and splits that the state was computed under. A disconnected node may have missed some.
    skips: tuple[Span, ...] = ()
    splits: tuple[Split, ...] = ()
    # Training can continue from a position only if each of its shards is held by some rank.
    shard: Shard = Shard()


class ComputeTime(Struct, frozen=True, array_like=True):
    """A rank's own work in a step: loading, forward and backward, but no waiting for peers."""

    samples: int
    seconds: float


class StepDone(Struct, frozen=True, tag=True):
    step: int
    row: Row
    # By rank.
    compute_times: tuple[ComputeTime, ...]
    # How long snapshots have stalled this rank since the previous step.
    stall_s: float
    # The step of the newest snapshot that all ranks have in memory, and its age in seconds.
    snapshot: tuple[int, float] | None = None


class Recorded(Struct, frozen=True, tag=True):
    """History rows that have gained validation metrics, or that a new coordinator may lack."""

    rows: list[Row]


class RankEvent(Struct, frozen=True, tag=True):
    """An event that only a rank knows of."""

    kind: str
    step: int
    details: dict[str, Any]


class Restored(Struct, frozen=True, tag=True):
    """A checkpoint, or a state in memory, has been read and loaded."""

    step: int
    files_from_memory: int


class SaveDelayed(Struct, frozen=True, tag=True):
    step: int


class Contents(Struct, frozen=True):
    """The metadata of a snapshot, or of one rank's part of it. It holds no tensor data."""

    # The encoded state, with names in place of its tensors. Only rank 0 sends it.
    tree: bytes
    tensors: dict[str, TensorEntry]
    # State that differs by rank.
    rank_trees: tuple[bytes, ...] = ()
    # Frozen parameters are stored once. They are left out if an earlier upload has this digest.
    frozen_digest: str = ""
    frozen_tensors: dict[str, TensorEntry] = {}


class Extent(Struct, frozen=True):
    """Where a file lies in a rank's shared memory."""

    offset: int
    size: int


class Share(Struct, frozen=True, tag=True, kw_only=True):
    """A rank's part of a snapshot is in its shared memory."""

    position: Position
    incident: bool
    files: dict[str, Extent]
    checksums: dict[str, int]
    # By a shard's name and offset, if other ranks have the same shard.
    shard_checksums: dict[str, int] = {}
    contents: Contents


class Crashed(Struct, frozen=True, tag=True, kw_only=True):
    """The script raised."""

    message: str
    traceback: str
    out_of_memory: bool
    # Set if a restart would not help.
    exit_code: int | None
    is_node_broken: bool = False
    may_be_local: bool = False


class SalvageDone(Struct, frozen=True, tag=True):
    """The rank has salvaged what it could, and may be killed."""

    problem: str = ""


class Plan(Struct, frozen=True, tag=True, kw_only=True):
    """What a rank is to do in one generation. First it gets the state, then it does `action`."""

    run_id: str
    term: int
    generation: int
    # The host and port of the store through which the ranks find each other.
    store: tuple[str, int] = ("", 0)
    rank: int = 0
    world_size: int
    # The number of ranks on each node, in the order of the ranks.
    node_sizes: tuple[int, ...] = ()
    keep_group: bool = False
    position: Position
    # A rank that lacks the position and is no receiver reads `checkpoint`, or makes the state of step 0.
    transfers: tuple[Transfer, ...] = ()
    checkpoint: CheckpointRef | None = None
    # In place of a checkpoint, all ranks load this.
    memory: InMemory | None = None
    # Where each node's agent takes copies of snapshots, in the order of `node_sizes`.
    memory_addresses: tuple[Address, ...] = ()
    # Files of that checkpoint that are still in this node's memory: name -> (slot's path, extent).
    in_memory: dict[str, tuple[str, Extent]] = {}
    action: Literal["train", "validate", "sync", "save", "save_incident", "finish", "exit"]
    exit_code: int = 0
    # The step at which `break` or `stop()` ended this loop, so that it ends there again after a recovery.
    end_step: int | None = None
    storage_timeout_s: float = 0
    incident: Fault | None = None
    skips: tuple[Span, ...] = ()
    splits: tuple[Split, ...] = ()
    # Steps up to this one have been run before, and count as replayed.
    furthest_step: int = 0
    # Look for non-finite values at every step, to find where they begin.
    careful: bool = False
    uploading: bool = False
    frozen_digest: str = ""
    # A snapshot is due once any of these steps is done.
    saves_due: tuple[int, ...] = ()
    # Ranks have joined or left, so torch's default process group is out of date.
    stale_default_group: bool = False


class Regroup(Struct, frozen=True, tag=True):
    """Tells a rank to abandon any step after `after_step`, and to send Ready."""

    after_step: int = -1
    # Set when the run is stopping, so that a rank inside `paused()` is interrupted.
    exit_code: int = 0


class RegroupSoon(Struct, frozen=True, tag=True):
    """Tells the ranks to agree on a step to stop after, so that no work is lost, and then to send Ready."""


class SaveNow(Struct, frozen=True, tag=True):
    """Tells a rank to take a snapshot, unless it has already taken one of a step after `last_step`."""

    last_step: int


class Uploaded(Struct, frozen=True, tag=True):
    """The shared memory is free for the next snapshot."""

    frozen_digest: str


class Salvage(Struct, frozen=True, tag=True):
    """The rank is about to be killed for a restart. It replies with SalvageDone."""


Report = StepDone | Recorded | RankEvent | Restored | SaveDelayed
FromRank = Hello | Ready | Report | Share | Crashed | SalvageDone
ToRank = Plan | Regroup | RegroupSoon | SaveNow | Uploaded | Salvage
