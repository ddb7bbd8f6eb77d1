"""The agents of a drill: `outlast run` processes on this machine, each standing for a node."""

import collections
import contextlib
import json
import mmap
import os
import random
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import psutil

from ...daemon.memory.buffers import BUFFER_NAME
from ...daemon.workers.orphans import die_with_parent
from ...ops.schema.events import Event

_KEPT_LINES = 200


class Agent:
    def __init__(
        self, number: int, arguments: list[str], folder: Path, environment: dict[str, str], gpus: list[str]
    ) -> None:
        self.number, self.gpus = number, gpus
        self.events: list[Event] = []
        self.output: collections.deque[str] = collections.deque(maxlen=_KEPT_LINES)
        # The drill has killed, frozen or preempted it.
        self.is_faulted = False
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", str(__package__).rpartition(".")[0], "run", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=folder,
            env=os.environ | environment | {"PWD": str(folder)},
            start_new_session=True,
            preexec_fn=die_with_parent,
        )
        self.name = f"{socket.gethostname()}-{self.process.pid}"
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def has_exited(self) -> bool:
        return self.process.poll() is not None and not self._reader.is_alive()

    @property
    def rank_pids(self) -> list[int]:
        """The process ids of this agent's live ranks."""
        started = {event["pid"] for event in self.events if event["kind"] == "rank_started"}
        return sorted(started & {process.pid for process in self._process_tree()})

    def has_logged(self, kind: str) -> bool:
        return any(event["kind"] == kind and event.get("node") == self.name for event in self.events)

    def signal_all(self, number: signal.Signals) -> None:
        """Signals the agent and its ranks. The fork server is left running, to clean up after the agent."""
        self.is_faulted = True
        targets = {self.process.pid, *self.rank_pids}
        for process in self._process_tree():
            with contextlib.suppress(psutil.Error):
                if process.pid in targets:
                    process.send_signal(number)

    def flip_bits(self, rng: random.Random) -> bool:
        """Flips one in each buffer of state that the agent holds. False if it holds none."""
        paths = {}
        for path in Path(f"/proc/{self.process.pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                if BUFFER_NAME in os.readlink(path):
                    paths[path.stat().st_ino] = path
        for path in paths.values():
            with (
                contextlib.suppress(OSError),
                path.open("r+b") as file,
                mmap.mmap(file.fileno(), 0) as memory,
            ):
                memory[rng.randrange(len(memory))] ^= 1
        return bool(paths)

    def preempt(self) -> None:
        self.is_faulted = True
        self.process.terminate()

    def kill(self) -> None:
        self.signal_all(signal.SIGKILL)
        self.process.wait()

    def _process_tree(self) -> list[psutil.Process]:
        if self.process.poll() is None:
            with contextlib.suppress(psutil.Error):
                agent = psutil.Process(self.process.pid)
                return [agent, *agent.children(recursive=True)]
        return []

    def _read(self) -> None:
        assert self.process.stdout
        with self.process.stdout as lines:
            for line in lines:
                text = line.decode(errors="replace").rstrip()
                if event := _as_event(text):
                    self.events.append(event)
                elif not text.startswith('{"step": '):
                    self.output.append(text)


def _as_event(line: str) -> Event | None:
    # The event may follow a rank's unfinished output on the same line.
    with contextlib.suppress(ValueError, RecursionError):
        found = json.loads(line[line.index('{"time": ') :])
        return found if {"kind", "step", "level"} <= found.keys() else None
    return None
