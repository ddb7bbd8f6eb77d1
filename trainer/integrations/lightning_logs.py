"""Keeps what a LightningModule has summed with self.log(..., on_epoch=True) since the epoch began."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any

from .patches import Patches
from .plain_values import pack, unpack


class LoggedNames:
    """What is logged, and how. Every rank needs it, because reducing a value may be a collective."""

    is_rewound = True

    def __init__(self, trainer: Any, patches: Patches) -> None:
        self._trainer, self._results = trainer, trainer.fit_loop.epoch_loop._results
        # Those that the module has not logged in this process.
        self._restored: set[str] = set()
        self._packed: tuple[int, bytes] = (-1, b"")
        patches.wrap(self._results, "log", self._log)

    def state_dict(self) -> bytes:
        if self._packed[0] != len(self._results):
            settings = {key: _settings_of(each) for key, each in self._results.items() if each.meta.on_epoch}
            self._packed = (len(self._results), pack(settings))
        return self._packed[1]

    def load_state_dict(self, saved: bytes) -> None:
        for key, (fields, is_synced, is_of_first_rank) in unpack(saved).items():
            if key not in self._results and (self._trainer.is_global_zero or not is_of_first_rank):
                self._results[key] = self._make(fields, is_synced, is_of_first_rank)
                self._restored.add(key)

    def _make(self, fields: dict[str, Any], is_synced: bool, is_of_first_rank: bool) -> Any:
        results, trainer = importlib.import_module(type(self._results).__module__), self._trainer
        meta = results._Metadata(**fields)
        meta.sync = results._Sync(trainer.strategy.reduce, is_synced, is_of_first_rank)
        metric = results._ResultMetric(meta, not meta.metric_attribute).to(trainer.strategy.root_device)
        if meta.metric_attribute:
            metric.value = trainer.lightning_module.get_submodule(meta.metric_attribute)
        metric._update_count = 1
        return metric

    def _log(self, log: Callable[..., None], fx: str, name: str, *arguments: Any, **named: Any) -> None:
        """Lightning refuses other settings than a name first had, and a resize may change them."""
        if (key := f"{fx}.{name}") not in self._restored:
            return log(fx, name, *arguments, **named)
        self._restored.remove(key)
        earlier = self._results.pop(key)
        log(fx, name, *arguments, **named)
        now = self._results[key]
        if now.is_tensor and earlier.is_tensor:
            is_extreme = now.meta.is_max_reduction or now.meta.is_min_reduction
            now.value = (
                now.meta.reduce_fx(earlier.value, now.value) if is_extreme else earlier.value + now.value
            )
            if now.meta.is_mean_reduction:
                now.cumulated_batch_size = earlier.cumulated_batch_size + now.cumulated_batch_size


class LoggedSums:
    """This rank's sums. A torchmetrics object is a module, and is saved with the model."""

    def __init__(self, trainer: Any) -> None:
        self._results = trainer.fit_loop.epoch_loop._results

    def state_dict(self) -> dict[str, bytes]:
        sums = {
            key: (each.value, getattr(each, "cumulated_batch_size", 0), each.has_reset)
            for key, each in self._summed().items()
        }
        return {"sums": pack(sums)}

    def load_state_dict(self, saved: Mapping[str, bytes] | None) -> None:
        sums = unpack(saved["sums"]) if saved else {}
        for key, metric in self._summed().items():
            metric.reset()
            # A rank that a resize has added takes part in reducing, with nothing summed.
            metric.has_reset, metric._update_count = bool(saved), 1
            if key in sums:
                value, count, metric.has_reset = sums[key]
                metric.value = metric.value.new_tensor(value)
                if metric.meta.is_mean_reduction:
                    metric.cumulated_batch_size = metric.cumulated_batch_size.new_tensor(count)

    def _summed(self) -> dict[str, Any]:
        return {key: each for key, each in self._results.items() if each.is_tensor and each.meta.on_epoch}


def _settings_of(metric: Any) -> tuple[dict[str, Any], bool, bool]:
    meta = metric.meta
    fields = {name: value for name, value in vars(meta).items() if name != "_sync"}
    return fields | {"reduce_fx": meta.reduce_fx.__name__}, meta.sync.should, meta.sync.rank_zero_only
