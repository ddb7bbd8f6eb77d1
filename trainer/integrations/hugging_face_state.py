"""What a transformers.Trainer keeps besides its model, its optimizer and its scheduler."""

from collections.abc import Mapping
from typing import Any

import torch

from ..common.kinds import is_a
from .plain_values import pack, unpack

# The other fields of TrainerState come from the script's arguments, or tell of the process.
_STATE = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
)
# The last is TRL's.
_COUNTERS = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step", "_total_train_tokens")


class LoopState:
    """It is alike on all ranks."""

    is_rewound = True

    def __init__(self, trainer: Any, epoch: int) -> None:
        self.epoch, self.is_epoch_over = epoch, False
        # What the last step has left to log.
        self.grad_norm: Any = None
        self.learning_rate: Any = None
        self._trainer = trainer
        self._packed_log: list[Any] = []
        self._log = b""

    def state_dict(self) -> dict[str, bytes]:
        trainer, state = self._trainer, self._trainer.state
        grad_norm = self.grad_norm.item() if isinstance(self.grad_norm, torch.Tensor) else self.grad_norm
        values = {
            "loop": (self.epoch, self.is_epoch_over, grad_norm, self.learning_rate, state.max_steps),
            "state": {name: getattr(state, name) for name in _STATE},
            "control": vars(trainer.control),
            "counters": {name: getattr(trainer, name) for name in _COUNTERS if hasattr(trainer, name)},
            "callbacks": {name: each.state()["attributes"] for name, each in self._callbacks().items()},
            "metrics": getattr(trainer, "_metrics", {}),
        }
        return {"values": pack(values), "log": self._pack_log(state.log_history)}

    def load_state_dict(self, saved: Mapping[str, bytes]) -> None:
        trainer, values = self._trainer, unpack(saved["values"])
        self.epoch, self.is_epoch_over, self.grad_norm, self.learning_rate, max_steps = values["loop"]
        vars(trainer.state).update(values["state"])
        vars(trainer.control).update(values["control"])
        vars(trainer).update(values["counters"])
        if trainer.state.max_steps != max_steps:
            trainer.control.should_training_stop = trainer.state.global_step >= trainer.state.max_steps
        for name, callback in self._callbacks().items():
            for key, value in values["callbacks"].get(name, {}).items():
                setattr(callback, key, value)
        for mode, metrics in values["metrics"].items():
            trainer._metrics[mode].clear()
            trainer._metrics[mode].update(metrics)
        self._log, self._packed_log = saved["log"], unpack(saved["log"])
        trainer.state.log_history[:] = map(unpack, self._packed_log)

    def _callbacks(self) -> dict[str, Any]:
        """Those that have state to export, as EarlyStoppingCallback has."""
        found: dict[str, Any] = {}
        for callback in self._trainer.callback_handler.callbacks:
            if is_a(callback, "transformers", "ExportableState"):
                kind = type(callback).__name__
                found[f"{kind} {sum(name.startswith(f'{kind} ') for name in found)}"] = callback
        return found

    def _pack_log(self, log: list[Any]) -> bytes:
        """The log only grows, so each entry is packed once."""
        if len(log) != len(self._packed_log) or not self._log:
            del self._packed_log[len(log) :]
            self._packed_log += map(pack, log[len(self._packed_log) :])
            self._log = pack(self._packed_log)
        return self._log


class RunningTotals:
    """This rank's sums since the last log entry."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, bytes]:
        return {"sums": pack((self._trainer._tr_loss.item(), self._trainer.current_flos))}

    def load_state_dict(self, saved: Mapping[str, bytes] | None) -> None:
        loss, flos = unpack(saved["sums"]) if saved else (0, 0)
        self._trainer.current_flos = float(flos)  # The ranks gather it, so its type must be the same on all.
        self._trainer._tr_loss.fill_(loss)
