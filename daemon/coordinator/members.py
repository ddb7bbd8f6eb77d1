"""A node and its ranks, as the coordinator sees them."""

from dataclasses import dataclass
from enum import Enum, auto

from ..control.effects import RankId
from ..net.message_socket import MessageSocket
from ..net.protocol import Join, Leaving, NodeStatus, ToNode


class NodeState(Enum):
    HALTING = auto()
    IDLE = auto()
    RUNNING = auto()


@dataclass(eq=False)
class RemoteRank(RankId["Member"]):
    is_done: bool = False
    has_failed: bool = False

    @property
    def is_alive(self) -> bool:
        return not (self.is_done or self.has_failed)


class Member:
    def __init__(
        self, channel: MessageSocket, join: Join, is_own: bool, shares_storage: bool, now: float
    ) -> None:
        self.channel, self.join, self.peer = channel, join, join.peer
        # The coordinator's own node.
        self.is_own = is_own
        self.shares_storage = shares_storage
        self.joined_at = now
        self.state = NodeState.HALTING
        self.ranks: list[RemoteRank] = []
        self.store_port = join.store_port
        # Its index among the active nodes. None for a spare, and for a node that is starting up.
        self.place: int | None = None
        self.leaving: Leaving | None = None
        self.waits_until = 0.0
        self.is_shut_out = join.is_shut_out
        self.is_cut_off = False
        self.is_known_as_spare = False
        self.has_run = self.has_trained = False
        self.failed_starts = 0
        self.status = NodeStatus()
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
    def memory(self) -> tuple[str, int]:
        return self.peer.host, self.join.memory_port

    @property
    def heard_at(self) -> float:
        return max(self.joined_at, self.channel.polled_at - self.channel.silent_s)

    @property
    def is_active(self) -> bool:
        return self.place is not None

    @property
    def is_usable(self) -> bool:
        return not (self.leaving or self.is_shut_out or self.is_cut_off)

    @property
    def is_done(self) -> bool:
        return bool(self.ranks) and all(rank.is_done for rank in self.ranks)

    def run(self) -> None:
        self.state, self.ranks = NodeState.RUNNING, [RemoteRank(self, number) for number in range(self.size)]
        self.has_run = True

    def send(self, message: ToNode) -> None:
        self.channel.send(message)
