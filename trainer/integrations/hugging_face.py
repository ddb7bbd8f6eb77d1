"""Protects transformers.Trainer and its subclasses. `_NAMES` lists the private names that it needs."""

import contextlib
import copy
import importlib.metadata
import inspect
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...ops.errors import UsageError
from ...storage.run.weights import ABOUT
from ..common.kinds import is_a
from ..data.target import Target
from ..loaders.feed import Piece, Reading
from ..runtime.startup import rank_and_world_size
from ..state.marks import Builtin, Stepped
from .driver import Driver, Options
from .hugging_face_state import LoopState, RunningTotals
from .patches import Patches, refuse, require_names
from .settings import settings_of
from .workload import Job

TESTED = "5.3 to 5.27"
_NAMES = (
    "_run_epoch",
    "_maybe_log_save_evaluate",
    "_evaluate",
    "_clip_grad_norm",
    "_get_grad_norm",
    "_get_num_items_in_batch",
    "_load_rng_state",
    "set_initial_training_values",
    "get_batch_samples",
    "get_total_train_batch_size",
    "model_accepts_loss_kwargs",
)
_RECORDED = ("data_seed", "lr_scheduler_type", "warmup_steps", "max_grad_norm")
# Trainers that keep batches of their own from one step to the next.
_GENERATING = ("GRPOTrainer", "RLOOTrainer", "PPOTrainer", "GOLDTrainer")
# A compute_loss that uses none of these names does not multiply the loss by the number of ranks.
_KNOWING_RANKS = {"compute_loss", "num_processes", "world_size", "get_world_size"}


class _EpochOver(Exception):
    """A stream has ended where the last step left it."""


def train(trainer: Any, options: Options, train: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """Runs the trainer's own `train`."""
    _check(trainer)
    with Driver(options, trainer.model.parameters()) as driver, Patches() as patches:
        if driver.is_resumed:
            arguments, named = arguments and (None, *arguments[1:]), named | {"resume_from_checkpoint": None}
            if arguments:
                del named["resume_from_checkpoint"]
        _Training(trainer, driver, patches)
        return train(*arguments, **named)


def _check(trainer: Any) -> None:
    require_names(trainer, _NAMES, "transformers", TESTED)
    args, accelerator = trainer.args, trainer.accelerator
    if trainer.is_deepspeed_enabled:
        raise refuse("a trainer with DeepSpeed", 'Shard with FSDP2: fsdp=True, fsdp_config={"version": 2}.')
    if trainer.is_fsdp_enabled and getattr(accelerator.state.fsdp_plugin, "fsdp_version", 1) != 2:
        raise refuse("a trainer with the older FSDP", 'Use FSDP2: fsdp_config={"version": 2}.')
    if args.n_gpu > 1:
        raise refuse(
            "a trainer with DataParallel", "Start a rank for each GPU: outlast run --nproc-per-node gpu."
        )
    for kind in type(trainer).__mro__:
        if kind.__name__ in _GENERATING:
            raise refuse(kind.__name__, "It keeps generated batches between steps, and they cannot be saved.")
    world_size = rank_and_world_size()[1]
    if accelerator.num_processes != world_size:
        raise UsageError(
            f"the job has {world_size} ranks, but the trainer sees {accelerator.num_processes}, so each "
            'would train alone.\nWith no GPU, give TrainingArguments use_cpu=True and ddp_backend="gloo".'
        )
    unshared = world_size * args.train_batch_size * args.gradient_accumulation_steps
    if trainer.get_total_train_batch_size(args) < unshared:
        raise refuse("a trainer with tensor, context or sequence parallelism", "Use DDP or FSDP2 alone.")
    if "lomo" in str(args.optim).lower() or "layerwise" in str(args.optim).lower():
        raise refuse(f"optim={args.optim.value}", "It updates in the backward pass. Use another optimizer.")


class _Training:
    def __init__(self, trainer: Any, driver: Driver, patches: Patches) -> None:
        self._trainer, self._driver, self._patches = trainer, driver, patches
        self._pieces: list[Piece] = []
        self._passes_done = 0
        self._factor = 1.0
        self._is_updated = False
        args = trainer.args
        patches.set(args, "auto_find_batch_size", False)  # It would change the global batch.
        patches.set(args, "eval_on_start", args.eval_on_start and not driver.is_resumed)
        patches.wrap(trainer, "set_initial_training_values", self._count_steps)
        patches.wrap(trainer, "_run_epoch", self._run_epochs)

    def _count_steps(self, count: Callable[..., Any], args: Any, loader: Any, *more: Any) -> Any:
        """Has the trainer plan its steps and its schedule as it did on the run's first ranks."""
        self._feed = feed = self._driver.make_feed(
            loader, Reading(args.gradient_accumulation_steps, _set_epoch)
        )
        if feed.cutting.is_whole and feed.layout.accumulate == args.gradient_accumulation_steps:
            return count(args, loader, *more)
        self._patches.set(self._trainer, "get_total_train_batch_size", lambda _: feed.layout.global_size)
        args = copy.copy(args)
        args.gradient_accumulation_steps = feed.layout.accumulate
        return count(args, loader if feed.length is None else _Sized(loader, feed.length), *more)

    def _run_epochs(self, run_epoch: Callable[..., None], **given: Any) -> None:
        """Called for the first epoch, it runs them all, because a rollback may go back to an earlier one."""
        trainer, feed, driver = self._trainer, self._feed, self._driver
        self._run_epoch, self._given = run_epoch, given
        resumed_from, batches_done = given["resume_from_checkpoint"], given["steps_trained_in_current_epoch"]
        if resumed_from:
            trainer._load_rng_state(resumed_from)
        self._loop = LoopState(trainer, given["epoch"])
        # The epoch for which on_epoch_begin has run in this process, and on_epoch_end has not.
        self._begun_epoch: int | None = given["epoch"]
        feed.begin_epoch(given["epoch"], batches_done // trainer.args.gradient_accumulation_steps)
        target = Target(f"{trainer.state.max_steps} steps", trainer.state.max_steps)
        settings = {
            "transformers": importlib.metadata.version("transformers"),
            "trainer": type(trainer).__name__,
        }
        with Patches() as patches:
            self._wrap_steps(patches)
            driver.run(self._job(), target, trainer.state.global_step, settings, self._train)
        self._forget_lost_checkpoint()
        trainer.control.should_training_stop = True

    def _job(self) -> Job:
        trainer = self._trainer
        optimizer = trainer.optimizer
        while is_a(optimizer, "accelerate", "AcceleratedOptimizer"):
            optimizer = optimizer.optimizer
        parts = {"optimizer": Stepped(optimizer), "scheduler": trainer.lr_scheduler}
        if getattr(trainer.args, "sync_ref_model", False) and trainer.ref_model is not None:
            parts["reference"] = trainer.accelerator.unwrap_model(trainer.ref_model)
        return Job(
            model=trainer.model,
            wrapped=self._given["model"],
            device=trainer.args.device,
            optimizers=[optimizer],
            hyperparameters=settings_of([optimizer])
            | {"optimizer: weight_decay": trainer.args.weight_decay, "seed": _first_ranks_seed(trainer)}
            | {name: getattr(trainer.args, name) for name in _RECORDED},
            scaler=trainer.accelerator.scaler,
            parts=parts | {f"{ABOUT}-loop": Builtin(self._loop)},
            own_extras={f"{ABOUT}-totals": RunningTotals(trainer)},
        )

    def _wrap_steps(self, patches: Patches) -> None:
        trainer, handler = self._trainer, self._trainer.callback_handler
        patches.set(trainer.args, "gradient_accumulation_steps", trainer.args.gradient_accumulation_steps)
        patches.wrap(trainer, "get_batch_samples", self._get_batches)
        patches.wrap(trainer, "_get_num_items_in_batch", self._count_items)
        patches.wrap(trainer, "training_step", self._run_pass)
        patches.wrap(trainer.accelerator, "backward", self._backward)
        patches.wrap(trainer, "_clip_grad_norm", self._unless_skipped)
        patches.wrap(trainer, "_get_grad_norm", self._unless_skipped)
        patches.wrap(trainer.optimizer, "step", self._update)
        patches.wrap(handler, "on_step_end", self._after_update)
        patches.wrap(trainer, "_maybe_log_save_evaluate", self._run_tail)
        patches.wrap(handler, "on_prediction_step", self._after_evaluation_batch)
        patches.wrap(handler, "on_epoch_end", self._end_epoch)

    def _train(self, has_tail: bool) -> None:
        trainer, loop, feed = self._trainer, self._loop, self._feed
        self._is_updated = False
        trainer.args.gradient_accumulation_steps = feed.cutting.passes
        if not loop.is_epoch_over and self._begun_epoch != loop.epoch:
            self._driver.repeat_hooks(self._begin_epoch)
        if has_tail:
            self._log_save_evaluate()
        while True:
            if not loop.is_epoch_over:
                self._finish_epoch()
            if trainer.control.should_training_stop or loop.epoch + 1 >= trainer.state.num_train_epochs:
                return
            loop.epoch, loop.is_epoch_over = loop.epoch + 1, False
            with self._driver.long_tail():
                self._begin_epoch()
                feed.begin_epoch(loop.epoch)

    def _begin_epoch(self) -> None:
        trainer, self._begun_epoch = self._trainer, self._loop.epoch
        trainer.control = trainer.callback_handler.on_epoch_begin(
            trainer.args, trainer.state, trainer.control
        )

    def _finish_epoch(self) -> None:
        trainer, feed, control = self._trainer, self._feed, self._trainer.control
        steps_left = self._given["num_update_steps_per_epoch"] - feed.steps_done
        passes_left = steps_left * feed.cutting.passes
        if feed.length is not None:
            passes_left = feed.passes_in(feed.length) - feed.steps_done * feed.cutting.passes
        self._is_first_in_call = True
        with contextlib.suppress(_EpochOver):
            if steps_left > 0 and not (control.should_epoch_stop or control.should_training_stop):
                changed = {
                    "epoch": self._loop.epoch,
                    "train_dataloader": (),
                    "steps_in_epoch": passes_left,
                    "num_update_steps_per_epoch": steps_left,
                    "resume_from_checkpoint": None,
                }
                return self._run_epoch(**self._given | changed)
        trainer.control = trainer.callback_handler.on_epoch_end(trainer.args, trainer.state, trainer.control)
        self._log_save_evaluate()

    def _log_save_evaluate(self) -> None:
        trainer, loop, given = self._trainer, self._loop, self._given
        trainer._maybe_log_save_evaluate(
            trainer._tr_loss,
            loop.grad_norm,
            given["model"],
            given["trial"],
            loop.epoch,
            given["ignore_keys_for_eval"],
            given["start_time"],
            learning_rate=loop.learning_rate,
        )

    def _get_batches(self, get: Callable[..., Any], _batches: Any, _count: int, device: Any) -> Any:
        self._driver.begin_step()
        self._pieces, self._passes_done = list(self._feed.pieces()), 0
        is_first, self._is_first_in_call = self._is_first_in_call, False
        if not self._pieces and (self._feed.steps_done or not is_first):
            raise _EpochOver
        batches = [piece.batch for piece in self._pieces]
        batches, items = get(iter(batches), len(batches), device)
        self._items, self._is_counted = items, self._divides_by_items(items)
        return batches, items

    def _divides_by_items(self, items: Any) -> bool:
        """Whether each pass's loss is already its share of the step's, by the tokens that it has."""
        trainer = self._trainer
        if (is_scaled := getattr(trainer, "loss_is_scaled_for_ga", None)) is not None:
            return is_scaled
        return (
            trainer.model_accepts_loss_kwargs and items is not None
        ) or trainer.compute_loss_func is not None

    def _count_items(self, count: Callable[..., Any], batches: list[Any], device: Any) -> Any:
        if len(batches) != len(self._pieces):
            return count(batches, device)
        pairs = zip(batches, self._pieces, strict=True)
        batches = [batch if piece.portion else _without_labels(batch) for batch, piece in pairs]
        args, ranks = self._trainer.args, self._feed.layout.ranks
        if args.average_tokens_across_devices or ranks == self._trainer.accelerator.num_processes:
            return count(batches, device)
        # Each of the first ranks counted its own, and one of today's may have none. Their mean stands in.
        with Patches() as patches:
            patches.set(args, "average_tokens_across_devices", True)
            items = count(batches, device)
        return None if items is None else items / ranks

    def _factor_of(self, portion: float) -> float:
        """What gives a pass's loss the weight that its rows had on the run's first ranks."""
        trainer, feed, has_items = self._trainer, self._feed, self._items is not None
        world_size = trainer.accelerator.num_processes
        if feed.cutting.is_whole or (getattr(trainer, "loss_is_scaled_for_ga", None) and not has_items):
            return float(portion > 0)
        if not self._is_counted:
            return portion / feed.batches_in_step * len(self._pieces) * world_size
        if has_items and trainer.args.average_tokens_across_devices and _knows_ranks(trainer.compute_loss):
            return portion
        return portion * world_size / feed.layout.ranks

    def _run_pass(self, run: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        piece = self._pieces[self._passes_done]
        self._passes_done += 1
        if self._driver.is_skipped:
            return torch.zeros_like(self._trainer._tr_loss)
        self._driver.begin_pass()
        self._factor = self._factor_of(piece.portion)
        # Many models take the count and return a plain mean anyway, so part of a batch must weigh less.
        # For those that do divide by the count, a smaller one cancels that weight.
        if self._is_counted and self._items is not None and piece.portion not in (0, 1):
            arguments = tuple(each * piece.portion if each is self._items else each for each in arguments)
        loss = run(*arguments, **named)
        loss = loss if self._factor == 1 else loss * self._factor
        self._driver.workload.note_loss(loss)
        return loss

    def _backward(self, backward: Callable[..., None], loss: Any, **named: Any) -> None:
        backward(loss if self._factor == 1 else loss * self._factor, **named)

    def _unless_skipped(self, norm: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        return 0.0 if self._driver.is_skipped else norm(*arguments, **named)

    def _update(self, step: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        self._driver.workload.check_gradients(self._trainer.optimizer)
        self._driver.begin_update()
        return None if self._driver.is_skipped else step(*arguments, **named)

    def _after_update(
        self, notify: Callable[..., Any], args: Any, state: Any, *more: Any, **named: Any
    ) -> Any:
        feed, self._is_updated = self._feed, True
        length = feed.length or state.max_steps * feed.layout.accumulate
        state.epoch = self._loop.epoch + min(feed.steps_done * feed.layout.accumulate, length) / length
        return notify(args, state, *more, **named)

    def _run_tail(
        self, run: Callable[..., None], loss: Any, grad_norm: Any, *more: Any, **named: Any
    ) -> None:
        trainer, loop = self._trainer, self._loop
        if self._is_updated:
            self._is_updated, self._pieces = False, []
            loop.grad_norm, loop.learning_rate = grad_norm, named.get("learning_rate")
            self._driver.end_step()
        is_long = trainer.control.should_evaluate or trainer.control.should_save
        with self._driver.long_tail() if is_long else contextlib.nullcontext():
            run(loss, grad_norm, *more, **named)

    def _after_evaluation_batch(self, notify: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        control = notify(*arguments, **named)
        # A callback may evaluate on one rank alone, but not when the trainer itself has been told to.
        self._driver.on_evaluation_batch(all_ranks_call=self._trainer.control.should_evaluate)
        return control

    def _end_epoch(self, notify: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        # A run that has stopped inside an epoch goes on there if its target is raised.
        self._loop.is_epoch_over, self._begun_epoch = not self._trainer.control.should_training_stop, None
        with self._driver.long_tail():
            return notify(*arguments, **named)

    def _forget_lost_checkpoint(self) -> None:
        state = self._trainer.state
        if state.best_model_checkpoint and not os.path.isdir(state.best_model_checkpoint):
            if self._trainer.args.load_best_model_at_end:
                self._driver.warn(
                    f"the best checkpoint, {state.best_model_checkpoint}, is not on this node, so the "
                    "model keeps its last weights; put output_dir on a volume that outlives the nodes"
                )
            state.best_model_checkpoint = None


class _Sized:
    def __init__(self, loader: Any, length: int) -> None:
        self.dataset, self._length = getattr(loader, "dataset", None), length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return iter(())


def _set_epoch(loader: Any, epoch: int) -> None:
    inner = getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)
    for each in (loader, inner):
        if set_epoch := getattr(each, "set_epoch", None):
            set_epoch(epoch)


def _knows_ranks(compute_loss: Any) -> bool:
    code = getattr(inspect.unwrap(compute_loss), "__code__", None)
    return code is None or not _KNOWING_RANKS.isdisjoint(code.co_names)


def _without_labels(batch: Any) -> Any:
    labels = {name: batch[name] for name in ("labels", "shift_labels") if name in batch}
    ignored = {name: torch.full_like(each, -100) for name, each in labels.items() if torch.is_tensor(each)}
    return {**batch, **ignored}


def _first_ranks_seed(trainer: Any) -> int:
    """A script may give each rank a seed of its own."""
    return int(trainer.accelerator.gather(torch.tensor([trainer.args.seed], device=trainer.args.device))[0])
