"""The nodes that are connected to the coordinator, and which of them train."""

import itertools
import socket
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from ...ops.ipc.framing import frame
from ...ops.quantities import format_duration
from ..control.run_state import RunState
from ..net.message_socket import CLOSE_TIMEOUT_S, MessageSocket, close_gracefully
from ..net.protocol import FromNode, Join, Peers, Successors, ToNode
from ..settings import MAX_COUNTED_GAP_S, Settings
from . import placement
from .members import Member
from .storage_check import StorageCheck
from .world_sizes import WorldSizes

_SUCCESSORS = 3


@dataclass(frozen=True)
class Gone:
    """A member has been removed, because its connection closed, timed out or was replaced."""

    why: str


class Membership:
    def __init__(
        self, settings: Settings, run_state: RunState, own_connection: socket.socket, wake: Callable[[], None]
    ) -> None:
        self._settings, self._run_state, run = settings, run_state, run_state.run
        # At a fixed address, nodes with folders of their own may train too, so the journal proves nothing.
        known = () if settings.pool.endpoint else run.earlier.nodes
        self._storage_check = StorageCheck(run.store, known, settings.timeouts.response_s, wake)
        self._own_channel = MessageSocket(own_connection, FromNode)
        # A connection maps to None until its Join is handled, and again after its member is dismissed.
        self._members: dict[MessageSocket, Member | None] = {self._own_channel: None}
        self.world_sizes = WorldSizes(run_state)
        # `members`, until a node comes, goes or changes its place.
        self._sorted: list[Member] | None = None
        self._peers_changed = False
        self._announced: list[Member] = []
        self._successors: Successors | None = None

    @property
    def channels(self) -> list[MessageSocket]:
        return [*self._members, *self._storage_check.channels]

    @property
    def members(self) -> list[Member]:
        """The active members in placement order, then the others in order of arrival."""
        if self._sorted is None:
            members = filter(None, self._members.values())
            self._sorted = sorted(members, key=lambda member: (member.place is None, member.place or 0))
        return self._sorted.copy()

    @property
    def active(self) -> list[Member]:
        return [member for member in self.members if member.is_active]

    @property
    def usable(self) -> list[Member]:
        return [member for member in self.members if member.is_usable]

    @property
    def surely_usable(self) -> list[Member]:
        """Without those that have been silent since the last node joined, which may be their replacement."""
        last_join = max((member.joined_at for member in self.members), default=0)
        return [member for member in self.usable if member.heard_at >= last_join]

    @property
    def own(self) -> Member | None:
        return self._members.get(self._own_channel)

    def add(self, connection: socket.socket) -> None:
        self._storage_check.add(connection)

    def choose_from(self, members: list[Member]) -> list[Member]:
        chosen = placement.choose([each.size for each in members], self._settings.pool, self.world_sizes.rule)
        return [members[index] for index in chosen]

    def place(self, members: list[Member], step: int) -> None:
        places = {member: place for place, member in enumerate(members)}
        for member in self.members:
            self.set_place(member, places.get(member))
        self.record_placement()
        if members != self._announced and self._settings.pool.max_nodes > 1:
            self._announced = members
            self._run_state.goodput.pause_for("resize")
            self._run_state.emit(
                "resized", step, nodes=len(members), world_size=sum(each.size for each in members)
            )

    def set_place(self, member: Member, place: int | None) -> None:
        member.place, self._sorted = place, None

    def deactivate(self, member: Member) -> None:
        self.set_place(member, None)
        self.record_placement()

    def record_placement(self) -> None:
        self._run_state.set_nodes(tuple(member.peer for member in self.active if not member.leaving))

    def receive(self, now: float) -> Iterator[tuple[Member, FromNode | Gone]]:
        timeout_s = self._settings.timeouts.heartbeat_s
        # A pause of the whole machine or its network stack must not count as a node's silence.
        max_gap_s = min(MAX_COUNTED_GAP_S, timeout_s / 2)
        arrivals = {arrival.channel: arrival for arrival in self._storage_check.poll()}
        self._members |= dict.fromkeys(arrivals)
        for channel in list(self._members):
            arrival = arrivals.get(channel)
            held_back = arrival.messages if arrival else ()
            for message in (*held_back, *channel.receive(max_gap_s)) if channel in self._members else ():
                if isinstance(message, Join):
                    yield from self._add_member(
                        channel, message, not arrival or bool(arrival.shares_storage), now
                    )
                if member := self._members.get(channel):
                    yield member, message
            if channel is self._own_channel or channel not in self._members:
                continue
            if not channel.is_open:
                yield from self._remove(channel, "closed its connection")
            elif channel.silent_s > timeout_s:
                yield from self._remove(
                    channel, f"was silent for {format_duration(timeout_s)} (--heartbeat-timeout)"
                )

    def announce_peers(self) -> None:
        if self._peers_changed:
            self._peers_changed, members = False, self.members
            self.broadcast(members, Peers(tuple(member.peer for member in members)))

    def announce_successors(self) -> None:
        """They are the usable nodes that came first, so the list seldom changes."""
        usable = (each.peer for each in self._members.values() if each and each.is_usable and not each.is_own)
        peers, record = tuple(itertools.islice(usable, _SUCCESSORS)), self._run_state.run.record
        if record.coordinator and not (self._successors and self._successors.peers == peers):
            self._successors = Successors(record.coordinator, record.term, peers)
            self.broadcast([each for each in self.members if not each.is_own], self._successors)

    def dismiss(self, member: Member, last: ToNode) -> None:
        """Removes the member. Its connection stays open until the node has read `last` and closed it."""
        member.send(last)
        self._members[member.channel] = None
        self._note_change()
        if not member.is_own:
            member.channel.finish_sending()

    def find_cuts(self) -> list[Member]:
        """Marks nodes as cut off until the rest can all reach each other. Returns the newly marked ones."""
        members, quiet_s = self.members, self._settings.timeouts.heartbeat_s / 2
        by_id = {member.peer.id: member for member in members if not member.is_shut_out}
        cuts = {(one, by_id[id]) for one in by_id.values() for id in one.status.unreachable if id in by_id}
        priority = {
            member: -1 if member.channel.silent_s > quiet_s else int(member.is_active) for member in members
        }
        cut_off = placement.cut_off(priority, cuts)
        newly = [member for member in members if member in cut_off and not member.is_cut_off]
        for member in members:
            member.is_cut_off = member in cut_off
        return newly

    def broadcast(self, members: Iterable[Member], message: ToNode) -> None:
        data = frame(message)
        for member in members:
            member.channel.send_framed(data)

    def close(self, timeout_s: float = CLOSE_TIMEOUT_S) -> None:
        self._own_channel.close()
        close_gracefully(self.channels, timeout_s)

    def _add_member(
        self, channel: MessageSocket, join: Join, shares_storage: bool, now: float
    ) -> Iterator[tuple[Member, Gone]]:
        for member in [each for each in self._members.values() if each and each.peer.id == join.peer.id]:
            yield from self._remove(member.channel, "lost its connection")
        self._members[channel] = Member(channel, join, channel is self._own_channel, shares_storage, now)
        self._note_change()
        if self._successors and channel is not self._own_channel:
            channel.send(self._successors)

    def _remove(self, channel: MessageSocket, why: str) -> Iterator[tuple[Member, Gone]]:
        channel.close()
        if member := self._members.pop(channel):
            self._note_change()
            yield member, Gone(why)

    def _note_change(self) -> None:
        self._peers_changed, self._sorted = True, None
