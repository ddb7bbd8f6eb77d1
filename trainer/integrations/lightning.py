"""Protects Lightning's Trainer. `_NAMES` lists the private names that it needs."""

import contextlib
import functools
import importlib.metadata
import inspect
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ...storage.run.weights import ABOUT
from ..common.kinds import is_a
from ..data.target import Target
from ..salvage.updates import before_first_update
from ..state.marks import Builtin, OfFirstRank, Stepped
from .driver import Driver, Options
from .lightning_data import KEEP_ACCUMULATION, Data
from .lightning_devices import TESTED, package_of, refusal_of
from .lightning_logs import LoggedNames, LoggedSums
from .lightning_state import CallbackStates, HookState, LoopState
from .patches import Patches, refuse, require_names
from .settings import settings_of
from .workload import Job

_NAMES = (
    "_run_stage",
    "_logger_connector._first_loop_iter",
    "precision_plugin._after_closure",
    "fit_loop._load_combined_loader_states",
    "fit_loop._last_train_dl_reload_epoch",
    "fit_loop._should_accumulate",
    "fit_loop.on_iteration_done",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_loop._num_ready_batches_reached",
    "fit_loop.epoch_loop._results",
    "fit_loop.epoch_loop.on_iteration_done",
    "fit_loop.epoch_loop.val_loop._evaluation_step",
    "fit_loop.epoch_loop.val_loop._on_evaluation_model_train",
)
# Trainers that have searched for their settings. After a restart, the search may find others.
_tuned: weakref.WeakSet[Any] = weakref.WeakSet()


def fit(trainer: Any, options: Options, fit: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """Runs the trainer's own `fit`."""
    require_names(trainer, _NAMES, package_of(trainer), TESTED)
    if refusal := refusal_of(trainer):
        raise refusal
    # A Tuner calls fit() to try some steps, and then undoes them.
    if trainer.fast_dev_run or any(getattr(each, "_early_exit", False) for each in trainer.callbacks):
        _tuned.add(trainer)
        return fit(*arguments, **named)
    given = inspect.signature(type(trainer).fit).bind(trainer, *arguments, **named).arguments
    del given["self"]
    with Driver(options, given["model"].parameters()) as driver, Patches() as patches:
        _Fit(trainer, driver, patches)
        return fit(**given | ({"ckpt_path": None} if driver.is_resumed else {}))


class _Fit:
    def __init__(self, trainer: Any, driver: Driver, patches: Patches) -> None:
        self._trainer, self._driver, self._patches = trainer, driver, patches
        self._epochs, self._batches = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._data = Data(trainer, driver, patches)
        self._is_in_stage = False
        self._voting_batches = 0
        patches.wrap(trainer, "_run_stage", self._run_stage)
        patches.wrap(self._epochs, "advance", self._run_epochs)

    def _run_stage(self, run: Callable[[], Any]) -> Any:
        trainer, self._is_in_stage = self._trainer, True
        if "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters:
            raise refuse("a training_step that takes dataloader_iter", "Have it take a batch.")
        for each in trainer.callbacks:
            if self._is_a(each, "GradientAccumulationScheduler"):
                raise refuse("GradientAccumulationScheduler", KEEP_ACCUMULATION)
            # It ends with an epoch that has no steps, to measure the statistics again.
            if self._is_a(each, "StochasticWeightAveraging") and each._model_contains_batch_norm:
                raise refuse(
                    "StochasticWeightAveraging of a model with BatchNorm",
                    "Use WeightAveraging, from Lightning 2.6, which averages the buffers too.",
                )
        return run()

    def _is_a(self, callback: Any, name: str) -> bool:
        return is_a(callback, package_of(self._trainer), name)

    def _run_epochs(self, advance: Callable[[], None]) -> None:
        """Called for the first epoch, it runs them all, because a rollback may go back to an earlier one."""
        if not self._is_in_stage:  # A callback is trying some steps, to find a learning rate or a batch size.
            _tuned.add(self._trainer)
            self._data.hand_back()
            return advance()
        trainer, epochs, batches = self._trainer, self._epochs, self._batches
        batches.reset()
        self._data.begin_first_epoch()
        self._loop = LoopState(trainer, self._data)
        # The epoch for which on_train_epoch_start has run in this process, and on_train_epoch_end has not.
        self._begun_epoch: int | None = trainer.current_epoch
        package = package_of(trainer)
        settings = {
            package: importlib.metadata.version(package),
            "model": type(trainer.lightning_module).__name__,
        }
        with Patches() as patches:
            self._wrap_steps(patches)
            self._driver.run(
                self._job(patches), self._target(), batches._batches_that_stepped, settings, self._train
            )
        epochs.on_iteration_done()
        raise StopIteration

    def _target(self) -> Target:
        trainer, feed = self._trainer, self._data.feed
        limits = {"epochs": trainer.max_epochs, "steps": trainer.max_steps}
        name = ", or ".join(f"{count} {unit}" for unit, count in limits.items() if count not in (None, -1))
        totals = []
        if trainer.max_steps != -1:
            # Under manual optimization, Lightning counts the steps of each optimizer.
            totals.append(math.ceil(trainer.max_steps / max(len(trainer.optimizers), 1)))
        if feed.rounds is not None and trainer.max_epochs not in (None, -1):
            totals.append(trainer.max_epochs * math.ceil(feed.rounds / feed.layout.accumulate))
        return Target(name or "no limit", min(totals, default=0))

    def _job(self, patches: Patches) -> Job:
        trainer = self._trainer
        optimizers = [each for each in trainer.optimizers if type(each).__name__ != "_MockOptimizer"]
        parts: dict[str, Any] = {f"optimizer {n}": Stepped(each) for n, each in enumerate(optimizers)}
        parts |= {f"scheduler {n}": each.scheduler for n, each in enumerate(trainer.lr_scheduler_configs)}
        # WeightAveraging leaves its model out of its state_dict.
        averagers = [each for each in trainer.callbacks if self._is_a(each, "WeightAveraging")]
        parts |= {f"average {n}": each._average_model for n, each in enumerate(averagers)}
        parts |= {
            "callbacks": OfFirstRank(CallbackStates(trainer)),
            "hooks": OfFirstRank(HookState(trainer), is_checked=False),
            f"{ABOUT}-loop": Builtin(self._loop),
            f"{ABOUT}-logged": Builtin(LoggedNames(trainer, patches)),
        }
        return Job(
            model=trainer.lightning_module,
            wrapped=trainer.strategy.model,
            device=trainer.strategy.root_device,
            optimizers=optimizers,
            hyperparameters={} if trainer in _tuned else settings_of(optimizers),
            scaler=getattr(trainer.precision_plugin, "scaler", None),
            parts=parts,
            own_extras={f"{ABOUT}-sums": LoggedSums(trainer)},
        )

    def _wrap_steps(self, patches: Patches) -> None:
        trainer, validation = self._trainer, self._batches.val_loop
        patches.wrap(trainer.strategy, "backward", self._backward)
        patches.wrap(trainer.precision_plugin, "_after_closure", self._before_update)
        patches.wrap(self._batches.manual_optimization, "run", self._run_manual_step)
        patches.wrap(trainer, "save_checkpoint", self._taking_long)
        patches.wrap(validation, "run", self._validate)
        patches.wrap(validation, "_evaluation_step", self._validate_batch)

    def _train(self, has_tail: bool) -> None:
        trainer, epochs, loop = self._trainer, self._epochs, self._loop
        trainer.training = True
        if not loop.is_epoch_over and self._begun_epoch != trainer.current_epoch:
            self._driver.repeat_hooks(functools.partial(self._begin_epoch, is_repeated=True))
        self._data.count_in_passes()
        while True:
            if not loop.is_epoch_over:
                self._finish_epoch(has_tail)
            if epochs.done:
                return
            has_tail = loop.is_epoch_over = False
            with self._driver.long_tail():
                self._begin_epoch()
                self._batches.reset()
                self._data.begin_epoch()

    def _begin_epoch(self, is_repeated: bool = False) -> None:
        accumulate = self._trainer.accumulate_grad_batches
        with self._data.reloading() if is_repeated else contextlib.nullcontext():
            self._epochs.on_advance_start()
        self._data.require_accumulation(accumulate)
        self._begun_epoch = self._trainer.current_epoch

    def _finish_epoch(self, has_tail: bool) -> None:
        batches, data = self._batches, self._data
        with contextlib.suppress(StopIteration), self._trainer.profiler.profile("run_training_epoch"):
            if has_tail:
                batches.on_advance_end(data)
            while not batches.done:
                self._run_step()
        with self._driver.long_tail():
            self._begun_epoch = None
            self._epochs.on_advance_end()
            self._epochs.on_iteration_done()
        self._loop.is_epoch_over = True

    def _run_step(self) -> None:
        driver, batches, data = self._driver, self._batches, self._data
        driver.begin_step()
        data.begin_step()
        while True:
            try:
                self._skip_batch() if driver.is_skipped else batches.advance(data)
                is_last = not self._epochs._should_accumulate()
                if is_last:
                    self._agree()
                    driver.end_step()
                batches.on_advance_end(data)
            finally:
                batches.on_iteration_done()
            if is_last or batches.done:
                return

    def _skip_batch(self) -> None:
        """Counts the batch as Lightning would, and calls no hook, because each expects a loss."""
        batches, progress = self._batches, self._batches.batch_progress
        next(self._data)
        progress.increment_by(1, is_last_batch=self._data.done)
        if not self._epochs._should_accumulate():
            is_automatic = self._trainer.lightning_module.automatic_optimization
            automatic = batches.automatic_optimization.optim_progress.optimizer.step
            steps = automatic if is_automatic else batches.manual_optimization.optim_step_progress
            steps.increment_by(1 if is_automatic else len(self._trainer.optimizers))
        batches.update_lr_schedulers("step", update_plateau_schedulers=False)
        if batches._num_ready_batches_reached():
            batches.update_lr_schedulers("epoch", update_plateau_schedulers=False)

    def _backward(self, backward: Callable[..., Any], loss: Any, *arguments: Any, **named: Any) -> Any:
        loss = loss if self._data.factor == 1 else loss * self._data.factor
        self._driver.workload.note_loss(loss)
        return backward(loss, *arguments, **named)

    def _before_update(self, run_hooks: Callable[..., None], model: Any, optimizer: Any) -> None:
        run_hooks(model, optimizer)
        self._driver.workload.check_gradients(optimizer)
        if model.automatic_optimization:
            self._agree()

    def _run_manual_step(self, run: Callable[..., Any], *arguments: Any) -> Any:
        with before_first_update(self._trainer.optimizers, self._driver.give_up_rewinding):
            output = run(*arguments)
        self._agree()
        return output

    def _agree(self) -> None:
        self._driver.begin_update(self._data.loss_scale)

    def _taking_long(self, run: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        with self._driver.long_tail():
            return run(*arguments, **named)

    def _validate(self, run: Callable[[], Any]) -> Any:
        with self._driver.long_tail(), self._left_in_training_mode():
            self._voting_batches = -1
            return run()

    @contextlib.contextmanager
    def _left_in_training_mode(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._batches.val_loop._on_evaluation_model_train()
            raise

    def _validate_batch(self, run: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        # Ranks may have unequal numbers of batches, and only those that all have can hold a vote.
        if self._voting_batches < 0:
            counts = self._batches.val_loop.max_batches
            self._voting_batches = self._driver.least_of_all(sum(counts) if math.isfinite(sum(counts)) else 0)
        self._driver.on_evaluation_batch(all_ranks_call=self._voting_batches > 0)
        self._voting_batches = max(self._voting_batches - 1, 0)
        return run(*arguments, **named)
