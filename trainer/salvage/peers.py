"""Passes each rank's own state to all others, inside a collective that the step needs anyway."""

from typing import Any

import msgspec

from ..distributed.group import Group
from .own_state import BUFFER_NAMES, BUFFERS, Entries


class _Message(msgspec.Struct, array_like=True):
    value: msgspec.Raw
    # The entries that have changed since the last message. None if the rank's state is too large to send.
    changed: Entries | None
    is_extra: bool
    wants_extra: bool
    # The size of rank 0's buffers, if they follow in a broadcast.
    buffer_bytes: int
    removed: list[str]


_MESSAGES = msgspec.msgpack.Decoder(_Message)


class Peers:
    """A step has one regular exchange, and an extra one if the ranks' state changes after the last."""

    def __init__(self, group: Group) -> None:
        # None for a rank whose state is not known. An item is replaced and never changed.
        self.by_rank: list[Entries | None] = [{} for _ in range(group.world_size)]
        # This rank's state as of the last exchange.
        self.sent: Entries | None = {}
        self.has_extra_exchange = True
        self._group = group

    def exchange(self, own: Entries | None, value: Any, kind: Any, wants_extra: bool) -> list[Any]:
        messages = self._gather(own, value, False, wants_extra)
        # A script may step an optimizer, and so make an extra exchange, on some ranks only.
        while any(message.is_extra for message in messages):
            messages = self._gather(own, value, False, wants_extra)
        self.has_extra_exchange = any(message.wants_extra for message in messages)
        return [msgspec.msgpack.decode(message.value, type=kind) for message in messages]

    def exchange_extra(self, own: Entries | None) -> None:
        self._gather(own, None, True, False)

    def _gather(self, own: Entries | None, value: Any, is_extra: bool, wants_extra: bool) -> list[_Message]:
        group, sent = self._group, self.sent or {}
        changed = own and {name: data for name, data in own.items() if sent.get(name) != data}
        removed, buffers = [name for name in sent if name not in (own or {})], b""
        if changed and group.rank:
            changed.pop(BUFFERS, None)
            changed.pop(BUFFER_NAMES, None)
        elif changed and group.world_size > 1 and not group.can_enclose(len(changed.get(BUFFERS, b""))):
            buffers = changed.pop(BUFFERS, b"")
        message = _Message(
            msgspec.Raw(msgspec.msgpack.encode(value)), changed, is_extra, wants_extra, len(buffers), removed
        )
        messages = [_MESSAGES.decode(data) for data in group.gather_messages(msgspec.msgpack.encode(message))]
        if (first := messages[0]).buffer_bytes and first.changed is not None:
            first.changed[BUFFERS] = group.broadcast_bytes(buffers, first.buffer_bytes, 0)
        self.by_rank = [
            None if message.changed is None else _without(known or {}, message.removed) | message.changed
            for known, message in zip(self.by_rank, messages, strict=True)
        ]
        self.sent = own
        return messages


def _without(entries: Entries, names: list[str]) -> Entries:
    return {name: data for name, data in entries.items() if name not in names} if names else entries
