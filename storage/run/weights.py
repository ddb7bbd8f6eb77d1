"""Reads the weights that a user selects from a run, for `load` and `outlast export`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from ...ops.errors import OutlastError, UsageError
from ...ops.schema.stored import CheckpointRef
from ..backends.store import Store
from ..checkpoint import codec
from ..checkpoint.manifest import Damaged
from ..checkpoint.pretrained import PretrainedFolder
from ..checkpoint.reader import Reader
from ..checkpoint.state_reader import Templates
from .journal import Journal
from .record import RunRecord, checkpoint_at, ranked

# The key of Outlast's metadata in a checkpoint's state.
ABOUT = "outlast"
# The key of a PretrainedFolder, if the model is one of Hugging Face.
PRETRAINED = f"{ABOUT}-pretrained"
# The phase whose loop this process has last finished, by run id. A script that reads its own run between
# two phases gets that one's weights, although after a restart the run is further on.
finished_phases: dict[str, int] = {}


@dataclass(frozen=True, kw_only=True)
class Choice:
    step: int | Literal["best"] | None = None
    ema: bool = False
    trainable: bool = False
    # Which of a Guard's modules.
    module: str | None = None


def read_weights(
    store: Store, choice: Choice, warn: Callable[[str], None], templates: Templates | None = None
) -> tuple[dict[str, Any], CheckpointRef]:
    """Skips a damaged checkpoint, unless it was requested by its step number."""
    tried: set[str] = set()
    # The journal is read anew each time, because a live run may have pruned what was listed before.
    while refs := [
        r for r in _candidates(store, Journal(store).read_existing(), choice) if r.folder not in tried
    ]:
        try:
            return _weights_in(Reader(store, refs[0]), choice, templates), refs[0]
        except Damaged as error:
            if isinstance(choice.step, int):
                raise
            warn(f"passing over the checkpoint of step {refs[0].step}: {error}")
            tried.add(refs[0].folder)
    raise OutlastError(f"{store.url} has no whole checkpoint.")


def _candidates(store: Store, record: RunRecord, choice: Choice) -> list[CheckpointRef]:
    record = record.as_of_phase(finished_phases.get(record.run_id, len(record.phases)))
    if choice.step is None:
        return list(reversed(record.checkpoints))
    if choice.step == "best":
        if best := ranked(record.checkpoints, record.ranking, choice.ema):
            return best
        what = "EMA score" if choice.ema else "score"
        raise UsageError(f"no checkpoint of {store.url} has a {what}.\nThat needs Validation(best=...).")
    return [checkpoint_at(record, choice.step)]


def _weights_in(reader: Reader, choice: Choice, templates: Templates | None) -> dict[str, Any]:
    about = reader.read(ABOUT)
    trainable: dict[str, list[str]] = about["trainable"]
    if about.get("is_staged"):
        return _weights_of_stages(reader, choice)
    module = choice.module or (
        "model" if "model" in trainable or len(trainable) != 1 else next(iter(trainable))
    )
    if module not in trainable:
        raise UsageError(
            f"the run has no module named {module!r}.\nName one of: {', '.join(trainable) or 'none'}."
        )
    if choice.ema and not about["has_ema"]:
        raise UsageError("the run has no EMA weights.")

    def under(prefix: str) -> Templates | None:
        return lambda name, shape: templates(name.removeprefix(prefix), shape) if templates else None

    weights = reader.read(module, under(f"{module}/"))
    if choice.ema:
        averages = reader.read("ema", under("ema/averages/"))["averages"]
        weights |= {name: value.to(weights[name].dtype) for name, value in averages.items()}
    return {name: weights[name] for name in trainable[module]} if choice.trainable else weights


def _weights_of_stages(reader: Reader, choice: Choice) -> dict[str, Any]:
    if choice.ema or choice.trainable:
        raise UsageError("of a pipeline, only the whole weights can be read.")
    module, weights = choice.module or "model", {}
    for rank in range(reader.rank_count):
        for name, value in reader.read_of_rank(rank, module.__eq__).get(module, {}).items():
            if weights.setdefault(name, value) is not value and codec.pack(weights[name]) != codec.pack(
                value
            ):
                raise UsageError(
                    f"the ranks of this pipeline hold different values as {name}, so they cannot be joined.\n"
                    "Keep the whole model's names in each stage, as a ModuleDict does, and do not shard it."
                )
    if not weights:
        raise UsageError(f"no stage of the run has a module named {module!r}.")
    return weights


def read_pretrained(store: Store, ref: CheckpointRef) -> PretrainedFolder:
    reader = Reader(store, ref)
    # Only a checkpoint of such a model has the entry.
    if f'"{PRETRAINED}"'.encode() not in bytes(reader.manifest.tree) or not (text := reader.read(PRETRAINED)):
        raise UsageError(
            "the run's model is not one of transformers or PEFT, and does not hold exactly one.\n"
            "Leave out --format hf, and export to a .safetensors file."
        )
    return msgspec.json.decode(text, type=PretrainedFolder)
