"""Loads pretrained weights from a run, a safetensors file or a state dict."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Literal

import numpy
import safetensors
import torch

from ...ops.errors import UsageError
from ...storage.backends.patient import PatientStore
from ...storage.backends.store import Store
from ...storage.backends.urls import open_store
from ...storage.checkpoint.layout import Box
from ...storage.checkpoint.shards import box_of, is_sharded, shard_like
from ...storage.run.weights import Choice, read_weights
from ..checkpoint.restoring import waiting_for
from ..common.results import require_count
from ..distributed.wrappers import refuse_unsupported, reshard
from ..runtime.link import Link
from ..state.weights import Weights

Source = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True)
class Loaded:
    """The result of `load`. `step` is set if the source is a run. The lists name what was left out."""

    step: int | None
    # In the model, and not in the source.
    missing: list[str]
    # In the source, and not in the model.
    unexpected: list[str]
    # In both, with different shapes.
    mismatched: list[str]


@dataclass(frozen=True)
class Pretrained:
    """The weights that a new run starts from. A run that is resumed never reads them. See `load`."""

    source: Source
    _: KW_ONLY
    step: int | Literal["best"] | None = None
    ema: bool = False
    partial: bool = False
    module: str | None = None


def load(
    source: Source,
    model: torch.nn.Module,
    *,
    step: int | Literal["best"] | None = None,
    ema: bool = False,
    partial: bool = False,
    module: str | None = None,
) -> Loaded:
    """Copies weights into `model` from a run's URL, a .safetensors file, a folder of those, or a state dict.

    `step`, `ema` and `module` choose within a run. Unless `partial`, every name and shape must match.
    """
    return _load(source, model, Choice(step=step, ema=ema, module=module), partial, None)


def load_pretrained(pretrained: Pretrained, model: torch.nn.Module, link: Link) -> Loaded:
    choice = Choice(step=pretrained.step, ema=pretrained.ema, module=pretrained.module)
    return _load(pretrained.source, model, choice, pretrained.partial, link)


@torch.no_grad()
def _load(source: Source, model: torch.nn.Module, choice: Choice, partial: bool, link: Link | None) -> Loaded:
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"load needs the source first and a Module second; got {type(model).__name__}.")
    if not isinstance(source, str | os.PathLike | Mapping):
        raise UsageError(
            f"weights come from a run's URL, a path or a state dict; got {type(source).__name__}."
        )
    if choice.step not in (None, "best"):
        require_count("step", choice.step, least=0)
    refuse_unsupported(model)
    reshard(model)
    weights = Weights(model)
    own, found_step = weights.state_dict(), None
    if files := [] if isinstance(source, Mapping) else _safetensors_at(source):
        saved = _from_files(files, own, link)
    elif isinstance(source, Mapping):
        named = {name if name in own else weights.plain(name): value for name, value in source.items()}
        saved = {name: _cut_like(_as_tensor(value), own.get(name)) for name, value in named.items()}
    else:
        saved, ref = read_weights(_open(source, link), choice, warnings.warn, lambda name, _: own.get(name))
        found_step = ref.step
    if found_step is None and choice != Choice():
        raise UsageError("step, ema and module choose within a run, and this source is no run.")

    fitting = {name: saved[name] for name in own if name in saved and _fits(saved[name], own[name])}
    # A tied weight is often stored under one of its names only.
    filled = {id(own[name]) for name in fitting}
    loaded = Loaded(
        found_step,
        missing=[name for name in own if name not in saved and id(own[name]) not in filled],
        unexpected=[name for name in saved if name not in own],
        mismatched=[name for name in own if name in saved and name not in fitting],
    )
    if not fitting or (problems_of(loaded) and not partial):
        advice = (
            "Pass partial=True to load what fits." if fitting else "Nothing fits. Do the names have a prefix?"
        )
        raise UsageError(f"the weights do not fit the model: {problems_of(loaded)}.\n{advice}")
    weights.load_some(fitting)
    return loaded


def _open(url: str | os.PathLike[str], link: Link | None) -> Store:
    store = open_store(url)
    if not link:
        return PatientStore(store, warnings.warn)
    # The buckets of a cloud share one endpoint and one set of credentials, which have opened the run.
    scheme, is_bucket, _ = link.url.partition("://")
    store.is_proven = bool(is_bucket) and store.url.startswith(f"{scheme}://")
    return waiting_for(store, link)


def problems_of(loaded: Loaded) -> str:
    kinds = {
        "the source has no": loaded.missing,
        "the model has no": loaded.unexpected,
        "the shapes differ for": loaded.mismatched,
    }
    return "; ".join(
        f"{what} {', '.join(names[:10])}{f' and {len(names) - 10} more' * (len(names) > 10)}"
        for what, names in kinds.items()
        if names
    )


def _as_tensor(value: Any) -> Any:
    return torch.as_tensor(value) if isinstance(value, numpy.ndarray) else value


def _fits(value: Any, target: Any) -> bool:
    return getattr(value, "shape", None) == getattr(target, "shape", None)


def _safetensors_at(source: str | os.PathLike[str]) -> list[Path]:
    if "://" in os.fspath(source):
        return []
    path = Path(source).expanduser()
    if path.is_file() and path.suffix.lower() != ".safetensors":
        raise UsageError(f"{path} is no .safetensors file.\nRead it yourself, and pass the state dict.")
    if path.suffix.lower() == ".safetensors" and not path.exists():
        raise UsageError(f"there is no file {path}.")
    if (path / ".metadata").exists():
        raise UsageError(f"{path} is for torch.distributed.checkpoint to load.\nGive the run's URL instead.")
    is_ours = (path / "journal").exists() or (path / "manifest.json").exists()
    return [path] if path.is_file() else [] if is_ours else sorted(path.glob("*.safetensors"))


def _from_files(files: list[Path], own: dict[str, Any], link: Link | None) -> dict[str, Any]:
    saved = {}
    for path in files:
        try:
            with safetensors.safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    if name in saved:
                        raise UsageError(
                            f"{path.parent} has {name} in more than one file.\nName one of the files."
                        )
                    target: Any = own.get(name)
                    piece = file.get_slice(name)
                    if (
                        is_sharded(target)
                        and tuple(piece.get_shape()) == target.shape
                        and all(box_of(target).shape)
                    ):
                        saved[name] = shard_like(target, piece[_index_of(target)])
                    else:
                        saved[name] = _cut_like(file.get_tensor(name), target)
                    if link:
                        link.progress.show_alive()
        except (OSError, safetensors.SafetensorError) as error:
            raise UsageError(f"cannot read {path}: {error}.") from None
    return saved


def _cut_like(value: Any, target: Any) -> Any:
    if not is_sharded(target) or is_sharded(value) or not _fits(value, target):
        return value
    return shard_like(target, value[_index_of(target)])


def _index_of(shard: torch.Tensor) -> tuple[slice, ...]:
    return box_of(shard).within(Box((0,) * shard.dim(), tuple(shard.shape)))
