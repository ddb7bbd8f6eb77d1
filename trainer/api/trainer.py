"""The training loop that users call."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from ...ops.ipc.agent_channel import REPLAY_VARIABLE, agent_channel
from ...ops.ipc.messages import Hello
from ..common.modes import Modes
from ..common.results import Step, require_count, require_number
from ..core.loop import Loop
from ..data.batches import Batches, identity_of
from ..data.target import Target
from ..distributed.nccl import avoid_multicast
from ..distributed.strategy import strategy_of
from ..features.ema import Ema
from ..features.pretrained import Pretrained, Source
from ..features.recovery import Recovery
from ..features.schedule import schedules_of
from ..features.validation import Validation, describe_validation
from ..logging.publisher import Logger
from ..runtime.connect import link_to
from ..runtime.solo import explain_errors
from ..runtime.startup import run_seed
from ..state.optimizers import joined, parameters_of
from ..step.precision import Precision
from ..step.stepper import Computation, LossFunction
from .checks import check_arguments
from .replay import ReplayLink, replay
from .trainer_workload import Features, TrainerWorkload

Hook = TypeVar("Hook", bound=Callable[..., Any])


class Trainer(Loop[Step]):
    """Trains `model` so that faults cost the step in flight at most, and change no bit of the result.

    `loss(model, batch)` returns the mean over one micro-batch, or a `Loss`. `optimizer` and `scheduler` may
    be lists, which are stepped in their order. `state` is a dict of further objects with a `state_dict` to
    save and restore. `run_url` applies only under plain `python`. `data_parallel` is the DeviceMesh of the
    ranks that get different batches, for a model that does not show them.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: Any,
        loss: LossFunction,
        data: Batches,
        *,
        scheduler: Any = None,
        state: Mapping[str, Any] | None = None,
        save_every: int = 100,
        run_url: str | os.PathLike[str] | None = None,
        precision: str | torch.dtype = "fp32",
        clip_norm: float | None = None,
        exact: bool = True,
        ema: Ema | None = None,
        validation: Validation | None = None,
        recovery: Recovery | None = None,
        pretrained: Pretrained | Source | None = None,
        loggers: Sequence[Logger] = (),
        data_parallel: Any = None,
    ) -> None:
        if not agent_channel():
            explain_errors()
        self._features = features = Features(
            schedules=schedules_of(scheduler),
            state=state or {},
            clip_norm=None if clip_norm is None else require_number("clip_norm", clip_norm, above=0),
            ema=ema,
            validation=validation,
            recovery=recovery or Recovery(),
            pretrained=pretrained
            if pretrained is None or isinstance(pretrained, Pretrained)
            else Pretrained(pretrained),
            loggers=loggers,
        )
        optimizer = joined(optimizer)
        check_arguments(model, optimizer, loss, data, features)
        save_every, device = require_count("save_every", save_every), parameters_of(optimizer)[0].device
        self.model, self._data = model, data
        self._computation = Computation(
            model=model,
            optimizer=optimizer,
            loss=loss,
            precision=Precision(precision, device),
            exact=bool(exact),
            strategy=strategy_of(model, bool(exact), data_parallel),
            seed=run_seed(),
            device=device,
        )
        if self._computation.strategy.is_resize_exact:
            avoid_multicast()
        link = ReplayLink() if REPLAY_VARIABLE in os.environ else link_to(run_url)
        with link.closing_on_error():
            self._workload = TrainerWorkload(self._computation, data, features, link)
        self._save_every = save_every
        super().__init__(self._workload, link)

    @property
    def last_validation(self) -> dict[str, float]:
        """The metrics of the last validation, with those of the EMA under `ema/`."""
        return dict(self._workload.validator.latest) if self._workload.validator else {}

    def steps(self, steps: int | None = None, *, epochs: int | None = None) -> Iterator[Step]:
        """Restores, then yields after each update until the run has done `steps` or `epochs` in all.

        The loop's body should not change training state: a rank may miss a step, or see one again.
        """
        target = Target.of(self._data, steps, epochs)
        if isinstance(self._link, ReplayLink):
            raise SystemExit(replay(self._computation, self._workload, self._link))
        return self._steps_to(target)

    def fit(self, steps: int | None = None, *, epochs: int | None = None) -> None:
        for _ in self.steps(steps, epochs=epochs):
            pass

    def before_step(self, hook: Hook) -> Hook:
        """Runs `hook(step_number)` on every rank before each attempt at a step. It can be a decorator."""
        self._workload.hooks.before_step.append(hook)
        return hook

    def after_update(self, hook: Hook) -> Hook:
        """Runs `hook(step_number)` on every rank as part of each update. The hook may change any state."""
        self._workload.hooks.after_update.append(hook)
        return hook

    def on_batch(self, every: int) -> Callable[[Hook], Hook]:
        """A decorator for `hook(step_number, batch, outputs)`, which sees the step's first micro-batch."""
        every = require_count("every", every)

        def register(hook: Hook) -> Hook:
            self._workload.hooks.on_batch.append((every, hook))
            return hook

        return register

    def _run_steps(self) -> Iterator[Step]:
        session, modes = self._session, Modes(self.model)
        while context := session.begin_step():
            try:
                step = self._workload.run_step(session, context)
            except Exception as error:
                session.fail(error)
                continue
            yield step
            # An eval() in the loop's body, often on one rank only, must not reach the next step.
            modes.restore()

    def _hello(self, target: Target) -> Hello:
        computation, features, workload = self._computation, self._features, self._workload
        ema, parameters = features.ema, list(self.model.parameters())
        identity = {
            "seed": computation.seed,
            "state": ", ".join(sorted(features.state)) or "none",
            "precision": computation.precision.name,
            "clip_norm": features.clip_norm,
            "EMA": ema
            and f"decay {ema.decay}, every {ema.every}, warm_up {ema.warm_up}, copy_at {ema.copy_at}",
        }
        settings = {
            "parameters": sum(each.numel() for each in parameters),
            "trainable parameters": sum(each.numel() for each in parameters if each.requires_grad),
            "target": target.name,
            "save_every": self._save_every,
            "exact": computation.exact,
            "recovery": features.recovery,
            "validation": features.validation and describe_validation(features.validation),
            "torch": torch.__version__,
            "device": computation.device.type,
        }
        return Hello(
            identity=identity_of(self._data)
            | _as_text(identity)
            | workload.scheduling.identity()
            | workload.state.identity(),
            settings=_as_text(settings),
            target=target.name,
            total_steps=target.total_steps,
            micro_size=self._data.micro_size,
            save_every=self._save_every,
            validates=bool(workload.validator),
            ranking=workload.validator and workload.validator.ranking,
        )


def _as_text(values: Mapping[str, Any]) -> dict[str, str]:
    return {name: "none" if value is None else str(value) for name, value in values.items()}
