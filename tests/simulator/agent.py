"""One agent, put together from the real parts as `run_agent` does it."""

from outlast.daemon.agent.main import time_left_s
from outlast.daemon.agent.stopping import Signals
from outlast.daemon.agent.supervisor import Supervisor, TickResult
from outlast.daemon.agent.uplink import Uplink
from outlast.daemon.health.reporter import Reporter
from outlast.daemon.net.discovery import JournalDiscovery
from outlast.daemon.net.handshake import HandshakeServer
from outlast.daemon.net.opening import retry_opening
from outlast.daemon.net.protocol import End
from outlast.ops.errors import OutlastError
from outlast.storage.run.record import Peer

from .network import PORT, Listener
from .node import SimulatedHealth, SimulatedNode


class Agent:
    def __init__(self, job, name):
        self._job, self.host = job, job.network.add_host(name)
        self.node = SimulatedNode(job, self.host, job.settings.ranks)
        self.signals, self._uplink = Signals(()), None
        self.terminal = self
        job.scheduler.spawn(self._run, self.host)

    @property
    def is_coordinator(self):
        return bool(self._uplink and self._uplink.coordinator)

    @property
    def tally(self):
        return self._uplink.coordinator._run_state.goodput.tally

    @property
    def successors(self):
        """The agents that it expects to stand first, in order."""
        named = self._uplink._successors.peers
        return [agent for peer in named for agent in self._job.agents if agent.host.name == peer.name]

    def end(self, is_silent=False):
        for rank in () if is_silent else self.node.ranks.values():
            self.node.kill(rank)
        self._job.network.end(self.host, is_silent)
        self._job.agent_ended(self)

    def event(self, event):
        self._job.event_logged(self, event)

    def progress(self, *_):
        pass

    hide_progress = progress

    def _run(self):
        job, settings, node, name = self._job, self._job.settings, self.node, self.host.name
        me, reporter = Peer(name, name, name, PORT), Reporter(name, self, None, int)
        handshakes = HandshakeServer(me.id, {}, Listener(self.host))
        try:
            discovery = retry_opening(
                lambda: JournalDiscovery(settings, job.store, me, {}, job.network, reporter.warn),
                settings.timeouts.open_s,
                reporter.warn,
                self.signals.sleep_or_exit,
            )
        except SystemExit:
            return self.end()
        self.signals.wake = node.wake
        self._uplink = Uplink(settings, handshakes, discovery, reporter, node.wake)
        health = SimulatedHealth(node)
        supervisor = Supervisor(settings, me, job.store, node, self._uplink, health, reporter, self.signals)
        self.host.uploader = supervisor._uploader
        try:
            end = self._supervise(supervisor)
        except OutlastError as error:
            end = End.of(error)
        supervisor.kill_all()
        self._uplink.close(end, time_left_s(supervisor, self.signals))
        job.trace(self.host, "exits", end)
        job.invariants.agent_exited(end)
        self.end()

    def _supervise(self, supervisor):
        while start := supervisor.await_start(0):
            ranks = {
                number: {"RANK": start.first_rank + number} for number in range(self._job.settings.ranks)
            }
            supervisor.launches.start(ranks, is_late=start.store is None)
            while (result := supervisor.tick()) is TickResult.GO_ON:
                pass
            if result is TickResult.DONE:
                break
        return supervisor.end
