"""The values behind an agent's metrics: those of its node and, on the coordinator, of the job."""

from dataclasses import dataclass, field
from typing import Literal

from ..schema.stored import CheckpointRef, Row
from ..schema.tally import Tally

State = Literal["starting", "training", "recovering", "waiting", "ending"]


@dataclass(frozen=True, kw_only=True)
class JobFigures:
    run_id: str
    url: str
    script: str
    state: State
    step: int
    target_step: int | None
    # The last step's history row, and the metrics of the last validation.
    row: Row
    validation: Row
    world_size: int
    nodes: int
    spare_nodes: int
    min_nodes: int
    term: int
    generation: int
    faults: dict[str, int]
    has_nan_weights: bool
    skipped_samples: int
    micro_size: int | None
    checkpoint: CheckpointRef | None
    # The step of the newest snapshot in memory, and when it was taken.
    snapshot_step: int | None
    snapshot_time: float | None
    # By node and rank.
    slowdowns: dict[tuple[str, int], float]
    tally: Tally


@dataclass(kw_only=True)
class NodeFigures:
    name: str
    is_training: bool = False
    is_shut_out: bool = False
    memory_limit_bytes: int | None = None
    refused_connections: int = 0
    # Faults that began on this node, by cause.
    faults: dict[str, int] = field(default_factory=dict)
