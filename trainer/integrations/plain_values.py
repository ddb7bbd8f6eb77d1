"""Packs a framework's counters and logged numbers into bytes, quickly enough for each step."""

from typing import Any

import msgspec


def _plain(value: Any) -> Any:
    """A log may hold any object. Only numbers are ever computed with, so the text of another will do."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


pack = msgspec.msgpack.Encoder(enc_hook=_plain).encode
unpack = msgspec.msgpack.decode
