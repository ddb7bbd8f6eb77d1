"""Checkpoints, restores and rolls back a training loop of the user's own."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ...ops.errors import OutlastError, UsageError
from ...ops.ipc.agent_channel import REPLAY_VARIABLE, agent_channel
from ...ops.ipc.messages import Hello
from ...storage.checkpoint.shards import local_of
from ...storage.run.weights import ABOUT
from ..common.results import require_count
from ..core.loop import Loop
from ..data.batches import Batches
from ..data.target import Target
from ..logging.publisher import Logger
from ..runtime.connect import link_to
from ..runtime.solo import explain_errors
from ..runtime.startup import run_seed
from .checks import check_loggers
from .guard_workload import GuardWorkload


class Guard(Loop[int]):
    """Saves `state`, a dict of objects with a `state_dict`, and restores it after a fault.

    With `data`, a DataLoader or a Batches, `batch` and `micro_batches()` give this rank's part of each step's
    global batch. A step takes `accumulate` batches of a DataLoader. `data_parallel` is the DeviceMesh of the
    ranks that get different batches, for a model that does not show them.
    """

    def __init__(
        self,
        state: Mapping[str, Any],
        *,
        data: Batches | Iterable[Any] | None = None,
        accumulate: int | None = None,
        save_every: int = 100,
        run_url: str | os.PathLike[str] | None = None,
        loggers: Sequence[Logger] = (),
        data_parallel: Any = None,
    ) -> None:
        if not agent_channel():
            explain_errors()
        if REPLAY_VARIABLE in os.environ:
            raise UsageError("a Guard saves no incidents, so there is nothing to replay.")
        if not isinstance(state, Mapping) or not state:
            raise UsageError(
                'Guard needs a dict of what to save, such as {"model": model, "optimizer": optimizer}.'
            )
        if odd := [
            name for name in state if not isinstance(name, str) or "/" in name or name.startswith(ABOUT)
        ]:
            raise UsageError(
                f"Guard cannot save under the name {odd[0]!r}.\nUse text without / or a leading {ABOUT}."
            )
        check_loggers(loggers)
        save_every, link = require_count("save_every", save_every), link_to(run_url)
        self._names = sorted(state)
        with link.closing_on_error():
            self._workload = GuardWorkload(state, data, accumulate, loggers, data_parallel, link)
        self._save_every = save_every
        super().__init__(self._workload, link)

    @property
    def batch(self) -> Any:
        """This rank's part of the step's batch. If that is several micro-batches, use `micro_batches()`."""
        self._workload.current()
        if (count := len(self._workload.data.factors())) > 1:
            raise UsageError(
                f"this step has {count} micro-batches on each rank.\nLoop over guard.micro_batches()."
            )
        self._workload.explain_uneven_batch()
        return self._workload.data.fetch(0)

    @property
    def restored(self) -> bool:
        """True in the first step after a restore or a rollback."""
        return self._workload.is_restored

    def micro_batches(self) -> Iterator[tuple[Any, float]]:
        """Yields this rank's micro-batches, each with a factor to multiply its mean loss by.

        All ranks get the same number of them. With the factors, averaging the ranks' gradients gives the
        gradient of the mean loss over the global batch.
        """
        self._workload.current()
        for number, factor in enumerate(self._workload.data.factors()):
            yield self._workload.data.fetch(number), factor

    def steps(self, steps: int | None = None, *, epochs: int | None = None) -> Iterator[int]:
        """Restores, then yields the number of each step to do. After a rollback, the numbers go back."""
        return self._steps_to(self._workload.data.target(steps, epochs))

    def check(self, **values: Any) -> None:
        """Rolls the run back at the end of this step if any value is not finite on any rank.

        Scalar values are also logged, averaged over the calls and the ranks.
        """
        self._workload.current()
        for name, value in values.items():
            if not isinstance(value, torch.Tensor | int | float):
                try:
                    value = torch.as_tensor(value)
                except (TypeError, ValueError, RuntimeError):
                    raise UsageError(
                        f"check's {name} must be a number or a tensor; got {type(value).__name__}."
                    ) from None
            self._workload.checked.append(
                (name, local_of(value) if isinstance(value, torch.Tensor) else value)
            )

    def _run_steps(self) -> Iterator[int]:
        session = self._session
        while context := session.begin_step():
            with self._workload.running(session, context):
                yield context.step
            try:
                session.end_step(*self._workload.agree(session, context))
            except Exception as error:
                session.fail(error)

    def _on_step_after_break(self) -> None:
        raise OutlastError(
            "the loop was left by break in a step that had to be rolled back.\nStart the run again."
        )

    def _hello(self, target: Target) -> Hello:
        data = self._workload.data
        return Hello(
            identity=data.identity | {"seed": str(run_seed())} | self._workload.identity(self._names),
            restored_names=self._workload.restored_names,
            settings={
                "target": target.name,
                "save_every": str(self._save_every),
                "torch": str(torch.__version__),
            },
            target=target.name,
            total_steps=target.total_steps,
            micro_size=data.micro_size,
            save_every=self._save_every,
        )
