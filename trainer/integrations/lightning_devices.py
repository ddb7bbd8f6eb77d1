"""Makes a Lightning trainer use the ranks that the job has, whatever `devices` and `num_nodes` say."""

import functools
import os
from typing import Any

from ...ops.ipc.agent_channel import agent_channel
from ..common.kinds import is_a
from ..runtime.startup import rank_and_world_size
from .patches import refuse, require_names

TESTED = "2.5.1 to 2.6"
_REFUSED = {
    "DeepSpeedStrategy": ("DeepSpeed", "Shard with FSDP2, through ModelParallelStrategy."),
    "FSDPStrategy": ("FSDPStrategy, the older FSDP,", "Use FSDP2, through ModelParallelStrategy."),
    "XLAStrategy": ("XLAStrategy", 'Use strategy="ddp".'),
}


def package_of(trainer: Any) -> str:
    return "lightning" if is_a(trainer, "lightning", "Trainer") else "pytorch_lightning"


def fit_all_to_job(kind: Any) -> None:
    """A node may have fewer GPUs than the script names, which the constructor would refuse."""
    construct = kind.__init__

    @functools.wraps(construct)
    def fitted(trainer: Any, **named: Any) -> None:
        if agent_channel() and isinstance(named.get("devices"), int) and named["devices"] > 0:
            named["devices"] = min(named["devices"], int(os.environ["LOCAL_WORLD_SIZE"]))
        construct(trainer, **named)
        fit_to_job(trainer)

    kind.__init__ = fitted


def fit_to_job(trainer: Any) -> None:
    require_names(
        trainer, ("_accelerator_connector.strategy", "strategy._launcher"), package_of(trainer), TESTED
    )
    strategy, world_size = trainer.strategy, rank_and_world_size()[1]
    if not agent_channel() or refusal_of(trainer):
        return
    local_size = int(os.environ["LOCAL_WORLD_SIZE"])
    is_parallel = hasattr(strategy, "parallel_devices")
    if not is_parallel and world_size > 1:
        trainer._accelerator_connector = type(trainer._accelerator_connector)(
            accelerator=trainer.accelerator,
            strategy="ddp",
            devices=local_size,
            plugins=[trainer.precision_plugin, strategy.checkpoint_io],
        )
        strategy = trainer.strategy
    elif not is_parallel:
        return
    devices = strategy.parallel_devices
    if len(devices) < local_size:
        devices = trainer.accelerator.get_parallel_devices(trainer.accelerator.parse_devices(local_size))
    nodes, rest = divmod(world_size, local_size)
    # Lightning takes the world size to be the product of the two, even if the nodes differ in size.
    strategy.parallel_devices = (devices[:local_size] * world_size)[: world_size if rest else local_size]
    strategy.num_nodes = 1 if rest else nodes
    strategy._launcher = None
    if hasattr(strategy, "_data_parallel_size"):
        strategy._data_parallel_size, strategy._tensor_parallel_size = world_size, 1


def refusal_of(trainer: Any) -> Exception | None:
    strategy = trainer.strategy
    for kind in type(strategy).__mro__:
        if kind.__name__ in _REFUSED:
            return refuse(*_REFUSED[kind.__name__])
    # With "auto", the strategy splits the model among the devices of each node.
    if getattr(strategy, "_tensor_parallel_size", 1) != 1:
        return refuse("a trainer with tensor parallelism", "For FSDP2 alone, set tensor_parallel_size=1.")
    launcher = type(strategy._launcher).__name__
    if "MultiProcessing" in launcher:
        return refuse(
            "a strategy that spawns its own processes, as ddp_spawn and ddp_fork do,", 'Use strategy="ddp".'
        )
    if not agent_channel() and trainer.world_size > 1:
        advice = f"Start it with: outlast run --nproc-per-node {trainer.num_devices} SCRIPT"
        return refuse("a trainer that starts its own processes", advice)
    return None
