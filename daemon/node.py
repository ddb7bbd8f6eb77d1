"""This node's rank processes and their shared memory."""

import contextlib
import os
import select
import signal
from collections.abc import Iterator
from dataclasses import dataclass

from ..ops.errors import UsageError
from ..ops.messages import FromRank
from ..ops.tether import LAZY_GLOO_VARIABLE
from ..storage.slot import new_slot
from .forkserver import Launch
from .launcher import Launcher
from .output import Output
from .rank import Rank


@dataclass(frozen=True)
class Exit:
    code: int

    def __str__(self) -> str:
        if self.code >= 0:
            return f"exited with code {self.code}"
        names = {member.value: member.name for member in signal.Signals}
        return f"was killed by {names.get(-self.code, f'signal {-self.code}')}"


class Node:
    def __init__(self, size: int, launcher: Launcher, output: Output) -> None:
        self.ranks: dict[int, Rank] = {}
        self.restarts = 0
        self._launcher, self._output = launcher, output
        # They outlive the ranks, so that a rank's death does not stop an upload.
        self._slots = [new_slot() for _ in range(size)]
        self._environments: dict[int, dict[str, str]] = {}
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

    def start(self, environments: dict[int, dict[str, str]]) -> None:
        self._environments = environments
        for number in environments:
            self._launch(number, {})

    def replace(self, number: int) -> Rank:
        return self._launch(number, {LAZY_GLOO_VARIABLE: "1"})

    def wake(self) -> None:
        """Ends the wait in `poll`. Safe in any thread, and in a signal handler."""
        with contextlib.suppress(BlockingIOError):
            os.write(self._waker, b"!")

    def poll(self, timeout_s: float) -> Iterator[tuple[Rank, FromRank | Exit]]:
        """A rank's last messages come before its exit."""
        poller = select.poll()
        listening = [rank for rank in self.ranks.values() if rank.is_listening]
        for source in (self._woken, self._launcher, *listening):
            poller.register(source, select.POLLIN)
        poller.poll(timeout_s * 1000)
        with contextlib.suppress(BlockingIOError):
            os.read(self._woken, 4096)

        exits = self._launcher.exits()
        for rank in listening:
            rank.flush()
            for message in rank.receive():
                yield rank, message
        for rank in list(self.ranks.values()):
            if rank.exit_code is None and rank.pid in exits:
                rank.exit_code = exits[rank.pid]
                rank.close()
                yield rank, Exit(rank.exit_code)

    def kill(self, rank: Rank) -> None:
        rank.is_written_off = True
        rank.signal(signal.SIGKILL)

    def close(self) -> None:
        for rank in self.ranks.values():
            self.kill(rank)
        self._launcher.close()

    def _launch(self, number: int, more: dict[str, str]) -> Rank:
        folder = self._output.folder_of(number, self.restarts)
        error_file = folder / "error.json" if folder else f"{self._launcher.scratch_dir}/{number}.json"
        environment = self._environments[number] | more
        environment["TORCHELASTIC_RESTART_COUNT"] = str(self.restarts)
        environment["TORCHELASTIC_ERROR_FILE"] = str(error_file)
        while True:
            rank = Rank(number, self._slots[number])
            try:
                streams = self._output.open(number, int(environment["RANK"]), self.restarts)
            except OSError as error:
                raise UsageError(f"cannot write to --log-dir: {error.strerror}.") from None
            pid = self._launcher.launch(Launch(number, environment), [*rank.their_fds(), *streams])
            rank.close_their_fds()
            for fd in streams:
                os.close(fd)
            if pid is not None:
                rank.pid, self.ranks[number] = pid, rank
                return rank
            rank.close()
