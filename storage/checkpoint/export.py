"""Writes weights in a form that needs no Outlast to read."""

import contextlib
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import safetensors.torch
import torch

from ...ops.errors import UsageError
from .forms import is_dense


def write_file(weights: dict[str, torch.Tensor], path: Path, step: int) -> None:
    """Writes safetensors if the path ends in .safetensors, and uses torch.save otherwise."""
    with _staged(path) as staged:
        if path.suffix.lower() == ".safetensors":
            staged.touch()
            mode = staged.stat().st_mode  # safetensors would make it private, whatever the umask.
            safetensors.torch.save_file(_untied(weights), staged, {"format": "pt", "step": str(step)})
            staged.chmod(mode)
        else:
            torch.save(weights, staged)


def write_folder(weights: dict[str, torch.Tensor], path: Path) -> None:
    """Writes the format of torch.distributed.checkpoint."""
    from torch.distributed.checkpoint import save

    for name, value in weights.items():
        _require_dense(name, value, "torch.distributed.checkpoint")
    with _staged(path) as staged, warnings.catch_warnings(action="ignore"):
        save(weights, checkpoint_id=staged, no_dist=True)


@contextlib.contextmanager
def _staged(path: Path) -> Iterator[Path]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=path.parent) as scratch:
            yield (staged := Path(scratch, "weights"))
            os.replace(staged, path)
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        raise UsageError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}.") from None


def _untied(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Clones tied tensors: safetensors refuses shared memory, and load_state_dict needs every name."""
    seen: set[int] = set()
    untied = {}
    for name, value in weights.items():
        if not isinstance(value, torch.Tensor):
            raise UsageError(f"safetensors cannot hold {name}, which is no tensor.\nExport to a .pt file.")
        _require_dense(name, value, "safetensors")
        value = value.resolve_conj().contiguous()
        untied[name] = value.clone() if value.data_ptr() in seen else value
        seen.add(value.data_ptr())
    return untied


def _require_dense(name: str, value: object, target: str) -> None:
    if isinstance(value, torch.Tensor) and not is_dense(value):
        raise UsageError(f"{target} cannot hold {name}, which is not a dense tensor.\nExport to a .pt file.")
