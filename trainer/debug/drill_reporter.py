"""A Trainer's part in `outlast drill`."""

from ...ops.ipc.drill_channel import Stepped, Witness
from ...ops.ipc.messages import Hello, Plan
from ...ops.ipc.rank_progress import Beacon
from ...storage.checkpoint.hashes import hash_of, sketch_of
from ..state.state import State


class Drilled:
    def __init__(self, witness: Witness, hello: Hello, state: State, beacon: Beacon) -> None:
        self._witness, self._hello, self._state, self._beacon = witness, hello, state, beacon
        witness.arrive()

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
        return self._witness.show(stepped, self._beacon.show_alive).spoil_next_step
