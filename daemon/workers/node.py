"""This node's rank processes and their shared memory."""

import contextlib
import os
import select
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ...ops.errors import UsageError
from ...ops.ipc.agent_channel import GPUS_VARIABLE, LAZY_GLOO_VARIABLE
from ...ops.ipc.messages import Crashed, FromRank, Hello
from ...ops.quantities import format_duration
from ...storage.checkpoint.slot import new_slot
from ..memory.service import MemoryService
from ..net.connections import TlsListener
from ..net.message_socket import MessageSocket
from ..settings import Command
from .fork_protocol import Launch
from .launcher import Launcher
from .output import Output
from .rank import Rank

DEVICE_CHECK_TIMEOUT_S = 300
BAD_DEVICE_ADVICE = "Replace the node, or hide the bad GPU with CUDA_VISIBLE_DEVICES."


@dataclass(frozen=True)
class Exit:
    code: int

    def __str__(self) -> str:
        if self.code >= 0:
            return f"exited with code {self.code}"
        names = {member.value: member.name for member in signal.Signals}
        return f"was killed by {names.get(-self.code, f'signal {-self.code}')}"


class Node:
    def __init__(self, size: int, launcher: Launcher, output: Output, memory: MemoryService) -> None:
        self.ranks: dict[int, Rank] = {}
        self.restarts = 0
        # The address of this node's own rendezvous store.
        self.store: tuple[str, int] = ("", 0)
        self._launcher, self._output = launcher, output
        # The slots outlive the ranks, so that a rank's death does not stop an upload.
        self._slots = [new_slot() for _ in range(size)]
        self.memory = memory
        self._environments: dict[int, dict[str, str]] = {}
        # By local rank, how many its first process saw.
        self._gpus: dict[int, int] = {}
        self._woken, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    @property
    def active(self) -> list[Rank]:
        return [rank for rank in self.ranks.values() if rank.is_active]

    @property
    def is_empty(self) -> bool:
        return all(rank.exit_code is not None for rank in self.ranks.values())

    @property
    def can_launch(self) -> bool:
        return self._launcher.is_loaded

    def start(self, environments: dict[int, dict[str, str]], is_late: bool) -> None:
        self._environments = environments
        for number, environment in environments.items():
            self._launch(number, int(environment["RANK"]), is_late)

    def replace(self, rank: Rank) -> Rank:
        return self._launch(rank.number, rank.in_world, is_late=True)

    def check_devices(
        self, min_gpus: int, timeout_s: float | None, should_stop: Callable[[], bool]
    ) -> str | None:
        """Returns the problem if a device is missing, hangs or computes wrongly, and otherwise None."""
        if should_stop():
            return None
        timeout_s = timeout_s or DEVICE_CHECK_TIMEOUT_S
        deadline, problem = time.monotonic() + timeout_s, ""
        launch = Launch(0, {}, Command("module", f"{__package__}.devices", (str(min_gpus),)))
        rank = self._fork(launch, 0, False, lambda: [os.open(os.devnull, os.O_WRONLY) for _ in range(2)])
        while not self.is_empty and not problem:
            for _, item in self.poll(0.1, []):
                if isinstance(item, Crashed) or (isinstance(item, Exit) and item.code and not should_stop()):
                    problem = problem or (item.message if isinstance(item, Crashed) else f"the check {item}")
            if should_stop():
                self.kill(rank)
            elif time.monotonic() > deadline:
                problem = f"there was no answer for {format_duration(timeout_s)} (--start-timeout)"
        self.kill(rank)
        self.ranks.clear()
        return f"this node has failed its device check, so it does not train: {problem}" if problem else None

    def wake(self) -> None:
        """Ends the wait in `poll`. Safe in any thread, and in a signal handler."""
        with contextlib.suppress(BlockingIOError):
            os.write(self._waker, b"!")

    def poll(
        self, timeout_s: float, others: list[TlsListener | MessageSocket]
    ) -> Iterator[tuple[Rank, FromRank | Exit]]:
        """Yields each rank's messages, and then its exit. Activity on `others` also ends the wait."""
        poller = select.poll()
        listening = [rank for rank in self.ranks.values() if rank.channel.is_open]
        now = time.monotonic()
        pauses = {rank: rank.read_after - now for rank in listening if rank.read_after > now}
        channels = [rank.channel for rank in listening if rank not in pauses]
        for source in (self._woken, self._launcher, *channels, *others):
            poller.register(source, source.poll_mask if isinstance(source, MessageSocket) else select.POLLIN)
        poller.poll(min([timeout_s, *pauses.values()]) * 1000)
        with contextlib.suppress(BlockingIOError):
            os.read(self._woken, 4096)

        exits = self._launcher.exits()
        for rank in listening:
            for message in rank.receive():
                if isinstance(message, Hello):
                    self._gpus.setdefault(rank.number, message.gpus)
                yield rank, message
        for rank in list(self.ranks.values()):
            if rank.exit_code is None and rank.pid in exits:
                rank.exit_code = exits[rank.pid]
                rank.close()
                yield rank, Exit(rank.exit_code)

    def kill(self, rank: Rank) -> None:
        rank.is_exit_expected = True
        rank.signal(signal.SIGKILL)

    def close(self) -> None:
        for rank in self.ranks.values():
            self.kill(rank)
        self._launcher.close()

    def _launch(self, number: int, in_world: int, is_late: bool) -> Rank:
        folder = self._output.folder_of(number, self.restarts)
        error_file = folder / "error.json" if folder else f"{self._launcher.scratch_dir}/{number}.json"
        environment = self._environments[number] | {
            "TORCHELASTIC_RESTART_COUNT": str(self.restarts),
            "TORCHELASTIC_ERROR_FILE": str(error_file),
            GPUS_VARIABLE: str(self._gpus.get(number, 0)),
        }
        if is_late:
            # Use this node's store, because the original one may have been lost with its node.
            environment |= {
                LAZY_GLOO_VARIABLE: "1",
                "MASTER_ADDR": self.store[0],
                "MASTER_PORT": str(self.store[1]),
            }

        def open_streams() -> list[int]:
            try:
                return self._output.open(number, in_world, self.restarts)
            except OSError as error:
                raise UsageError(f"cannot write to --log-dir: {error.strerror}.") from None

        return self._fork(Launch(number, environment), in_world, is_late, open_streams)

    def _fork(
        self, launch: Launch, in_world: int, is_late: bool, open_streams: Callable[[], list[int]]
    ) -> Rank:
        while True:
            rank = Rank(launch.local_rank, in_world, self._slots[launch.local_rank], is_late)
            streams = open_streams()
            with self.memory.connect() as memory:
                pid = self._launcher.launch(launch, [*rank.their_fds(memory.fileno()), *streams])
            rank.close_their_fds()
            for fd in streams:
                os.close(fd)
            if pid is not None:
                rank.pid, self.ranks[rank.number] = pid, rank
                return rank
            rank.close()
