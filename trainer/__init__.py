"""The training API: loops that survive faults, and end with the same bits as an undisturbed run."""

from .api.guard import Guard
from .api.trainer import Trainer
from .common.results import Loss, Step, Sum
from .data.batches import Batches
from .features.ema import Ema
from .features.pretrained import Loaded, Pretrained, load
from .features.recovery import Recovery
from .features.schedule import Schedule
from .features.validation import Validation
from .integrations.protect import protect
from .logging.loggers import Csv, TensorBoard, Wandb
from .logging.publisher import Logger
from .runtime.startup import init
from .state.marks import PerRank

__all__ = [
    "Batches",
    "Csv",
    "Ema",
    "Guard",
    "Loaded",
    "Logger",
    "Loss",
    "PerRank",
    "Pretrained",
    "Recovery",
    "Schedule",
    "Step",
    "Sum",
    "TensorBoard",
    "Trainer",
    "Validation",
    "Wandb",
    "init",
    "load",
    "protect",
]
