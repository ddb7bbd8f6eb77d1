"""Builds an agent from its parts, runs it, and shuts it down."""

import functools
import math
from collections.abc import Callable

from ...ops import system
from ...ops.cgroup import Cgroup
from ...ops.errors import DeviceLost, ExitCode, OutlastError
from ...ops.imports import importing_for_good
from ...ops.schema.events import new_event
from ...ops.telemetry.endpoints import listen, listen_for_scrapes
from ...ops.telemetry.logs import Log
from ...storage.backends.store import Store
from ...storage.backends.urls import open_store
from ...storage.run.record import Peer
from ...storage.run.run import Run, new_peer
from ..control.run_state import ending
from ..health.memory import MemoryMonitor
from ..health.monitor import HealthMonitor
from ..health.notices import watch_for_notice
from ..health.reporter import Reporter
from ..memory.service import MemoryService
from ..net.addresses import format_address, interface_of, own_address
from ..net.discovery import FixedDiscovery, JournalDiscovery, LeaderDiscovery
from ..net.handshake import HandshakeServer
from ..net.network import Network, RunNetwork, SecretNetwork
from ..net.opening import retry_opening
from ..net.protocol import End
from ..net.traits import traits_of
from ..settings import Settings
from ..workers.launcher import Launcher
from ..workers.node import BAD_DEVICE_ADVICE, Node
from ..workers.output import Output
from .stopping import Signals
from .supervisor import Supervisor, TickResult
from .uplink import Uplink

_LAST_WRITES_S = 10
_OUTPUT_WAIT_S = 0.5
_WITHDRAWING_S = 0.3
_EXITING_S = 1.5


def run_agent(settings: Settings) -> ExitCode:
    # Validate everything before opening the run, so that a usage error leaves no trace in storage.
    store = open_store(settings.run_url)
    warnings: list[str] = []
    host = own_address(settings.pool, warnings.append)
    metrics_listener = listen_for_scrapes(settings.metrics_host, settings.metrics_port)
    store_listener = listen(host, settings.master_port, "--master-port")
    agent_listener = listen(host, 0, "--local-addr") if settings.pool.max_nodes > 1 else None
    me = new_peer(host, agent_listener.getsockname()[1] if agent_listener else 0)
    traits = traits_of(settings) if agent_listener else {}
    log = Log(never_block=True)
    memory = MemoryMonitor(settings.memory_limit_bytes, Cgroup(settings.cgroup_dir))
    reporter = Reporter(me.name, log, memory.limit_bytes, memory.measure)
    reporter.serve(metrics_listener)
    network = _network(settings, store, me, reporter, warnings.append)
    signals = Signals(settings.stop_signals)

    def is_stopping() -> bool:
        return signals.first is not None

    output = Output(settings.output, settings.role, log.terminal, is_stopping)
    launcher = Launcher(settings, type(store).__module__, interface_of(host), reporter.note)
    try:
        service = MemoryService(memory.room_bytes, settings.snapshot_bytes, reporter.warn)
        if network:
            service.serve_nodes(network, listen(host, 0, "--local-addr"))
        node = Node(settings.ranks, launcher, output, service)
        open_run = functools.partial(_run_or_discovery, settings, store, me, traits, network, reporter.warn)
        start = retry_opening(open_run, settings.timeouts.open_s, reporter.warn, signals.sleep_or_exit)
    except BaseException:
        launcher.close()
        raise
    signals.wake = node.wake
    handshakes = HandshakeServer(me.id, traits, network and agent_listener and network.guard(agent_listener))
    uplink = Uplink(settings, handshakes, start, reporter, node.wake)
    health = HealthMonitor(settings.timeouts, node, memory)
    supervisor = Supervisor(settings, me, store, node, uplink, health, reporter, signals)
    reporter.note(
        "started",
        url=store.url,
        ranks=settings.ranks,
        max_nodes=settings.pool.max_nodes,
        metrics_url=f"http://{format_address(*metrics_listener.getsockname()[:2])}/metrics",
        log_dir=output.folder and str(output.folder),
    )
    for warning in warnings:
        reporter.warn(warning)
    if settings.preemption_notice:
        watch_for_notice(
            settings.preemption_notice, settings.preemption_endpoint, signals.preempt, reporter.warn
        )

    end = End(ExitCode.GAVE_UP, "the agent failed")
    try:
        # Imported late, so that the fork server imports torch in parallel with this process.
        with importing_for_good():
            from .elastic import Agent
            from .rendezvous import Rendezvous

        launcher.wait_until_loaded(is_stopping)
        if launcher.warning:
            reporter.warn(launcher.warning)
        if (agent_listener or settings.min_gpus) and (
            problem := node.check_devices(settings.min_gpus, settings.timeouts.start_s, is_stopping)
        ):
            if not (agent_listener and settings.stays_with_bad_device):
                raise DeviceLost(f"{problem}.\n{BAD_DEVICE_ADVICE}")
            supervisor.sit_out(problem)
        if signals.first:
            while supervisor.tick() is not TickResult.DONE:
                pass
        else:
            Agent(settings, Rendezvous(store_listener, settings, supervisor), supervisor, store.url).run()
        assert supervisor.end
        end = supervisor.end
    except OutlastError as error:
        end = End.of(error)
    except Exception as error:
        end = End(ExitCode.GAVE_UP, f"the agent failed: {error!r}")
        raise
    finally:
        supervisor.kill_all()
        reporter.show(is_ready=False)
        output.drain(give_up=_after(_OUTPUT_WAIT_S))
        uplink.close(end, time_left_s(supervisor, signals))
        if (kind := ending(end.exit_code, end.reason)[1]) not in reporter.kinds_logged:
            reporter.log(new_event(kind, reporter.job_status.progress.step, node=me.name, reason=end.reason))
        node.close()
        if network:
            network.close(min(_WITHDRAWING_S, time_left_s(supervisor, signals)))
        # The end of a script's output is often its result, so only a signal cuts this short.
        waited_enough = _after(_OUTPUT_WAIT_S)
        output.drain(give_up=lambda: is_stopping() and waited_enough())
    if error := end.as_error():
        raise error
    return end.exit_code


def _network(
    settings: Settings, store: Store, me: Peer, reporter: Reporter, warn: Callable[[str], None]
) -> Network | None:
    pool = settings.pool
    if pool.max_nodes == 1:
        return None
    if not pool.endpoint:
        return RunNetwork(store, me, reporter.count_stranger)
    if not pool.secret:
        warn(
            "whoever can reach this node can join its job. To keep others out, give all nodes one "
            "--secret-file, or one --run-url"
        )
    return SecretNetwork(pool.secret, reporter.count_stranger)


def _run_or_discovery(
    settings: Settings,
    store: Store,
    me: Peer,
    traits: dict[str, str],
    network: Network | None,
    warn: Callable[[str], None],
) -> Run | LeaderDiscovery:
    if not network:
        return Run.open(store, settings.rules.script, settings.rules.accept_changes, me)
    if isinstance(network, RunNetwork):
        return JournalDiscovery(settings, store, me, traits, network, warn)
    return FixedDiscovery(settings, store, me, traits, network, warn)


def _after(seconds: float) -> Callable[[], bool]:
    deadline = system.now() + seconds
    return lambda: system.now() >= deadline


def time_left_s(supervisor: Supervisor, signals: Signals) -> float:
    if signals.is_forced:
        return 1
    deadline = supervisor.stopping.deadline if supervisor.stopping else math.inf
    return min(_LAST_WRITES_S, max(0.5, deadline - system.now() - _EXITING_S))
