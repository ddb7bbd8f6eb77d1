"""Reads the values of `outlast run`'s flags. Each function raises ValueError with the reason."""

import functools
import os
import re
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...daemon.settings import MAX_NODES, MAX_RANKS
from ...ops.quantities import format_size, parse_count, parse_duration, parse_size, parse_switch

MIN_HEARTBEAT_TIMEOUT_S = 0.1
MIN_MEMORY_BYTES = 64 * 1024**2


def choice(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if (text := text.strip().lower()) not in choices:
            raise ValueError(f"{text!r} is not supported; use {' or '.join(choices)}")
        return text

    return parse


def items(text: str) -> list[str]:
    return [item for item in re.split(r"[,\s]+", text) if item]


def node_range(text: str) -> tuple[int, int]:
    try:
        counts = [parse_count(part, 1, MAX_NODES) for part in text.split(":", 1)]
    except ValueError:
        raise ValueError(
            f"{text!r} is neither a number from 1 to {MAX_NODES} nor a range of them; "
            "write a range as MIN:MAX, such as 2:4"
        ) from None
    if counts[0] > counts[-1]:
        raise ValueError(f"{text!r} has its larger number first; write it as MIN:MAX")
    return counts[0], counts[-1]


def heartbeat_timeout(text: str) -> float:
    if (seconds := parse_duration(text)) < MIN_HEARTBEAT_TIMEOUT_S:
        raise ValueError(f"{text!r} is too short; use {MIN_HEARTBEAT_TIMEOUT_S * 1000:g}ms or more")
    return seconds


def exit_code(text: str) -> int:
    return parse_count(text, 1, 255)


def host_name(text: str) -> str:
    if not re.fullmatch(r"[\w.:-]{1,253}", host := text.strip().removeprefix("[").removesuffix("]"), re.A):
        raise ValueError(f"{text!r} is not a host name or an address")
    return host


def listening_host(text: str) -> str:
    """Empty means every address."""
    return text.removeprefix("[").removesuffix("]")


def host_and_port(text: str) -> tuple[str, int | None] | None:
    if not (text := text.strip()):
        return None
    host, colon, port = text.rpartition(":")
    if not colon or text.endswith("]") or (":" in host and not host.endswith("]")):
        return host_name(text), None
    try:
        number = port_number(port)
    except ValueError as error:
        raise ValueError(f"the port {error}") from None
    return host_name(host), number


def rendezvous_settings(text: str) -> dict[str, Any]:
    """Parses --rdzv-conf. torchrun's other keys are ignored, because they do not apply to Outlast."""
    parsers = {"last_call_timeout": wait, "join_timeout": parse_duration, "is_host": parse_switch}
    pairs = [item.partition("=") for item in text.split(",") if item.strip()]
    if not all(key.strip() and value.strip() for key, _, value in pairs):
        raise ValueError("write it as KEY=VALUE,KEY=VALUE")
    settings = {}
    for typed, _, value in pairs:
        if (key := typed.strip().lower().replace("-", "_")) in parsers:
            try:
                settings[key] = parsers[key](value.strip())
            except ValueError as error:
                raise ValueError(f"{key}: {error}") from None
    return settings


def wait(text: str) -> float:
    return parse_duration(text, may_be_zero=True)


def rank_count(text: str) -> int | str:
    if (word := text.strip().lower()) in ("auto", "cpu", "gpu"):
        return word
    try:
        return parse_count(text, 1, MAX_RANKS)
    except ValueError as error:
        raise ValueError(f"{error}, nor auto, cpu or gpu") from None


def stream_choice(text: str) -> int | dict[int, int]:
    if ":" not in text:
        return parse_count(text, 0, 3)
    pairs = [item.partition(":") for item in items(":".join(part.strip() for part in text.split(":")))]
    return {parse_count(rank): parse_count(streams, 0, 3) for rank, _, streams in pairs}


def rank_set(text: str) -> frozenset[int]:
    return frozenset(map(parse_count, items(text)))


def signal_names(text: str) -> tuple[signal.Signals, ...]:
    names = [f"SIG{item.upper().removeprefix('SIG')}" for item in items(text)]
    for name in names:
        if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP", "SIGCHLD"):
            raise ValueError(f"{name} is not a signal that can stop the run")
    return tuple(signal.Signals[name] for name in names)


def any_path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def folder(text: str) -> Path:
    if not os.path.isdir(any_path(text)):
        raise ValueError(f"{text} is not a folder")
    return any_path(text)


def memory(text: str) -> int:
    if (size := parse_size(text)) < MIN_MEMORY_BYTES:
        raise ValueError(
            f"{text!r} is {format_size(size)}, which is too little for any rank; write it as 8Gi"
        )
    return size


def memory_or_zero(text: str) -> int:
    return 0 if re.fullmatch(r"0+ *(?:[kmgt]i?)?b?", text.strip(), re.I) else parse_size(text)


def http_url(text: str) -> str:
    match = re.fullmatch(
        r"(?:http://)?((?:[\w.-]+|\[[\da-f:]+\])(?::(\d+))?(?:/[\w./-]*)?)", text.strip(), re.I | re.A
    )
    if not match or int(match[2] or 0) > 65535:
        raise ValueError("write it as http://HOST or http://HOST:PORT")
    return f"http://{match[1].rstrip('/')}"


def refuse(_: str) -> None:
    raise ValueError("this flag of torchrun is not supported")


port_number = functools.partial(parse_count, most=65535)
positive = functools.partial(parse_count, least=1)
divided = functools.partial(parse_count, least=1, most=MAX_RANKS * MAX_NODES)
