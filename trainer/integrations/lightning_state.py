"""What a Lightning trainer keeps besides its model, its optimizers and its schedulers."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .lightning_data import Data
from .plain_values import pack, unpack


class LoopState:
    """The counters. They are alike on all ranks."""

    is_rewound = True

    def __init__(self, trainer: Any, data: Data) -> None:
        self.is_epoch_over = False
        self._trainer, self._data = trainer, data
        epochs, batches = trainer.fit_loop, trainer.fit_loop.epoch_loop
        optimizer = batches.automatic_optimization.optim_progress.optimizer
        progresses = {
            "epochs": epochs.epoch_progress,
            "batches": batches.batch_progress,
            "schedulers": batches.scheduler_progress,
            "updates": optimizer.step,
            "zeroings": optimizer.zero_grad,
            "manual updates": batches.manual_optimization.optim_step_progress,
            "validation": batches.val_loop.batch_progress,
        }
        self._trackers = {
            f"{name}, {span}": vars(getattr(progress, span))
            for name, progress in progresses.items()
            for span in ("total", "current")
        }
        self._fields = {
            "is_epoch_over": self,
            "counted_in": data,
            "should_stop": trainer,
            "is_last_batch": batches.batch_progress,
            "_batches_that_stepped": batches,
            "_last_train_dl_reload_epoch": epochs,
            "_first_loop_iter": trainer._logger_connector,
        }

    def state_dict(self) -> bytes:
        return pack((self._trackers, {name: getattr(owner, name) for name, owner in self._fields.items()}))

    def load_state_dict(self, saved: bytes) -> None:
        trackers, fields = unpack(saved)
        for name, tracker in self._trackers.items():
            tracker.update(trackers[name])
        for name, owner in self._fields.items():
            setattr(owner, name, fields[name])


class CallbackStates:
    """The callbacks' state_dicts, and the logged values that they monitor."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        states = {each.state_key: state for each in trainer.callbacks if (state := each.state_dict())}
        # Unlike trainer.callback_metrics, this computes nothing, and so runs no collective.
        metrics = trainer._logger_connector._callback_metrics
        return {
            "states": states,
            "metrics": pack(
                {name: (each.item(), str(each.dtype)) for name, each in metrics.items() if _is_number(each)}
            ),
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        trainer, device = self._trainer, self._trainer.strategy.root_device
        for callback in trainer.callbacks:
            if not (state := saved["states"].get(callback.state_key)):
                continue
            # A new process has chosen a new version_N folder, and would disown the best checkpoint.
            if "dirpath" in state and hasattr(callback, "best_k_models"):
                callback.dirpath = state["dirpath"]
            callback.load_state_dict(state)
        metrics = trainer._logger_connector._callback_metrics
        metrics.clear()
        for name, (value, dtype) in unpack(saved["metrics"]).items():
            metrics[name] = torch.tensor(
                value, dtype=getattr(torch, dtype.removeprefix("torch.")), device=device
            )


class HookState:
    """What on_save_checkpoint of the module or of a callback adds, and the data module's state_dict."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, module = trainer, trainer.lightning_module
        owners = {"module": (module, ())}
        owners |= {f"callback {each.state_key}": (each, (trainer, module)) for each in trainer.callbacks}
        # Each owner of both hooks, with the arguments that come before the checkpoint.
        self._owners: dict[str, tuple[Any, tuple[Any, ...]]] = {
            name: (owner, arguments)
            for name, (owner, arguments) in owners.items()
            if _overrides(owner, "on_save_checkpoint") and _overrides(owner, "on_load_checkpoint")
        }

    def state_dict(self) -> dict[str, Any]:
        data = self._trainer.datamodule
        state = {"data": data.state_dict() if data else {}}
        for name, (owner, arguments) in self._owners.items():
            checkpoint = self._frame()
            known = set(checkpoint)
            with _warning_of_missing_entry(owner):
                owner.on_save_checkpoint(*arguments, checkpoint)
            state[name] = {key: value for key, value in checkpoint.items() if key not in known}
        return state

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if saved["data"] and self._trainer.datamodule:
            self._trainer.datamodule.load_state_dict(saved["data"])
        for name, (owner, arguments) in self._owners.items():
            if saved.get(name):
                with _warning_of_missing_entry(owner):
                    owner.on_load_checkpoint(*arguments, self._frame() | saved[name])

    def _frame(self) -> dict[str, Any]:
        """The entries that such hooks commonly read. The optimizers are saved apart, so they are left out."""
        trainer, module = self._trainer, self._trainer.lightning_module
        return {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "state_dict": module.state_dict(),
            "hyper_parameters": dict(module.hparams),
            "callbacks": {},
            "optimizer_states": [],
            "lr_schedulers": [],
        }


@contextlib.contextmanager
def _warning_of_missing_entry(owner: Any) -> Iterator[None]:
    try:
        yield
    except LookupError as error:
        warnings.warn(
            f"a checkpoint hook of {type(owner).__name__} reads an entry that Outlast does not give it "
            f"({error!r}), so what the hook keeps may not come back after a fault",
            stacklevel=1,
        )


def _is_number(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 1


def _overrides(owner: Any, name: str) -> bool:
    return not getattr(type(owner), name).__module__.startswith(("lightning.", "pytorch_lightning."))
