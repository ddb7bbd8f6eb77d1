"""Tells when the update begins in a step that the script runs itself."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..state.optimizers import family_of


@contextlib.contextmanager
def before_first_update(optimizers: Iterable[Any], call: Callable[[], None]) -> Iterator[None]:
    """Calls `call` before the first step of any of the optimizers, or at once if none of them has hooks."""
    pending = {id(each) for given in optimizers for each in family_of(given)}
    if not pending:
        call()
        yield
        return

    def hook(optimizer: Any, *_: Any) -> None:
        if id(optimizer) in pending:
            pending.clear()
            call()

    uncompiled: Any = torch.compiler.disable(hook)
    with register_optimizer_step_pre_hook(uncompiled):
        yield
