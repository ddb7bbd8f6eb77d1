"""A process that imports torch once, and forks a rank from that state in milliseconds.

It runs no torch code, because a fork of a process that has used a threaded op or CUDA would hang. It also
reaps the processes that ranks leave behind, and kills all its descendants when the agent is gone.
Later ranks are forked by its preloader, which has imported more (see `auto_preload`).
"""

import importlib
import os
import select
import shutil
import signal
import socket
import sys

import msgspec

from ...ops.imports import importing_for_good
from ...ops.ipc.agent_channel import CHANNEL_VARIABLE
from ..preload.import_replay import NVML_CHECK
from ..settings import Command
from .auto_preload import AutoPreloader
from .bootstrap import cold_command, import_root, run_script
from .fork_protocol import MAX_PACKET_BYTES, SHIELDED, Child, Exited, Forked, Launch, Loaded, Setup
from .orphans import adopt_orphans, clear_children, die_with, kill_children


def main() -> None:
    for number in SHIELDED:
        signal.signal(number, signal.SIG_IGN)
    adopt_orphans()
    agent = socket.socket(fileno=int(sys.argv[1]))
    setup = msgspec.msgpack.decode(agent.recv(MAX_PACKET_BYTES), type=Setup)
    with importing_for_good():
        loaded = _preload(setup)
    warm = bool(setup.preload) and not loaded.warning
    try:
        agent.send(msgspec.msgpack.encode(loaded))
        forked = _serve(agent, AutoPreloader(setup.command, warm and setup.auto_preload, agent))
    except ConnectionError:
        forked = None
    if forked is None:
        clear_children(lambda _: True)
        shutil.rmtree(setup.scratch_dir, ignore_errors=True)
        os._exit(0)
    # A rank leaves through the interpreter's ordinary exit, so the script's atexit handlers run.
    _become_rank(setup, forked, warm)


def _preload(setup: Setup) -> Loaded:
    was = os.environ.get(NVML_CHECK)
    os.environ[NVML_CHECK] = "1"
    for name in setup.preload:
        if not name.startswith(("torch", "outlast.")) and sys.path[0] != import_root(setup.command):
            sys.path.insert(0, import_root(setup.command))
        try:
            importlib.import_module(name)
        except BaseException as error:
            return Loaded(error=f"cannot preload {name}: {type(error).__name__}: {error}")
    if was is None:
        os.environ.pop(NVML_CHECK, None)
    else:
        os.environ[NVML_CHECK] = was
    if setup.preload and sys.modules["torch"].cuda.is_initialized():
        return Loaded(warning="a preloaded module has started CUDA, so ranks are started cold")
    return Loaded()


def _serve(agent: socket.socket, preloader: AutoPreloader) -> Child | None:
    """Returns in each rank, and with None in the server once the agent is gone."""
    ranks: set[int] = set()
    woken, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)

    def leave_server() -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.close(woken)
        os.close(waker)
        agent.close()

    while True:
        readable, _, _ = select.select([agent, woken, *preloader.sockets], [], [], preloader.poll_s)
        if child := preloader.advance(readable, leave_server):
            return child
        if woken in readable:
            os.read(woken, 4096)
            _reap(agent, ranks, preloader)
        if agent in readable:
            packet, fds, _, _ = socket.recv_fds(agent, MAX_PACKET_BYTES, 16)
            if not packet:
                return None
            launch, progress_fd = msgspec.msgpack.decode(packet, type=Launch), fds[1]
            # Block these until the child has its default handlers, so that an early signal is not lost.
            signal.pthread_sigmask(signal.SIG_BLOCK, SHIELDED)
            if (pid := preloader.fork_rank(packet, fds) or os.fork()) == 0:
                leave_server()
                return Child(packet, fds, preloader.leave(None if launch.command else progress_fd))
            signal.pthread_sigmask(signal.SIG_UNBLOCK, SHIELDED)
            ranks.add(pid)
            if not launch.command:
                preloader.on_fork(pid, launch.environment, progress_fd)
            for fd in fds:
                os.close(fd)
            agent.send(msgspec.msgpack.encode(Forked(pid)))


def _reap(agent: socket.socket, ranks: set[int], preloader: AutoPreloader) -> None:
    try:
        while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = reaped
            if pid in ranks:
                ranks.remove(pid)
                preloader.on_exit(pid)
                agent.send(msgspec.msgpack.encode(Exited(pid, os.waitstatus_to_exitcode(status))))
    except ChildProcessError:
        return
    # A living rank adopts its own orphans, so any other child of ours was left by a dead one.
    kill_children(lambda child: child.pid not in ranks and child.pid != preloader.pid)


def _become_rank(setup: Setup, child: Child, warm: bool) -> None:
    launch = msgspec.msgpack.decode(child.packet, type=Launch)
    *channel_fds, parent_pipe, stdout, stderr = child.fds
    os.setsid()
    adopt_orphans()
    die_with(parent_pipe)
    for source, target in ((stdout, 1), (stderr, 2)):
        os.dup2(source, target)
        os.close(source)
    for number in (*SHIELDED, signal.SIGCHLD):
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SHIELDED)
    os.environ.update(launch.environment, **{CHANNEL_VARIABLE: ",".join(map(str, channel_fds))})

    command = launch.command or setup.command
    arguments = (text.replace("${local_rank}", str(launch.local_rank)) for text in command.arguments)
    command = Command(command.kind, command.target, tuple(arguments))
    if not warm:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        argv = cold_command(command)
        os.execvp(argv[0], argv)
    # Reseed, or forked ranks would all draw the same numbers. Python's `random` reseeds itself.
    sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    for prepare in child.preparations:
        prepare()
    run_script(command)
