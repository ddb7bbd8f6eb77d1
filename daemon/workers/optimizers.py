"""Tracks an unchanged script's progress through its optimizers' steps."""

import os
from typing import Any

from ...ops.ipc.drill_channel import DrillChannel, Stepped, drill_channel
from ...ops.ipc.rank_progress import Phase, RankProgress


def watch_optimizers(progress: RankProgress) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    # Each optimizer's index by its id(), in the order of their first steps.
    numbers: dict[int, int] = {}

    def on_step(optimizer: Any, *_: Any) -> None:
        if progress.phase in (Phase.STARTING, Phase.SCRIPT):
            number = numbers.setdefault(id(optimizer), len(numbers))
            progress.show(Phase.SCRIPT, max(progress.step, 1) + (number == 0))
            if os.environ.get("RANK") == "0" and (drill := drill_channel()):
                _report_to_drill(drill, optimizer, number, hashes, progress)

    hashes: dict[str, int] = {}
    register_optimizer_step_post_hook(on_step)


def _report_to_drill(
    drill: DrillChannel, optimizer: Any, number: int, hashes: dict[str, int], progress: RankProgress
) -> None:
    from ...storage.checkpoint.hashes import hash_of

    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    for index, parameter in enumerate(parameters):
        hashes[f"parameter {index} {list(parameter.shape)} of optimizer {number}"] = hash_of(parameter)
    stepped = Stepped(hashes=hashes, world_size=int(os.environ["WORLD_SIZE"]), generation=str(os.getpid()))
    drill.show(stepped, progress.show_alive)
