"""One of a drill's two runs: its agents, and the socket on which their ranks report each step."""

import os
import select
import socket
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ...daemon.net.message_socket import MessageSocket
from ...daemon.settings import Pool
from ...ops.errors import ExitCode, OutlastError, UsageError
from ...ops.ipc.drill_channel import DRILL_VARIABLE, HOLD_VARIABLE, Arrived, Stepped
from ...ops.schema.events import Event
from .agents import Agent
from .workdir import mirror_of

_SHOWN_LINES = 30
_TITLES = {"calm": "calm run", "faults": "run under faults"}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    # Flags of `outlast run` by name. A switch has an empty value.
    flags: dict[str, str]
    command: list[str]
    pool: Pool
    ranks: int
    # The GPUs to share out. Empty to run on the CPU.
    gpus: list[str]
    url: str | None = None


class Job:
    def __init__(self, name: str, recipe: Recipe, flags: dict[str, str], scratch: Path) -> None:
        self.agents: list[Agent] = []
        self.arrived: set[int] = set()
        self._name, self.recipe = name, recipe
        self._files = scratch / name / "files"
        self._hold_file = scratch / name / "held"
        self._folder = mirror_of(Path.cwd(), self._files)
        url = f"{recipe.url}/{name}" if recipe.url else scratch / name / "run"
        flags = flags | {
            "run-url": str(url),
            "metrics-port": "0",
            "master-port": "0",
            "local-addr": "127.0.0.1",
        }
        spelled = [f"--{flag}={text}" if text else f"--{flag}" for flag, text in flags.items()]
        self._arguments = [*spelled, "--", *recipe.command]
        self._address = f"outlast-drill-{uuid.uuid4().hex}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{self._address}")
        self._listener.listen(1024)
        self._connections: list[MessageSocket] = []

    @property
    def living(self) -> list[Agent]:
        return [agent for agent in self.agents if not agent.is_faulted]

    @property
    def is_over(self) -> bool:
        """Raises if an agent has failed."""
        for agent in self.living:
            if agent.has_exited and agent.process.returncode:
                kind = UsageError if agent.process.returncode == ExitCode.USAGE else OutlastError
                lines = [line.replace(str(self._files), "") for line in agent.output]
                errors = [index for index, line in enumerate(lines) if line.startswith("error: ")]
                message = "\n".join(lines[errors[-1] if errors else -_SHOWN_LINES :]).removeprefix("error: ")
                raise kind(f"the {_TITLES[self._name]} exited with {agent.process.returncode}: {message}")
        return all(agent.has_exited for agent in self.living)

    def events(self, *kinds: str) -> list[Event]:
        every = (event for agent in self.agents for event in agent.events if event["kind"] in kinds)
        unique = {
            (event["time"], event["kind"], event.get("node"), event.get("rank")): event for event in every
        }
        return sorted(unique.values(), key=lambda event: event["time"])

    def add_node(self) -> Agent:
        recipe = self.recipe
        taken = {gpu for agent in self.living for gpu in agent.gpus}
        gpus = [gpu for gpu in recipe.gpus if gpu not in taken][: recipe.ranks]
        environment = {
            DRILL_VARIABLE: self._address,
            HOLD_VARIABLE: str(self._hold_file),
            "CUDA_VISIBLE_DEVICES": ",".join(gpus),
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
        }
        self.agents.append(Agent(len(self.agents), self._arguments, self._folder, environment, gpus))
        return self.agents[-1]

    def show_held(self, is_held: bool) -> None:
        if is_held:
            self._hold_file.touch()
        else:
            self._hold_file.unlink(missing_ok=True)

    def listen(self, timeout_s: float) -> Iterator[tuple[MessageSocket, Stepped]]:
        """Yields each step report with its connection. The rank waits until it is sent a `Resume`."""
        poller = select.poll()
        for source in (self._listener, *self._connections):
            poller.register(source, select.POLLIN)
        if self._listener.fileno() in dict(poller.poll(timeout_s * 1000)):
            self._connections.append(MessageSocket(self._listener.accept()[0], Arrived | Stepped))
        for connection in list(self._connections):
            for message in connection.receive():
                if isinstance(message, Arrived):
                    self.arrived.add(message.pid)
                else:
                    yield connection, message
            if not connection.is_open:
                connection.close()
                self._connections.remove(connection)

    def close(self) -> None:
        for agent in self.agents:
            agent.kill()
        for each in (self._listener, *self._connections):
            each.close()
