"""Tracks an unchanged script's progress and weights through its optimizers' steps."""

import atexit
import itertools
import os
import sys
import time
import weakref
from typing import Any

from ...ops.ipc.drill_channel import DrillChannel, Stepped, drill_channel
from ...ops.ipc.rank_progress import Phase, RankProgress, ScriptState
from .after_import import after_import
from .optimizer_probe import probe

# The pause between two probes, as a multiple of the time that one takes.
_PAUSE_IN_PROBES = 100
# A probe waits for the GPU. All ranks use the same steps, so that they do not hold each other up in turn.
_GPU_PROBE_EVERY_STEPS = 10
# An optimizer that steps this often while the counted one does not has replaced it.
_STEPS_TO_TAKE_OVER = 20


def watch_optimizers(progress: RankProgress) -> None:
    watcher = ScriptWatcher(progress)

    def register(module: Any) -> None:
        handle = module.register_optimizer_step_post_hook(watcher.on_step)
        atexit.register(watcher.probe_all)

        def hide_from_compiler(dynamo: Any) -> None:
            # Or a script that compiles its optimizer's step would compile the probe with it.
            handle.remove()
            module.register_optimizer_step_post_hook(dynamo.disable(watcher.on_step))

        after_import("torch._dynamo", hide_from_compiler)

    # A rank that starts cold leaves it to the script to import torch.
    after_import("torch.optim.optimizer", register)


class _Tracked:
    """What is known of one optimizer.

    The optimizer owns it, as a step hook that does nothing. So it keeps no weights alive, and can still
    probe them at the moment when they are freed.
    """

    def __init__(self, watcher: "ScriptWatcher", number: int) -> None:
        self.watcher, self.number = watcher, number
        self.groups: list[dict[str, Any]] = []
        self.state: dict[Any, Any] = {}
        # Its steps in this process, and those since the counted optimizer had made `alone_since`.
        self.steps = self.steps_alone = self.alone_since = 0
        # Its steps with those that it was restored with.
        self.count = 0
        self.next_probe = 0.0
        self.is_on_gpu = self.has_changed = False

    def __call__(self, *_: Any) -> None:
        pass

    def __reduce__(self) -> tuple[Any, ...]:
        # For a subclass that copies or pickles its hooks: a stand-in that takes any arguments.
        return getattr, ("", "format")

    def __del__(self) -> None:
        if self.has_changed and not sys.is_finalizing():
            self.watcher.probe(self)


class ScriptWatcher:
    """Counts the steps of one optimizer, because a script may step several in each iteration."""

    def __init__(self, progress: RankProgress) -> None:
        self._progress, self._pid = progress, os.getpid()
        # By the optimizer's id(), because a subclass may not be hashable.
        self._tracked: weakref.WeakValueDictionary[int, _Tracked] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        # The id() and number of the counted optimizer, and the steps of those that it has replaced.
        self._counted: tuple[int, int] | None = None
        self._earlier_steps = 0
        self._step = self._steps_since_start = 0
        # The step after which each optimizer's weights were first seen with NaN, by its number.
        self._nan_steps: dict[int, int] = {}
        self._hashes: dict[str, int] = {}

    def on_step(self, optimizer: Any, *_: Any) -> None:
        if not self._is_watching:
            return
        tracked = self._tracked.get(id(optimizer)) or self._track(optimizer)
        # load_state_dict replaces the groups.
        groups = optimizer.param_groups
        is_loaded = not (tracked.groups and groups and tracked.groups[0] is groups[0])
        tracked.groups, tracked.state, tracked.has_changed = groups, optimizer.state, True
        tracked.steps, tracked.count = tracked.steps + 1, tracked.count + 1
        self._count(tracked, id(optimizer))
        is_due = not (tracked.is_on_gpu and tracked.steps % _GPU_PROBE_EVERY_STEPS)
        if is_loaded or (is_due and time.monotonic() >= tracked.next_probe):
            self.probe(tracked, is_loaded)
        self._show()
        self._progress.show(Phase.SCRIPT, self._steps_since_start + 1)
        if os.environ.get("RANK") == "0" and (drill := drill_channel()):
            _report_to_drill(drill, optimizer, tracked.number, self._hashes, self._progress)

    def probe(self, tracked: _Tracked, is_loaded: bool = False) -> None:
        if not self._is_watching:
            return
        started = time.thread_time()
        found = probe(tracked.groups, tracked.state)
        pause_s = (time.thread_time() - started) * _PAUSE_IN_PROBES * len(self._tracked)
        tracked.next_probe = time.monotonic() + pause_s
        if not found:
            return
        tracked.is_on_gpu, tracked.has_changed = found.is_on_gpu, False
        # Only a load lowers the count. A script may clear the state, and a float32 count stops at 2**24.
        if found.steps and (is_loaded or found.steps > tracked.count):
            tracked.count = found.steps
        if self._counted and self._counted[1] == tracked.number:
            self._step = self._step_of(tracked)
        if found.has_nan:
            self._nan_steps.setdefault(tracked.number, self._step)
        else:
            self._nan_steps.pop(tracked.number, None)
        self._show()

    def probe_all(self) -> None:
        for tracked in list(self._tracked.values()):
            if tracked.has_changed:
                self.probe(tracked)

    @property
    def _is_watching(self) -> bool:
        return self._progress.phase in (Phase.STARTING, Phase.SCRIPT) and os.getpid() == self._pid

    def _track(self, optimizer: Any) -> _Tracked:
        # A new optimizer may have a new model, so NaN in one that is gone no longer counts.
        living = {each.number for each in self._tracked.values()}
        for number in set(self._nan_steps) - living:
            self._nan_steps.pop(number, None)
        self._tracked[id(optimizer)] = tracked = _Tracked(self, next(self._numbers))
        optimizer.register_step_post_hook(tracked)
        return tracked

    def _count(self, tracked: _Tracked, key: int) -> None:
        if tracked.alone_since != self._steps_since_start:
            tracked.steps_alone, tracked.alone_since = 0, self._steps_since_start
        tracked.steps_alone += 1
        counted = self._counted and self._tracked.get(self._counted[0])
        if counted is not tracked and counted and tracked.steps_alone < _STEPS_TO_TAKE_OVER:
            return
        if self._counted != (key, tracked.number):
            self._counted = (key, tracked.number)
            self._earlier_steps = self._step + tracked.steps_alone - tracked.steps
        self._steps_since_start += tracked.steps_alone
        self._step = self._step_of(tracked)

    def _step_of(self, counted: _Tracked) -> int:
        """A restored count is taken to cover the optimizers before it too."""
        return counted.count if counted.count != counted.steps else self._earlier_steps + counted.steps

    def _show(self) -> None:
        self._progress.show_script(ScriptState(self._step, min(self._nan_steps.values(), default=None)))


def _report_to_drill(
    drill: DrillChannel, optimizer: Any, number: int, hashes: dict[str, int], progress: RankProgress
) -> None:
    from ...storage.checkpoint.hashes import hash_of

    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    for index, parameter in enumerate(parameters):
        hashes[f"parameter {index} {list(parameter.shape)} of optimizer {number}"] = hash_of(parameter)
    stepped = Stepped(hashes=hashes, world_size=int(os.environ["WORLD_SIZE"]), generation=str(os.getpid()))
    drill.show(stepped, progress.show_alive)
