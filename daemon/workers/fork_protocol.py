"""What the agent, the fork server and its preloader send each other."""

import signal
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from ..settings import Command

MAX_PACKET_BYTES = 1024**2
# Ignored by the fork server and its preloader, which must outlive the ranks.
SHIELDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


class Setup(msgspec.Struct):
    command: Command
    # Empty for a cold start.
    preload: list[str]
    scratch_dir: str
    auto_preload: bool = False


class Launch(msgspec.Struct):
    """Sent with file descriptors: the AgentChannel's five, then the parent pipe, stdout and stderr."""

    local_rank: int
    environment: dict[str, str]
    # Run instead of the user's command, if set.
    command: Command | None = None


class Loaded(msgspec.Struct, tag=True):
    error: str = ""
    warning: str = ""


class Forked(msgspec.Struct, tag=True):
    pid: int


class Exited(msgspec.Struct, tag=True):
    pid: int
    # Negative for a signal.
    code: int


class Preloaded(msgspec.Struct, tag=True):
    modules: int
    # The reason for each module. Those that only import one of these are not named.
    left_out: dict[str, str]


class Preloading(msgspec.Struct, tag=True):
    """Launches should wait this long for `Preloaded`, which is faster than importing everything again."""

    wait_s: float


class Child(NamedTuple):
    """What a process needs to become a rank, once it has been forked."""

    packet: bytes
    fds: list[int]
    # To be called once it has the rank's environment.
    preparations: list[Callable[[], None]]
