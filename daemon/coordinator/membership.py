"""The nodes that are connected to the coordinator, and which of them train."""

import socket
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ...ops.quantities import format_duration
from ..control.run_state import Ledger
from ..net.message_socket import HANG_UP_S, Line, hang_up
from ..net.protocol import FromNode, Join, Peers, ToNode
from ..settings import Settings
from . import placement as seating
from .members import Member


@dataclass(frozen=True)
class Gone:
    """A member is off the roster."""

    why: str


class Roster:
    def __init__(self, settings: Settings, ledger: Ledger, own_connection: socket.socket) -> None:
        self._settings, self._ledger = settings, ledger
        self._own_line = Line(own_connection, FromNode)
        # A line has no member from its knock until its Join, and again once that is dismissed.
        self._members: dict[Line, Member | None] = {self._own_line: None}
        self._peers_changed = False
        self._announced: list[Member] = []

    @property
    def lines(self) -> list[Line]:
        return list(self._members)

    @property
    def members(self) -> list[Member]:
        """The seated in their order, then the others as they came."""
        members = filter(None, self._members.values())
        return sorted(members, key=lambda member: (member.seat is None, member.seat or 0))

    @property
    def seated(self) -> list[Member]:
        return [member for member in self.members if member.is_seated]

    @property
    def usable(self) -> list[Member]:
        return [member for member in self.members if member.is_usable]

    @property
    def own(self) -> Member | None:
        return self._members.get(self._own_line)

    def add(self, connection: socket.socket) -> None:
        self._members[Line(connection, FromNode)] = None

    def choose_from(self, members: list[Member]) -> list[Member]:
        return [
            members[index] for index in seating.choose([each.size for each in members], self._settings.pool)
        ]

    def seat(self, members: list[Member], step: int) -> None:
        places = {member: place for place, member in enumerate(members)}
        for member in self.members:
            member.seat = places.get(member)
        self.journal_seats()
        if members != self._announced and self._settings.pool.max_nodes > 1:
            self._announced = members
            self._ledger.accountant.blame("resize", if_blameless=True)
            self._ledger.emit(
                "resized", step, nodes=len(members), world_size=sum(each.size for each in members)
            )

    def unseat(self, member: Member) -> None:
        member.seat = None
        self.journal_seats()

    def journal_seats(self) -> None:
        self._ledger.seat(tuple(member.peer for member in self.seated if not member.leaving))

    def news(self, now: float) -> Iterator[tuple[Member, FromNode | Gone]]:
        timeout_s = self._settings.timeouts.heartbeat_s
        for line in self.lines:
            for message in line.receive() if line in self._members else ():
                if isinstance(message, Join):
                    yield from self._enrol(line, message, now)
                if member := self._members.get(line):
                    yield member, message
            if line is self._own_line or line not in self._members:
                continue
            if not line.is_open:
                yield from self._remove(line, "closed its connection")
            elif line.silent_s > timeout_s:
                yield from self._remove(
                    line, f"was silent for {format_duration(timeout_s)} (--heartbeat-timeout)"
                )
        if self._peers_changed:
            self._peers_changed = False
            self.tell(self.members, Peers(tuple(member.peer for member in self.members)))

    def dismiss(self, member: Member, last: ToNode) -> None:
        """Its line stays until the node has read this and closed it."""
        member.send(last)
        self._members[member.line], self._peers_changed = None, True
        if not member.is_own:
            member.line.finish_sending()

    def find_cuts(self) -> list[Member]:
        """Marks the nodes that must sit out because two cannot connect, and returns those newly marked."""
        members, quiet_s = self.members, self._settings.timeouts.heartbeat_s / 2
        by_id = {member.peer.id: member for member in members if not member.is_shut_out}
        cuts = {(one, by_id[id]) for one in by_id.values() for id in one.pulse.unreachable if id in by_id}
        standing = {
            member: -1 if member.line.silent_s > quiet_s else int(member.is_seated) for member in members
        }
        cut_off = seating.cut_off(standing, cuts)
        newly = [member for member in members if member in cut_off and not member.is_cut_off]
        for member in members:
            member.is_cut_off = member in cut_off
        return newly

    def tell(self, members: Iterable[Member], message: ToNode) -> None:
        for member in members:
            member.send(message)

    def close(self, timeout_s: float = HANG_UP_S) -> None:
        self._own_line.close()
        hang_up(self.lines, timeout_s)

    def _enrol(self, line: Line, join: Join, now: float) -> Iterator[tuple[Member, Gone]]:
        for member in self.members:
            if member.peer.id == join.peer.id:
                yield from self._remove(member.line, "lost its connection")
        self._members[line] = Member(line, join, line is self._own_line, now)
        self._peers_changed = True

    def _remove(self, line: Line, why: str) -> Iterator[tuple[Member, Gone]]:
        line.close()
        if member := self._members.pop(line):
            self._peers_changed = True
            yield member, Gone(why)
