"""protect(trainer), and the same for each trainer that a script makes under `outlast run --protect`."""

import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

from ...ops.errors import UsageError
from ...ops.ipc.agent_channel import agent_channel
from ..common.kinds import is_a
from ..common.results import require_count
from ..runtime.solo import explain_errors
from . import hugging_face, lightning, lightning_devices
from .driver import Options

Protected = TypeVar("Protected")

_OPTIONS = "_outlast_options"
# The id() of each trainer that is inside its train() or fit().
_training: set[int] = set()


def protect(
    trainer: Protected, *, save_every: int = 100, run_url: str | os.PathLike[str] | None = None
) -> Protected:
    """Makes the train() of a Hugging Face trainer, or the fit() of a Lightning one, survive faults.

    It returns the same trainer.
    """
    if not agent_channel():
        explain_errors()
    options = Options(require_count("save_every", save_every), run_url)
    if is_a(trainer, "transformers", "Trainer"):
        name, run = "train", hugging_face.train
    elif is_a(trainer, "lightning", "Trainer") or is_a(trainer, "pytorch_lightning", "Trainer"):
        lightning_devices.fit_to_job(trainer)
        name, run = "fit", lightning.fit
    else:
        raise UsageError(
            f"protect() takes a Trainer of transformers, TRL or Lightning; got {type(trainer).__name__}.\n"
            "For a loop of your own, use Guard."
        )
    if _OPTIONS not in vars(trainer):
        vars(trainer)[name] = functools.partial(_run_once, run, trainer, getattr(trainer, name))
    vars(trainer)[_OPTIONS] = options
    return trainer


def protect_all(module: ModuleType) -> None:
    """Protects every instance of the module's Trainer."""
    kind, is_hugging_face = module.Trainer, module.__name__.startswith("transformers.")
    name, run = ("train", hugging_face.train) if is_hugging_face else ("fit", lightning.fit)
    method = getattr(kind, name)

    @functools.wraps(method)
    def protected(trainer: Any, *arguments: Any, **named: Any) -> Any:
        return _run_once(run, trainer, functools.partial(method, trainer), *arguments, **named)

    setattr(kind, name, protected)
    if not is_hugging_face:
        lightning_devices.fit_all_to_job(kind)


def is_any_training() -> bool:
    return bool(_training)


def _run_once(
    run: Callable[..., Any], trainer: Any, method: Callable[..., Any], /, *arguments: Any, **named: Any
) -> Any:
    """A script that calls protect() may run under --protect too, and so get here twice."""
    if id(trainer) in _training:
        return method(*arguments, **named)
    _training.add(id(trainer))
    try:
        return run(trainer, vars(trainer).get(_OPTIONS, Options()), method, *arguments, **named)
    finally:
        _training.remove(id(trainer))
