"""A protected trainer's hyperparameters, which tell a resumed run from a new experiment at the same URL."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...ops.schema.stored import TRAINER_PREFIX
from ..loaders.layout import Layout
from ..runtime.link import Link
from ..runtime.startup import rank_and_world_size
from ..state.hyperparameters import plain_settings

# A restore overwrites the settings with this prefix.
OF_OPTIMIZER = f"{TRAINER_PREFIX}optimizer"


def settings_of(optimizers: Sequence[Any]) -> dict[str, Any]:
    """From `defaults`, which neither a scheduler nor the framework's own checkpoint changes."""
    return {
        f"optimizer {number}: {name}": value
        for number, optimizer in enumerate(optimizers)
        for name, value in plain_settings(getattr(optimizer, "defaults", {})).items()
    }


def identity_of(settings: Mapping[str, Any], link: Link, phase: int) -> dict[str, str]:
    """After a resize it is the recorded one, because a script may scale its rate by the number of ranks."""
    now = {TRAINER_PREFIX + name: str(value) for name, value in settings.items()}
    stored = next(iter(link.layouts()[phase:]), {})
    if not (layout := Layout.of_identity(stored)) or layout.ranks == rank_and_world_size()[1]:
        return now
    recorded = {name: value for name, value in stored.items() if name.startswith(TRAINER_PREFIX)}
    if changed := [
        f"{name} is {now[name]}, not {was}" for name, was in recorded.items() if now.get(name, was) != was
    ]:
        link.warn(
            f"the run began on {layout.ranks} ranks, and here the {'; the '.join(changed)}. "
            "Its optimizer keeps the checkpoint's settings; for a new experiment, use another --run-url"
        )
    return recorded
