"""Counters in shared memory, through which the agent reads a rank's progress even if the rank is stuck."""

import mmap
import os
from enum import IntEnum

from msgspec import Struct


class Phase(IntEnum):
    STARTING = 0
    # A script without a Trainer or a Guard. Its optimizer's steps count as progress.
    SCRIPT = 1
    AWAITING_PLAN = 2
    RESTORING = 3
    # The first micro-batch of a size, which may start loader workers and compile.
    WARMING_UP = 4
    LOADING = 5
    COMPUTING = 6
    EXCHANGING = 7
    UPDATING = 8
    SAVING = 9
    LOOP_BODY = 10
    PAUSED = 11
    AFTER_LOOP = 12
    AWAITING_PEERS = 13
    # The rank left its loop by an exception, so its peers are still in theirs.
    LEFT_LOOP = 14
    VALIDATING = 15
    # A framework's own work between two steps: evaluation, its checkpoint, and the hooks around an epoch.
    EVALUATING = 16

    @property
    def activity(self) -> str:
        """A phrase for messages, to follow the word "while"."""
        spelled_out = {
            Phase.SCRIPT: "running its script",
            Phase.AWAITING_PLAN: "waiting for the next generation",
            Phase.LOADING: "loading data",
            Phase.EXCHANGING: "exchanging gradients",
            Phase.LOOP_BODY: "in the loop's body",
            Phase.AFTER_LOOP: "in the code after the loop",
            Phase.LEFT_LOOP: "handling an exception from its loop",
            Phase.AWAITING_PEERS: "waiting for its peers",
            Phase.EVALUATING: "evaluating or saving in its framework",
        }
        return spelled_out.get(self, self.name.lower().replace("_", " "))


class ScriptState(Struct, frozen=True):
    """What the optimizers of a script without a Trainer or a Guard show."""

    # Finished updates, with those of earlier starts if the optimizer has counted them. 0 before the first.
    step: int = 0
    # The step after which NaN was first seen in the weights. None if they hold none.
    nan_step: int | None = None

    @classmethod
    def of_all(cls, states: list["ScriptState"]) -> "ScriptState":
        nan_steps = [each.nan_step for each in states if each.nan_step is not None]
        return cls(min((each.step for each in states), default=0), min(nan_steps, default=None))


_TICKS, _MOVES, _PHASE, _STEP, _SIGNAL, _IS_WARM, _SCRIPT_STEP, _NAN_STEP, _LEFT_IN = range(9)
_SIZE_BYTES = 72


class RankProgress:
    def __init__(self, fd: int | None = None) -> None:
        if fd is not None:
            os.ftruncate(fd, _SIZE_BYTES)
        self._words = memoryview(mmap.mmap(-1 if fd is None else fd, _SIZE_BYTES)).cast("q")

    def show(self, phase: Phase, step: int | None = None) -> None:
        words = self._words
        words[_PHASE] = phase
        if step is not None:
            words[_STEP] = step
        words[_MOVES] += 1
        words[_TICKS] += 1

    def show_left_loop(self) -> None:
        """By an exception. The agent learns of that only later, and needs to know where it struck."""
        self._words[_LEFT_IN] = self.last_loop_phase
        self.show(Phase.LEFT_LOOP)

    def show_alive(self) -> None:
        """Shows that this rank is waiting for others, and not hung. It adds to `ticks`, but not `moves`."""
        self._words[_TICKS] += 1

    def show_warm(self) -> None:
        """Call it after a step that this rank computed in. By then its peers have warmed up too."""
        self._words[_IS_WARM] = 1

    def show_signal(self, number: int) -> None:
        self._words[_SIGNAL] = number

    def show_script(self, state: ScriptState) -> None:
        self._words[_NAN_STEP], self._words[_SCRIPT_STEP] = state.nan_step or 0, state.step

    @property
    def script(self) -> ScriptState:
        return ScriptState(self._words[_SCRIPT_STEP], self._words[_NAN_STEP] or None)

    @property
    def ticks(self) -> int:
        return self._words[_TICKS]

    @property
    def moves(self) -> int:
        return self._words[_MOVES]

    @property
    def phase(self) -> Phase:
        return Phase(self._words[_PHASE])

    @property
    def last_loop_phase(self) -> Phase:
        return Phase(self._words[_LEFT_IN]) if self.phase is Phase.LEFT_LOOP else self.phase

    @property
    def step(self) -> int:
        """The step that the rank is working on."""
        return self._words[_STEP]

    @property
    def signal(self) -> int:
        return self._words[_SIGNAL]

    @property
    def is_warm(self) -> bool:
        return bool(self._words[_IS_WARM])
