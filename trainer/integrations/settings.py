"""A protected trainer's hyperparameters, which tell a resumed run from a new experiment at the same URL."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...ops.schema.stored import TRAINER_PREFIX
from ..runtime.link import Link
from ..runtime.startup import rank_and_world_size
from ..state.hyperparameters import plain_settings

# A restore overwrites the settings with this prefix.
OF_OPTIMIZER = f"{TRAINER_PREFIX}optimizer"
_RANKS = f"{TRAINER_PREFIX}first number of ranks"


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
    ranks = str(rank_and_world_size()[1])
    if not (stored := link.fixed_settings()[phase:]):
        return now | {_RANKS: ranks}
    recorded = {name: value for name, value in stored[0].items() if name.startswith(TRAINER_PREFIX)}
    # A name on one side only is no change: another version of torch may have added it.
    changed = {name: now[name] for name, was in recorded.items() if now.get(name, was) != was}
    if recorded.get(_RANKS) == ranks:
        return recorded | changed
    if changed:
        changes = "; the ".join(f"{name} is {value}, not {recorded[name]}" for name, value in changed.items())
        link.warn(
            f"the run began on {recorded.get(_RANKS)} ranks, and here the {changes}. "
            "Its optimizer keeps the checkpoint's settings; for a new experiment, use another --run-url"
        )
    return recorded
