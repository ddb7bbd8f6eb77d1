"""Gives a forked rank its own copy of what some modules set up for the process that imports them."""

import os
import sys
import types
from collections.abc import Callable
from typing import Any

# The variables that the modules of RANK_REPAIRS may read.
RANK_VARIABLES = frozenset({"RANK", "LOCAL_RANK"})


def _set_lightning_rank(module: Any) -> None:
    module.rank_zero_only.rank = module._get_rank() or 0


def _set_torchmetrics_rank(module: Any) -> None:
    module.rank_zero_only.rank = int(os.environ.get("LOCAL_RANK", 0))


# Any other module that reads the rank at import is left out. These would take all of Lightning with them.
RANK_REPAIRS: dict[str, Callable[[Any], None]] = {
    "lightning.fabric.utilities.rank_zero": _set_lightning_rank,
    "lightning_fabric.utilities.rank_zero": _set_lightning_rank,
    "torchmetrics.utilities.prints": _set_torchmetrics_rank,
}


class MainProxy(types.ModuleType):
    """For a module that keeps `__main__`, as dill does. It leads to the script once that runs."""

    def __getattribute__(self, name: str) -> Any:
        main = sys.modules["__main__"]
        return super().__getattribute__(name) if main is self else getattr(main, name)
