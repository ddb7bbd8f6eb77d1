"""Under `outlast drill`, the main rank reports its state after each step, and waits for a `Resume`."""

import functools
import os
import socket
from collections.abc import Callable

from msgspec import Struct

from .framing import Unframer, frame

DRILL_VARIABLE = "_OUTLAST_DRILL"
# Names a file that exists while the drill holds the job.
HOLD_VARIABLE = "_OUTLAST_DRILL_HOLD"


class Arrived(Struct, frozen=True, tag=True):
    """A rank has entered a Trainer's loop."""

    pid: int


class Stepped(Struct, frozen=True, tag=True, kw_only=True):
    hashes: dict[str, int]
    world_size: int
    # Changes with each recovery.
    generation: str
    # The remaining fields are set only by a Trainer or a Guard.
    step: int | None = None
    total_steps: int = 0
    loss: float | None = None
    restart_together: bool = False
    can_resize: bool = True
    # For results that need not be bit-exact: each tensor's norm, and its projections on fixed directions.
    sketches: dict[str, tuple[float, ...]] = {}


class Resume(Struct, frozen=True):
    inject_nan: bool = False


class DrillChannel:
    def __init__(self, address: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(f"\0{address}")
        self._unframer = Unframer(Resume)

    def arrive(self) -> None:
        self._socket.sendall(frame(Arrived(os.getpid())))

    def show(self, stepped: Stepped, while_waiting: Callable[[], None]) -> Resume:
        self._socket.settimeout(None)
        self._socket.sendall(frame(stepped))
        self._socket.settimeout(0.1)
        while True:
            try:
                data = self._socket.recv(1024)
            except TimeoutError:
                while_waiting()
                continue
            if not data:
                raise SystemExit("the drill has gone")
            for resume in self._unframer.feed(data):
                return resume


@functools.cache
def drill_channel() -> DrillChannel | None:
    address = os.environ.get(DRILL_VARIABLE)
    return DrillChannel(address) if address else None
