"""Puts an agent together, runs it, and takes it down again."""

import concurrent.futures
import math
import socket
import time
from collections.abc import Callable

from ..ops.endpoints import listen, listen_for_scrapes
from ..ops.errors import ExitCode, OutlastError
from ..ops.logs import Log
from ..ops.tether import RUN_ID_VARIABLE, RUN_URL_VARIABLE
from ..storage.run import Run
from ..storage.urls import open_store
from .cgroup import Cgroup
from .launcher import Launcher
from .memory import MemoryWatch
from .node import Node
from .notices import watch_for_notice
from .output import Output
from .reporter import Reporter
from .settings import Settings
from .stopping import Signals
from .supervisor import Supervisor

_LAST_WRITES_S = 10
_OUTPUT_WAIT_S = 0.5


def run_agent(settings: Settings) -> ExitCode:
    # All that can be refused comes before the run is opened, so that it leaves no trace in storage.
    store = open_store(settings.run_url)
    scrapes = listen_for_scrapes(settings.metrics_host, settings.metrics_port)
    ranks_meet = listen("127.0.0.1", settings.master_port, "--master-port")
    log = Log(never_block=True)
    signals = Signals(settings.stop_signals)
    output = Output(
        settings.output, settings.role, log.terminal, is_stopping=lambda: signals.first is not None
    )
    launcher = Launcher(settings, uses_s3=store.url.startswith("s3://"))
    try:
        node = Node(settings.ranks, launcher, output)
        run = Run.open(store, settings.rules.script, settings.rules.accept_changes)
    except BaseException:
        launcher.close()
        raise
    signals.wake = node.wake
    reporter = Reporter(run, settings.rules, log, scrapes)
    memory = MemoryWatch(settings.memory_limit_bytes, Cgroup(settings.cgroup_dir))
    supervisor = Supervisor(settings, node, reporter, memory, signals)
    host, port = scrapes.getsockname()[:2]
    reporter.ledger.emit(
        "started",
        supervisor.step,
        url=store.url,
        run_id=run.record.run_id,
        term=run.record.term,
        ranks=settings.ranks,
        metrics=f"http://{f'[{host}]' if ':' in host else host}:{port}/metrics",
        log_dir=output.folder and str(output.folder),
    )
    if settings.preemption_notice:
        watch_for_notice(
            settings.preemption_notice, settings.preemption_endpoint, signals.preempt, supervisor.warn
        )

    exit_code, reason = ExitCode.GAVE_UP, "the agent failed"
    try:
        exit_code, reason = _supervise(settings, run, ranks_meet, launcher, supervisor, signals)
        return exit_code
    except OutlastError as error:
        exit_code, reason = error.exit_code, str(error)
        raise
    except Exception as error:
        reason = f"the agent failed: {error!r}"
        raise
    finally:
        node.close()
        log.terminal.hide_progress()
        output.drain(give_up=_after(_OUTPUT_WAIT_S))
        # A snapshot that is on its way is still worth having.
        upload = supervisor.coordinator.snapshots.upload
        if upload and not supervisor.stopping:
            concurrent.futures.wait([upload], _LAST_WRITES_S)
        reporter.ledger.close(exit_code, supervisor.step, reason)
        reporter.close(supervisor.progress, _time_left_s(supervisor, signals))
        # The end of a script's output is often its result, so only a signal cuts this short.
        waited_enough = _after(_OUTPUT_WAIT_S)
        output.drain(give_up=lambda: signals.first is not None and waited_enough())


def _after(seconds: float) -> Callable[[], bool]:
    deadline = time.monotonic() + seconds
    return lambda: time.monotonic() >= deadline


def _supervise(
    settings: Settings,
    run: Run,
    ranks_meet: socket.socket,
    launcher: Launcher,
    supervisor: Supervisor,
    signals: Signals,
) -> tuple[ExitCode, str]:
    # Imported only now, so that the fork server's import of torch runs beside ours.
    from .elastic import Agent
    from .rendezvous import Rendezvous

    launcher.wait_until_loaded(should_stop=lambda: signals.first is not None)
    if signals.first:
        supervisor.heed_signals()
        return ExitCode.for_signal(signals.first), ""
    if launcher.warning:
        supervisor.warn(launcher.warning)
    rendezvous = Rendezvous(ranks_meet, settings.rendezvous_id or run.record.run_id)
    environment = {RUN_URL_VARIABLE: run.store.url, RUN_ID_VARIABLE: run.record.run_id}
    Agent(settings, rendezvous, supervisor, environment).run()
    return supervisor.conclude()


def _time_left_s(supervisor: Supervisor, signals: Signals) -> float:
    if signals.is_insistent:
        return 1
    deadline = supervisor.stopping.deadline if supervisor.stopping else math.inf
    return min(_LAST_WRITES_S, max(1, deadline - time.monotonic()))
