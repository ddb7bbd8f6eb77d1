"""Reports each step of a Trainer or a Guard to `outlast drill`."""

import os
import time

from ...ops import system
from ...ops.ipc.drill_channel import HOLD_VARIABLE, DrillChannel, Stepped
from ...ops.ipc.messages import Hello, Plan
from ...ops.ipc.rank_progress import RankProgress
from ...storage.checkpoint.hashes import hash_of, sketch_of
from ..distributed.strategy import Strategy
from ..state.state import State

_HOLD_POLL_S = 0.2


class DrillReporter:
    def __init__(
        self, channel: DrillChannel, hello: Hello, strategy: Strategy, state: State, progress: RankProgress
    ) -> None:
        self._channel, self._hello, self._strategy = channel, hello, strategy
        self._state, self._progress = state, progress
        channel.arrive()
        if not strategy.can_abandon_step:
            system.start_thread(self._show_alive_while_held)

    def show(self, plan: Plan, step: int, loss: float | None) -> bool:
        """True if the drill wants the next loss to be NaN."""
        tensors, is_exact = self._state.encode()[1], self._strategy.is_resize_exact
        tensors |= self._state.encode_own(0)[1] if self._state.is_divided else {}
        stepped = Stepped(
            hashes={name: hash_of(tensor) for name, tensor in tensors.items()},
            sketches={} if is_exact else {name: sketch_of(tensor) for name, tensor in tensors.items()},
            can_resize=self._strategy.can_start_alone,
            world_size=plan.world_size,
            generation=f"{plan.term}/{plan.generation}",
            step=step,
            total_steps=self._hello.total_steps,
            loss=loss,
            restart_together=self._hello.restart_together,
        )
        return self._channel.show(stepped, self._progress.show_alive).inject_nan

    def _show_alive_while_held(self) -> None:
        """The drill holds only rank 0. The others then wait in torch's collectives, and would look hung."""
        while True:
            time.sleep(_HOLD_POLL_S)
            if os.path.exists(os.environ[HOLD_VARIABLE]):
                self._progress.show_alive()
