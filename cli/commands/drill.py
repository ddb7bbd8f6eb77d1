"""`outlast drill`"""

import argparse
import os
import uuid

from ...ops.errors import UsageError
from ...ops.quantities import parse_count
from ...storage import open_store
from ..common.parsing import Parser
from ..drills import FALLBACK_FAULTS, FAULTS, Drill
from ..drills.job import Recipe
from ..launch.flag_values import items
from ..launch.run_flags import Flag, parse_flags
from .run import settings_of

_DEFAULT_NODES = (2, 3)
_MAX_FAULTS = 1000


def _faults(text: str) -> list[str]:
    faults = items(text.lower().replace("_", "-"))
    if unknown := [fault for fault in faults if fault not in FAULTS]:
        raise ValueError(f"{unknown[0]!r} is not one of {', '.join(FAULTS)}")
    if not 0 < len(faults) <= _MAX_FAULTS:
        raise ValueError(f"name from 1 to {_MAX_FAULTS}")
    return faults


_FLAGS = (
    Flag("seed", "N", parse_count, "0", "picks the order of the faults, their steps and their victims"),
    Flag(
        "faults",
        "NAMES",
        _faults,
        None,
        f"these in this order: {', '.join(FAULTS)} (default: all but {', '.join(FALLBACK_FAULTS)})",
    ),
)


def main(parser: Parser, argv: list[str]) -> int:
    options = parse_flags(parser, argv, _FLAGS)
    if options.no_python:
        raise UsageError("--no-python cannot be drilled, because the drill would not see the script's steps.")
    if "nnodes" not in options.given and not options.standalone:
        options.nnodes = _DEFAULT_NODES
    settings = settings_of(options)
    ranks = settings.ranks
    least, most = options.nnodes
    if (divides := options.world_size_divides) and divides % (least * ranks):
        raise UsageError(
            f"a drill starts on {least * ranks} ranks, which --world-size-divides {divides} forbids."
        )
    gpus, wanted = _visible_gpus(), ranks * (max(most, least + 1) if most > 1 else 1)
    recipe = Recipe(
        flags=_run_flags(options),
        command=options.command,
        pool=settings.pool,
        ranks=ranks,
        gpus=gpus if len(gpus) >= wanted else [],
        url=options.run_url and f"{open_store(options.run_url).url}/drill-{uuid.uuid4().hex[:8]}",
    )
    drill = Drill(recipe, options.faults, options.seed)
    drill.say(f"Drilling {options.command[0]} with seed {options.seed}.")
    if 0 < len(gpus) < wanted:
        drill.say(
            f"It runs on the CPU, because its nodes would need {wanted} GPUs and there are {len(gpus)}."
        )
    if recipe.url:
        drill.say(f"Both runs are kept under {recipe.url}.")
    drill.conclude(drill.run())
    return 0


def _run_flags(options: argparse.Namespace) -> dict[str, str]:
    return {name: text for name, text in options.given.items() if name not in (flag.name for flag in _FLAGS)}


def _visible_gpus() -> list[str]:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return items(visible)
    if not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd"))):
        return []  # Avoids importing torch.
    import torch

    return [str(index) for index in range(torch.cuda.device_count())]
