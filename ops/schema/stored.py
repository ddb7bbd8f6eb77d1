"""The types that both messages and stored runs hold. Their field names and order are part of the format."""

from msgspec import Struct

from .bounds import Count, Seconds

# Raise it with any new field that an older release must not drop when it writes the record back.
FORMAT_VERSION = 2

# The names in a run's identity that tell how its first ranks shared a DataLoader's batches.
LAYOUT_PREFIX = "loader's "
# Those that give a protected trainer's hyperparameters, and the number of ranks that they were taken on.
TRAINER_PREFIX = "trainer's "


class Span(Struct, frozen=True, array_like=True):
    """A range of the data cursor. `end` is exclusive."""

    start: int
    end: int

    def overlaps(self, others: "tuple[Span, ...]") -> bool:
        return any(other.start < self.end and self.start < other.end for other in others)


class Split(Struct, frozen=True):
    """From `step` on, a micro-batch has at most `micro_size` samples."""

    step: int
    micro_size: int


class MeshShape(Struct, frozen=True):
    """How the ranks of a job divide its model. The default is for a model that each rank holds whole."""

    world_size: int = 0
    # The number of ranks that share a batch, and the size of HSDP's replicate dimension if it has one.
    model_ranks: int = 1
    replicas: int = 0
    is_pipeline: bool = False


def micro_size_at(step: int, configured: int, splits: tuple[Split, ...]) -> int:
    return min([configured, *(split.micro_size for split in splits if split.step <= step)])


# One step's metrics, by name. None stands for a value that is not finite.
Row = dict[str, int | float | None]
# The validation scores of the model and of its EMA.
Scores = tuple[float | None, float | None]


class Ranking(Struct, frozen=True):
    """How checkpoints are ranked, and how many of the best are kept."""

    metric: str
    maximize: bool
    keep: int


class Piece(Struct, frozen=True, array_like=True):
    """A rectangular slice of a tensor, stored in one file under the tensor's name."""

    file: str
    offset: tuple[int, ...]
    shape: tuple[int, ...]


class TensorEntry(Struct, frozen=True):
    dtype: str
    shape: tuple[int, ...]
    pieces: tuple[Piece, ...]


class FrozenRef(Struct, frozen=True):
    folder: str
    manifest_hash: str
    digest: str


class CheckpointRef(Struct, frozen=True, kw_only=True):
    folder: str
    step: Count
    cursor: int
    time: Seconds
    size: Count
    manifest_hash: str
    permanent: bool = False
    validated: bool = False
    scores: Scores = (None, None)
    frozen: FrozenRef | None = None
