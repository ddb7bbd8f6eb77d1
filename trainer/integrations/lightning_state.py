"""What a Lightning trainer keeps besides its model, its optimizers and its schedulers."""

from collections.abc import Mapping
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
    """What the module's on_save_checkpoint adds to a checkpoint, and the data module's state_dict."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        trainer, module = self._trainer, self._trainer.lightning_module
        state = {"data": trainer.datamodule.state_dict() if trainer.datamodule else {}, "module": {}}
        if _overrides(module, "on_save_checkpoint") and _overrides(module, "on_load_checkpoint"):
            checkpoint = self._frame()
            known = set(checkpoint)
            module.on_save_checkpoint(checkpoint)
            state["module"] = {name: value for name, value in checkpoint.items() if name not in known}
        return state

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if saved["data"] and self._trainer.datamodule:
            self._trainer.datamodule.load_state_dict(saved["data"])
        if saved["module"]:
            self._trainer.lightning_module.on_load_checkpoint(self._frame() | saved["module"])

    def _frame(self) -> dict[str, Any]:
        """The entries that such hooks commonly read."""
        trainer = self._trainer
        weights = trainer.lightning_module.state_dict()
        return {"epoch": trainer.current_epoch, "global_step": trainer.global_step, "state_dict": weights}


def _is_number(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 1


def _overrides(module: Any, name: str) -> bool:
    return not getattr(type(module), name).__module__.startswith(("lightning.", "pytorch_lightning."))
