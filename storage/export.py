"""Writes a run's weights to one file that needs no Outlast to read."""

import os
import uuid
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch

from ..ops.errors import OutlastError, UsageError
from ..ops.messages import CheckpointRef
from .checkpoint import Damaged
from .journal import Journal
from .reader import Reader
from .store import Store


def export(store: Store, path: Path, warn: Callable[[str], None]) -> CheckpointRef:
    """Takes the newest whole checkpoint. A path that ends in .safetensors gets that format."""
    tried: set[str] = set()
    # The journal is read anew each time, because a live run may have pruned what was listed before.
    while refs := [ref for ref in Journal(store).read_existing().checkpoints if ref.folder not in tried]:
        try:
            weights = Reader(store, refs[-1]).read(only="model")
        except Damaged as error:
            warn(f"passing over the checkpoint of step {refs[-1].step}: {error}")
            tried.add(refs[-1].folder)
            continue
        _write(weights, path, refs[-1].step)
        return refs[-1]
    raise OutlastError(f"{store.url} has no whole checkpoint to export.")


def _write(weights: dict[str, torch.Tensor], path: Path, step: int) -> None:
    staged = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            if path.suffix.lower() == ".safetensors":
                staged.touch()
                mode = staged.stat().st_mode  # safetensors would make it private, whatever the umask.
                safetensors.torch.save_file(_untied(weights), staged, {"format": "pt", "step": str(step)})
                staged.chmod(mode)
            else:
                torch.save(weights, staged)
            os.replace(staged, path)
        finally:
            staged.unlink(missing_ok=True)
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        raise UsageError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}.") from None


def _untied(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """safetensors refuses tensors that share memory, and load_state_dict wants every name."""
    seen: set[int] = set()
    untied = {}
    for name, value in weights.items():
        if not isinstance(value, torch.Tensor):
            raise UsageError(f"safetensors cannot hold {name}, which is no tensor.\nExport to a .pt file.")
        untied[name] = value.clone() if value.data_ptr() in seen else value
        seen.add(value.data_ptr())
    return untied
