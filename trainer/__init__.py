"""What runs in a rank: a training loop that survives faults and ends with the same bits."""

from .batches import Batches
from .results import Loss, Step
from .startup import init
from .trainer import Trainer

__all__ = ["Batches", "Loss", "Step", "Trainer", "init"]
