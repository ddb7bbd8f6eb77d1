"""A Trainer's part in `outlast drill`."""

from ...ops.ipc.drill_channel import DrillChannel, Stepped
from ...ops.ipc.messages import Hello, Plan
from ...ops.ipc.rank_progress import RankProgress
from ...storage.checkpoint.hashes import hash_of, sketch_of
from ..state.state import State


class DrillReporter:
    def __init__(
        self, drill_channel: DrillChannel, hello: Hello, state: State, progress: RankProgress
    ) -> None:
        self._drill_channel, self._hello, self._state, self._progress = drill_channel, hello, state, progress
        drill_channel.arrive()

    def show(self, plan: Plan, step: int, loss: float | None) -> bool:
        """True if the drill wants the next loss to be NaN."""
        hello, tensors = self._hello, self._state.encode()[1]
        is_exact = hello.is_exact and not hello.is_bound
        stepped = Stepped(
            hashes={name: hash_of(tensor) for name, tensor in tensors.items()},
            sketches={} if is_exact else {name: sketch_of(tensor) for name, tensor in tensors.items()},
            is_bound=hello.is_bound,
            world_size=plan.world_size,
            generation=f"{plan.term}/{plan.generation}",
            step=step,
            total_steps=self._hello.total_steps,
            loss=loss,
            lockstep=self._hello.lockstep,
        )
        return self._drill_channel.show(stepped, self._progress.show_alive).inject_nan
