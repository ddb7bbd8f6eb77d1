"""Linux mechanisms that keep a process from outliving the one that is responsible for it."""

import contextlib
import ctypes
import fcntl
import os
import signal
from collections.abc import Callable

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl


def adopt_orphans() -> None:
    """A descendant whose parent dies becomes our child, even if it has left our session."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def die_with(parent_pipe_fd: int) -> None:
    """Has the kernel kill our process group, even a frozen one, when the pipe's writer is gone."""
    fcntl.fcntl(parent_pipe_fd, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(parent_pipe_fd, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(parent_pipe_fd, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        if os.read(parent_pipe_fd, 1) == b"":
            os._exit(1)


def kill_children(chosen: Callable[[psutil.Process], bool]) -> list[psutil.Process]:
    """Kills the chosen children with all their descendants, and returns those children."""
    killed = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            if chosen(child):
                killed.append(child)
                for process in (*child.children(recursive=True), child):
                    with contextlib.suppress(psutil.Error):
                        process.kill()
    return killed


def clear_children(chosen: Callable[[psutil.Process], bool]) -> None:
    """Repeats `kill_children` until none is left, since a killed process may just have forked."""
    while killed := kill_children(chosen):
        _, stuck = psutil.wait_procs(killed, timeout=10)
        if stuck:
            return
