"""A node and its ranks, as the coordinator sees them."""

from dataclasses import dataclass
from enum import Enum, auto

from ...ops.ipc.messages import ToRank
from ..net.message_socket import Line
from ..net.protocol import Join, Leaving, Pulse, Tell, ToNode


class Stage(Enum):
    HALTING = auto()
    IDLE = auto()
    RUNNING = auto()


@dataclass(eq=False)
class RemoteRank:
    """One process. Its replacement is another of these."""

    member: "Member"
    number: int
    is_done: bool = False
    has_failed: bool = False

    @property
    def is_alive(self) -> bool:
        return not (self.is_done or self.has_failed)

    def send(self, message: ToRank) -> None:
        self.member.send(Tell(self.number, message))


class Member:
    def __init__(self, line: Line, join: Join, is_own: bool, now: float) -> None:
        self.line, self.join, self.peer = line, join, join.peer
        # The coordinator's own node.
        self.is_own = is_own
        self.joined_at = now
        self.stage = Stage.HALTING
        self.ranks: list[RemoteRank] = []
        self.store_port = join.store_port
        # Its place among the nodes that train. None for a spare, and for a node that is starting up.
        self.seat: int | None = None
        self.leaving: Leaving | None = None
        self.patient_until = 0.0
        self.is_shut_out = join.is_shut_out
        self.is_cut_off = False
        self.is_known_as_spare = False
        self.failed_starts = 0
        self.pulse = Pulse()
        if join.has_ranks:
            self.run()

    @property
    def name(self) -> str:
        return self.peer.name

    @property
    def size(self) -> int:
        return self.join.ranks

    @property
    def store(self) -> tuple[str, int]:
        return self.peer.host, self.store_port

    @property
    def is_seated(self) -> bool:
        return self.seat is not None

    @property
    def is_usable(self) -> bool:
        return not (self.leaving or self.is_shut_out or self.is_cut_off)

    @property
    def is_done(self) -> bool:
        return bool(self.ranks) and all(rank.is_done for rank in self.ranks)

    def run(self) -> None:
        self.stage, self.ranks = Stage.RUNNING, [RemoteRank(self, number) for number in range(self.size)]

    def send(self, message: ToNode) -> None:
        self.line.send(message)
