"""Stands in for the fetcher of Lightning's training loop, and keeps Lightning's counts in step with it."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

from ..loaders.anatomy import Anatomy
from ..loaders.feed import LoaderFeed, Piece, Reading
from .driver import Driver
from .patches import Patches, refuse

KEEP_ACCUMULATION = "Set one accumulate_grad_batches for the whole run."


class Data:
    """Lightning plans in the batches of the run's first ranks. It then trains in today's passes."""

    feed: LoaderFeed

    def __init__(self, trainer: Any, driver: Driver, patches: Patches) -> None:
        self._trainer, self._driver, self._epochs = trainer, driver, trainer.fit_loop
        self._accumulate, self._limit = trainer.accumulate_grad_batches, trainer.limit_train_batches
        # What Lightning's counts are in: the passes that make a step.
        self.counted_in = self._accumulate
        # What to multiply the loss of this pass by.
        self.factor = 1.0
        self._pieces: Iterator[Piece] = iter(())
        self._passes_done = 0
        self._has_feed = self._is_fetcher_empty = False
        self._patches = patches
        patches.set(trainer, "accumulate_grad_batches", self._accumulate)
        patches.set(trainer, "limit_train_batches", self._limit)
        patches.wrap(self._epochs, "setup_data", self._set_up)
        patches.wrap(self._epochs, "_load_combined_loader_states", self._take_loader)

    @property
    def done(self) -> bool:
        return self.feed.is_at_end

    @property
    def loss_scale(self) -> float:
        """Lightning divides the loss by the full number of passes, in an epoch's short last step too."""
        return self.counted_in / max(self._passes_done, 1)

    def __next__(self) -> tuple[Any, int, int]:
        piece, feed = next(self._pieces), self.feed
        self._passes_done += 1
        passes = self._trainer.world_size * feed.cutting.passes
        self.factor = 1.0 if feed.cutting.is_whole else piece.portion / feed.layout.batches * passes
        self._driver.begin_pass()
        return piece.batch, 0, 0

    def require_accumulation(self, expected: int) -> None:
        if self._trainer.accumulate_grad_batches != expected:
            raise refuse("a trainer whose hooks change accumulate_grad_batches", KEEP_ACCUMULATION)

    def begin_step(self) -> None:
        self.require_accumulation(self.counted_in)
        self._pieces, self._passes_done = self.feed.pieces(), 0

    def begin_first_epoch(self) -> None:
        """Lightning has made one iterator with its loader. A later fit() makes another."""
        self.require_accumulation(self.counted_in)
        batches = self._epochs.epoch_loop
        steps_done = batches.batch_progress.current.ready // self.counted_in
        if self.feed.epoch != self._trainer.current_epoch or self._trainer.current_epoch or steps_done:
            self.feed.begin_epoch(self._trainer.current_epoch, steps_done)

    def begin_epoch(self) -> None:
        self.feed.begin_epoch(self._trainer.current_epoch)
        self.count_in_passes()

    def hand_back(self) -> None:
        """Lets Lightning's own fetcher read the loader."""
        if self._is_fetcher_empty:
            self._is_fetcher_empty = False
            iter(self._epochs._data_fetcher)

    @contextlib.contextmanager
    def reloading(self) -> Iterator[None]:
        """Has Lightning ask for the loader again, if the restored epoch may have another than the first."""
        if self._trainer.reload_dataloaders_every_n_epochs:
            self._epochs._last_train_dl_reload_epoch = -math.inf
        yield

    def count_in_passes(self) -> None:
        trainer, feed, progress = self._trainer, self.feed, self._epochs.epoch_loop.batch_progress
        was, passes = self.counted_in, feed.cutting.passes
        self.counted_in = trainer.accumulate_grad_batches = passes
        if feed.rounds is not None and feed.length is not None:
            self._epochs.max_batches = feed.passes_in(feed.rounds)
        if isinstance(self._limit, int):
            trainer.limit_train_batches = feed.passes_in(self._limit)
        if isinstance(self._validation_interval, int):
            trainer.val_check_batch = feed.passes_in(self._validation_interval)
        done = min(feed.steps_done * passes, self._epochs.max_batches)
        if was != passes or progress.current.ready != done:
            vars(progress.current).update(dict.fromkeys(vars(progress.current), done))
            vars(progress.total).update(
                {n: -(-count // was) * passes for n, count in vars(progress.total).items()}
            )

    def _set_up(self, set_up: Callable[[], None]) -> None:
        trainer, self._loaders = self._trainer, None
        try:
            set_up()
        finally:
            if self._loaders is not None:
                self._epochs._combined_loader._flattened = self._loaders
        if self._loaders is None:
            return
        self._is_fetcher_empty, self._validation_interval = True, trainer.val_check_batch
        # A resumed run goes on elsewhere, and would only start workers in vain.
        if not (self._driver.is_running or self._driver.is_resumed):
            self.feed.begin_epoch(trainer.current_epoch)

    def _take_loader(self, _load_states: Callable[[], None]) -> None:
        """Lightning has its loaders ready, and is about to iterate them. It gets empty ones for that."""
        trainer, combined = self._trainer, self._epochs._combined_loader
        self._loaders = loaders = combined.flattened
        is_single = combined.iterables is loaders[0]
        loader = loaders[0] if is_single else _Combined(combined)
        if self._has_feed:
            self.feed.use(loader)
        else:
            # Manual optimization steps in each batch, so a rank can make only one pass in a step.
            accumulate = self._accumulate if trainer.lightning_module.automatic_optimization else None
            self.feed = self._driver.make_feed(loader, Reading(accumulate, _set_epoch, looks_ahead=True))
        feed, limit, self._has_feed = self.feed, self._limit, True
        trainer.limit_train_batches = limit
        if not self._driver.is_running:
            self.counted_in = trainer.accumulate_grad_batches = feed.layout.accumulate
        if is_single:
            feed.limit = limit if isinstance(limit, int) else feed.length and int(feed.length * limit)
            combined.limits = [math.inf if feed.rounds is None else feed.rounds]
            # The loader itself is not read, so its state would be wrong in Lightning's own checkpoints.
            self._patches.set(combined, "_state_dicts", list)
            combined._flattened = [_empty(feed.length)]
        else:
            combined._flattened = [_empty(Anatomy(each, 1).length) for each in loaders]


class _Combined:
    """Several loaders, as one."""

    def __init__(self, combined: Any) -> None:
        self.loaders, self._combined = combined.flattened, combined
        self._length = _length_of(combined)

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, _, _ in self._combined)

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("one of the loaders has no length")
        return self._length


def _length_of(combined: Any) -> int | None:
    loaders = combined.flattened
    try:
        combined._flattened = [_empty(len(each)) for each in loaders]
        return len(iter(combined))
    except (TypeError, NotImplementedError):
        return None
    finally:
        combined._flattened, combined._iterator = loaders, None


def _empty(length: int | None) -> Any:
    """Only its length is ever used."""
    return iter([None]) if length is None else range(length)


def _set_epoch(loader: Any, epoch: int) -> None:
    for each in loader.loaders if isinstance(loader, _Combined) else [loader]:
        for owner in (each, getattr(each, "batch_sampler", None)):
            if set_epoch := getattr(getattr(owner, "sampler", None), "set_epoch", None):
                set_epoch(epoch)
