"""`--protect`: protects each trainer that the script makes, and warns if it trains without one."""

import importlib
import os
from types import ModuleType
from typing import Any

from ...ops.ipc.agent_channel import AgentChannel
from ...ops.ipc.messages import RankEvent
from ...ops.ipc.rank_progress import Phase
from .after_import import after_import

_TRAINER_MODULES = (
    "transformers.trainer",
    "lightning.pytorch.trainer.trainer",
    "pytorch_lightning.trainer.trainer",
)
_NOTHING_FOUND = (
    "--protect has found no Hugging Face or Lightning trainer, and the script is training, so a fault will "
    "start it again from its own checkpoint, if it has one; a loop of your own needs a Guard"
)


def protect_trainers(channel: AgentChannel) -> None:
    integrations: list[ModuleType] = []

    def protect(module: ModuleType) -> None:
        # By name, because it imports torch, which a rank that starts cold leaves to its script.
        integrations.append(importlib.import_module("outlast.trainer.integrations.protect"))
        integrations[-1].protect_all(module)

    def watch(optimizers: Any) -> None:
        def on_step(*_: Any) -> None:
            is_in_trainer = any(each.is_any_training() for each in integrations)
            if not warned and not is_in_trainer and channel.progress.phase in (Phase.STARTING, Phase.SCRIPT):
                warned.append(True)
                channel.send(RankEvent("warning", 0, {"message": _NOTHING_FOUND}))

        optimizers.register_optimizer_step_post_hook(on_step)

    warned: list[bool] = []
    for name in _TRAINER_MODULES:
        after_import(name, protect)
    if os.environ.get("RANK") == "0":
        after_import("torch.optim.optimizer", watch)
