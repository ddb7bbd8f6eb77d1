"""What a node reports to a new coordinator, so that its ranks can keep running under it."""

from collections.abc import Iterator

from ...storage.run.record import Peer
from ..net.protocol import Done, FromNode, Idle, Join, RankMessage
from ..net.traits import digest
from ..settings import Settings
from ..workers.node import Node
from .launches import Launches


class JoinReport:
    def __init__(self, settings: Settings, me: Peer, node: Node, launches: Launches) -> None:
        self.is_idle = False
        self.is_shut_out = False
        self._settings, self._me = settings, me
        self._node, self._launches = node, launches

    def messages(self) -> Iterator[FromNode]:
        ranks = [] if self._launches.is_halting else list(self._node.ranks.values())
        has_trained = any(rank.has_trained for rank in ranks)
        restart_together = any(
            rank.has_left_loop or (rank.hello and rank.hello.restart_together) for rank in ranks
        )
        yield Join(
            peer=self._me,
            ranks=self._settings.ranks,
            node_rank=self._settings.pool.node_rank,
            arguments_digest=digest(self._settings.command.arguments),
            is_shut_out=self.is_shut_out,
            is_replaced=self._settings.is_replaced,
            store_port=self._node.store[1],
            memory_port=self._node.memory.port,
            restarts=self._node.restarts,
            step=max((rank.progress.step - 1 for rank in ranks if rank.has_trained), default=0),
            has_ranks=bool(ranks),
            has_left_loop=any(rank.has_left_loop for rank in ranks),
            finished_loops=frozenset(rank.finished_loops for rank in ranks),
            can_go_on=bool(ranks)
            and not restart_together
            and (has_trained or all(rank.is_late for rank in ranks)),
        )
        if self.is_idle:
            yield Idle(self._node.store[1], self._node.memory.held)
        for rank in ranks:
            if self._launches.is_replacing(rank):
                continue
            if rank.failure:
                yield rank.failure
            elif rank.exit_code == 0:
                yield Done(rank.number, rank.progress.step)
            elif rank.is_active:
                yield from (
                    RankMessage(rank.number, message) for message in (rank.hello, rank.ready) if message
                )
