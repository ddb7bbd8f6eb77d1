"""What an agent remembers of one rank, so that it can report it to a new coordinator."""

from ...ops.ipc.messages import FromRank, Hello, Plan, Ready, ToRank
from ..net.protocol import End, Failed


class TrackedRank:
    def __init__(self, number: int, in_world: int, slot_fd: int, is_late: bool) -> None:
        # `number` is the local rank. `in_world` is the global rank, which can change with each generation.
        self.number, self.in_world, self.slot_fd = number, in_world, slot_fd
        # The rank was started after its peers, and not together with them.
        self.is_late = is_late
        self.exit_code: int | None = None
        # The rank's failure has been reported, or it was told to exit, so its exit is not reported.
        self.is_exit_expected = False
        # The Hello of its current loop, its Ready while it waits for a plan, and its reported failure.
        self.hello: Hello | None = None
        self.ready: Ready | None = None
        self.failure: Failed | End | None = None
        self.has_trained = self.has_left_loop = self.has_salvaged = False
        self.finished_loops = 0

    @property
    def is_active(self) -> bool:
        return self.exit_code is None and not self.is_exit_expected

    def remember(self, message: FromRank | ToRank) -> None:
        if isinstance(message, Hello):
            self.hello, self.has_salvaged = message, False
        elif isinstance(message, Ready):
            self.ready = message
        elif isinstance(message, Plan):
            self.ready = None
            if message.action == "finish" and self.hello:
                self.finished_loops = self.hello.loop + 1
            if message.action in ("finish", "exit"):
                self.hello, self.has_left_loop = None, True
            else:
                self.in_world, self.has_trained = message.rank, True
