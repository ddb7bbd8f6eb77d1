"""Finds a process group's sockets, so that shutting them down can unblock a stuck collective."""

import contextlib
import os
import socket
from collections.abc import Iterator
from typing import NamedTuple


class Connection(NamedTuple):
    fd: int
    local: str
    remote: str


def open_connections() -> set[Connection]:
    found = set()
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError), _borrowed(fd) as borrowed:
            if borrowed.family != socket.AF_UNIX:
                found.add(_describe(fd, borrowed))
    return found


def cut(connections: set[Connection]) -> None:
    # Closing would not do: loader workers hold copies, and only a shutdown wakes a blocked reader.
    for connection in connections:
        with contextlib.suppress(OSError), _borrowed(connection.fd) as borrowed:
            if _describe(connection.fd, borrowed) == connection:
                borrowed.shutdown(socket.SHUT_RDWR)


def _describe(fd: int, borrowed: socket.socket) -> Connection:
    return Connection(fd, str(borrowed.getsockname()[:2]), str(borrowed.getpeername()[:2]))


@contextlib.contextmanager
def _borrowed(fd: int) -> Iterator[socket.socket]:
    # Check before dup(), because closing a duplicate of a regular file drops the script's locks on it.
    if not os.readlink(f"/proc/self/fd/{fd}").startswith("socket:"):
        raise OSError("not a socket")
    copy = os.dup(fd)
    try:
        borrowed = socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        raise
    with borrowed:
        yield borrowed
