"""A job under test: its processes, and the stamps that its ranks write by the machine's monotonic clock."""

import contextlib
import json
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import psutil

T = TypeVar("T")

SCRIPTS = Path(__file__).parent / "scripts"
_TIMEOUT_S = 300
# What `init` does for a Trainer on the CPU. Every other script gets the same.
_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(256 * 2**20), "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20)}


class Stamp(NamedTuple):
    time: float
    pid: int
    kind: str
    step: int
    world_size: int
    value: float


class Job:
    def __init__(self, script: str, **options: Any) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="outlast-bench-")
        self.folder = Path(self._scratch.name)
        self.nodes: list[psutil.Popen] = []
        self._tuning = {} if script == "with_trainer.py" else _HEAP
        self._file = (self.folder / "stamps").open("a+")
        self._stamps: list[Stamp] = []
        self._unfinished_line = ""
        self._started: list[psutil.Popen] = []
        self.script = [str(SCRIPTS / script), json.dumps({"stamps": self._file.name, **options})]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._started:
            self.kill(process)
        self._file.close()
        self._scratch.cleanup()

    def spawn(self, command: Iterable[Any], stdin: int | None = None, **more: str) -> psutil.Popen:
        env = os.environ | self._tuning | {"GLOO_SOCKET_IFNAME": "lo", "NODE": str(len(self._started))} | more
        with (self.folder / "log").open("a") as log:
            words = list(map(str, command))
            process = psutil.Popen(words, stdin=stdin, stdout=log, stderr=log, cwd=self.folder, env=env)
        self._started.append(process)
        return process

    def kill(self, process: psutil.Process) -> float:
        """With all its descendants. Returns the moment."""
        family = _family(process)
        moment = time.monotonic()
        _signal(family, signal.SIGKILL)
        process.wait()
        self.nodes = [node for node in self.nodes if node is not process]
        return moment

    def kill_rank(self, pid: int) -> float:
        (rank,) = (each for each in self.processes() if each.pid == pid)
        moment = time.monotonic()
        rank.kill()
        return moment

    def processes(self) -> list[psutil.Process]:
        return [each for process in self._started for each in _family(process)]

    def freeze(self, node: psutil.Process | None = None) -> float:
        """One node, or all. Returns the moment."""
        processes = _family(node) if node else self.processes()
        moment = time.monotonic()
        _signal(processes, signal.SIGSTOP)
        return moment

    def thaw(self) -> None:
        _signal(self.processes(), signal.SIGCONT)

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text()

    def stamps(self, kind: str = "step", since: float = 0) -> list[Stamp]:
        *lines, self._unfinished_line = (self._unfinished_line + self._file.read()).split("\n")
        for moment, pid, word, step, world_size, value in map(str.split, lines):
            self._stamps.append(
                Stamp(float(moment), int(pid), word, int(step), int(world_size), float(value))
            )
        return [each for each in self._stamps if each.kind == kind and each.time > since]

    def wait_for(self, condition: Callable[[], T], what: str) -> T:
        """It polls rarely, since it shares the cores with what it measures."""
        deadline = time.monotonic() + _TIMEOUT_S
        while True:
            has_ended = all(node.poll() is not None for node in self.nodes)
            if result := condition():
                return result
            if has_ended or time.monotonic() > deadline:
                raise RuntimeError(f"the job never came to {what}:\n{self.log[-5000:]}")
            time.sleep(0.25)

    def wait_for_steps(self, world_size: int, count: int = 30) -> list[Stamp]:
        """Returns the last stamp of each rank, once that many more steps are done at that size."""
        since = time.monotonic()

        def latest() -> list[Stamp]:
            stamps = [each for each in self.stamps(since=since) if each.world_size == world_size]
            by_rank = {each.pid: each for each in stamps[-3 * world_size :]}
            return list(by_rank.values()) if len(stamps) >= count * world_size else []

        return self.wait_for(latest, f"steps on {world_size} ranks")

    def finish(self) -> Self:
        self.wait_for(lambda: all(node.poll() == 0 for node in self.nodes), "its end")
        return self


def _family(process: psutil.Process) -> list[psutil.Process]:
    try:
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def _signal(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
