"""Writes weights as a folder that from_pretrained of transformers, or of PEFT, loads."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from ...ops.errors import UsageError
from .export import write_file

_FILES = ("config.json", "generation_config.json", "adapter_config.json")
_WEIGHTS_FILES = ("model.safetensors", "adapter_model.safetensors")


class PretrainedFolder(Struct, frozen=True):
    # The text of each, by its name.
    files: dict[str, str]
    weights_file: str
    # For each tensor in that file, its name in the checkpoint. Empty if they cannot be told.
    names: dict[str, str]


def write_pretrained(weights: dict[str, Any], folder: PretrainedFolder, path: Path, step: int) -> None:
    # The names come from storage, and must not lead out of the folder.
    is_known = folder.weights_file in _WEIGHTS_FILES and folder.files.keys() <= set(_FILES)
    if not (is_known and folder.names and set(folder.names.values()) <= weights.keys()):
        raise UsageError(
            "this model's weights cannot be named as from_pretrained expects them.\n"
            "Export them to a .safetensors file, and load that with load_state_dict."
        )
    write_file(
        {name: weights[saved] for name, saved in folder.names.items()}, path / folder.weights_file, step
    )
    for name, text in folder.files.items():
        (path / name).write_text(text, encoding="utf-8")
