"""The agent as a `SimpleElasticAgent`. This file holds all of the daemon's use of torch's private names."""

import json
import os
import signal
import socket
from typing import Any

from torch.distributed.elastic.agent.server import (
    RunResult,
    SimpleElasticAgent,
    Worker,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.events import Event, EventSource

from ...ops.errors import ExitCode
from ...ops.ipc.agent_channel import (
    FIXED_SETTINGS_VARIABLE,
    PROTECT_VARIABLE,
    RUN_ID_VARIABLE,
    RUN_URL_VARIABLE,
    SAVE_EVERY_VARIABLE,
)
from ..settings import Settings
from .rendezvous import Rendezvous
from .supervisor import Supervisor, TickResult

_STATES = {
    TickResult.GO_ON: WorkerState.HEALTHY,
    TickResult.RESTART_ALL: WorkerState.UNHEALTHY,
    TickResult.DONE: WorkerState.SUCCEEDED,
}


class Agent(SimpleElasticAgent):
    def __init__(
        self, settings: Settings, rendezvous: Rendezvous, supervisor: Supervisor, run_url: str
    ) -> None:
        super().__init__(
            WorkerSpec(
                role=settings.role,
                local_world_size=settings.ranks,
                rdzv_handler=rendezvous,
                entrypoint=settings.command.target,
                max_restarts=settings.rules.max_restarts,
                monitor_interval=settings.monitor_interval_s,
                event_log_handler=settings.event_log_handler,
            )
        )
        self._settings = settings
        self._handler = rendezvous
        self._supervisor = supervisor
        self._run_url = run_url

    def _invoke_run(self, role: str = "default") -> RunResult:
        group = self._worker_group
        self._initialize_workers(group)  # pyright: ignore[reportCallIssue]
        while True:
            result = self._monitor_workers(group)
            group.state = result.state
            if result.state is WorkerState.UNHEALTHY:
                self._restart_workers(group)  # pyright: ignore[reportCallIssue]
            elif result.state is not WorkerState.HEALTHY:
                return result

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        environments = {each.local_rank: self._environment_of(each) for each in worker_group.workers}
        return self._supervisor.launches.start(environments, is_late=self._handler.start.store is None)

    def _assign_worker_ranks(self, *_: Any) -> list[Worker]:  # pyright: ignore[reportIncompatibleVariableOverride]
        # torch's version synchronizes the agents through the store, and would wait for a dead one.
        first, world_size = self._handler.start.first_rank, self._handler.start.world_size
        return [
            Worker(number, first + number, first + number, world_size, world_size)
            for number in range(self._settings.ranks)
        ]

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        state, end = _STATES[self._supervisor.tick()], self._supervisor.end
        if end and end.exit_code != ExitCode.OK:
            state = WorkerState.FAILED
        return RunResult(state, return_values={worker.global_rank: None for worker in worker_group.workers})

    def _get_worker_state(self, worker: Worker, result: RunResult) -> str:
        # torch's version says TERMINATED if it is given no failure, which is right only after a signal.
        end = self._supervisor.end
        return (
            WorkerState.FAILED.value if end and end.as_error() else super()._get_worker_state(worker, result)
        )

    def _stop_workers(self, worker_group: WorkerGroup, is_restart: bool = False) -> None:
        # The supervisor has already ended the ranks. Dropping the store closes it and discards their keys.
        worker_group.store = self._store = None

    def _shutdown(self, death_sig: signal.Signals = signal.SIGTERM, timeout: int = 30) -> None:
        self._supervisor.kill_all()

    def _construct_event(
        self, state: str, source: EventSource, worker: Worker | None = None, *_: Any, **details: Any
    ) -> Event:
        # torch's version resolves the host's name for each event, which can block on DNS.
        metadata = {
            "run_id": self._worker_group.spec.rdzv_handler.get_run_id(),
            "role": self._settings.role,
            "hostname": socket.gethostname(),
            "state": state,
            "global_rank": worker.global_rank if worker else None,
            **details,
        }
        return Event(f"torchelastic.worker.status.{state}", source=source, metadata=metadata)

    def _environment_of(self, worker: Worker) -> dict[str, str]:
        group = self._worker_group
        values = {
            RUN_URL_VARIABLE: self._run_url,
            RUN_ID_VARIABLE: self._supervisor.run_id,
            FIXED_SETTINGS_VARIABLE: json.dumps(self._handler.start.fixed_settings),
            "RANK": worker.global_rank,
            "LOCAL_RANK": worker.local_rank,
            "GROUP_RANK": group.group_rank,
            "ROLE_RANK": worker.role_rank,
            "ROLE_NAME": group.spec.role,
            "WORLD_SIZE": worker.world_size,
            "LOCAL_WORLD_SIZE": group.spec.local_world_size,
            "GROUP_WORLD_SIZE": group.group_world_size,
            "ROLE_WORLD_SIZE": worker.role_world_size,
            "MASTER_ADDR": group.master_addr,
            "MASTER_PORT": group.master_port,
            "TORCHELASTIC_MAX_RESTARTS": group.spec.max_restarts,
            "TORCHELASTIC_RUN_ID": group.spec.rdzv_handler.get_run_id(),
            "TORCHELASTIC_USE_AGENT_STORE": group.spec.rdzv_handler.use_agent_store,
        }
        if self._settings.save_every:
            values[SAVE_EVERY_VARIABLE] = self._settings.save_every
        if self._settings.protect:
            values[PROTECT_VARIABLE] = 1
        if self._settings.virtual_local_rank:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            device = visible.split(",")[worker.local_rank].strip() if visible else worker.local_rank
            values |= {"LOCAL_RANK": 0, "CUDA_VISIBLE_DEVICES": device}
        return {name: str(value) for name, value in values.items()}
