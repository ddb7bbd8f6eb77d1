"""What an agent remembers of one rank, so that it can tell a new coordinator."""

from ...ops.ipc.messages import FromRank, Hello, Plan, Ready, ToRank
from ..net.protocol import End, Failed


class TrackedRank:
    def __init__(self, number: int, in_world: int, slot_fd: int, is_late: bool) -> None:
        # Its number on this node never changes. Its rank in the world can, with each generation.
        self.number, self.in_world, self.slot_fd = number, in_world, slot_fd
        # It was started without its peers.
        self.is_late = is_late
        self.exit_code: int | None = None
        # Its failure has been reported, or it was told to go, so its exit is not reported.
        self.is_exit_expected = False
        # The loop that it is in, what it waits for a plan with, and how it failed.
        self.hello: Hello | None = None
        self.ready: Ready | None = None
        self.failure: Failed | End | None = None
        self.has_trained = self.has_left_loop = False

    @property
    def is_active(self) -> bool:
        return self.exit_code is None and not self.is_exit_expected

    def remember(self, message: FromRank | ToRank) -> None:
        if isinstance(message, Hello):
            self.hello = message
        elif isinstance(message, Ready):
            self.ready = message
        elif isinstance(message, Plan):
            self.ready = None
            if message.action in ("finish", "exit"):
                self.hello, self.has_left_loop = None, True
            else:
                self.in_world, self.has_trained = message.rank, True
