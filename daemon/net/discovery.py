"""The two ways to find the coordinator: through the journal, or at a fixed address. Both block."""

import contextlib
import itertools
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from ...ops import system
from ...ops.backoff import Backoff
from ...ops.errors import OutlastError, RunInUse, UsageError
from ...ops.quantities import format_duration
from ...ops.telemetry.endpoints import listen
from ...storage.backends.probe import probe
from ...storage.backends.store import StorageError, Store
from ...storage.run.heartbeat import MISSED_BEATS_TO_EXPIRE
from ...storage.run.outsiders import Outsiders
from ...storage.run.record import Peer, RunRecord
from ...storage.run.run import Run
from ..control.election import Election, HandshakeFailure
from ..settings import Settings
from . import addresses
from .connections import NotAdmitted, TlsListener, WithoutTls
from .handshake import HOLD_S, handshake
from .network import Network, RunNetwork
from .protocol import HandshakeRequest, Successors
from .reachability import failures_to_connect
from .traits import digest

_HANDSHAKE_TIMEOUT_S = 1.0
_FIRST_DELAY_S = 0.02
# How long a successor has to write the journal, once it may.
_SUCCESSOR_TIMEOUT_S = 3.0
_UPGRADE = (
    "runs an older release of Outlast, which has no TLS.\n"
    "Stop all of the job's nodes, and start them with this release. The run goes on from its checkpoint."
)


class LeaderDiscovery(ABC):
    def __init__(
        self,
        settings: Settings,
        store: Store,
        me: Peer,
        traits: dict[str, str],
        network: Network,
        warn: Callable[[str], None],
    ) -> None:
        self._settings, self._store, self._me, self._traits = settings, store, me, traits
        self._network, self._warn = network, warn
        # Set once this node holds the fixed address.
        self.listener: TlsListener | None = None

    @property
    def may_win(self) -> bool:
        """False while the search cannot end in a win, so that no other node waits for this one."""
        return True

    def prepare(self, peers: Sequence[Peer], successors: Successors | None) -> None:  # noqa: B027
        """Call it when the job's nodes have changed."""

    @abstractmethod
    def find(self, must_write_first: bool, successors: Successors | None) -> Run | socket.socket:
        """Returns the run if this node is to coordinate, or else a connection to the coordinator.

        `successors` is from the coordinator that this node has just lost.
        """


class JournalDiscovery(LeaderDiscovery):
    def __init__(
        self,
        settings: Settings,
        store: Store,
        me: Peer,
        traits: dict[str, str],
        network: RunNetwork,
        warn: Callable[[str], None],
    ) -> None:
        super().__init__(settings, store, me, traits, network, warn)
        self._run_network = network
        self._beat_s = settings.timeouts.beat_s
        self._expiry_s = MISSED_BEATS_TO_EXPIRE * self._beat_s
        self._election = Election(store, me, settings.rules, digest(traits), self._expiry_s, self._handshake)
        self._outsiders = Outsiders(store)
        self._is_outsider, self._next_beat, self._warning = False, 0.0, ""
        probe(store)
        self._election.precheck()
        network.publish()

    @property
    def may_win(self) -> bool:
        return self._election.may_win

    def prepare(self, peers: Sequence[Peer], successors: Successors | None) -> None:
        self._run_network.expect(peers, successors)

    def find(self, must_write_first: bool, successors: Successors | None) -> Run | socket.socket:
        if successors and not must_write_first and (connection := self._follow(successors)):
            return connection
        delays, self._warning = Backoff(_FIRST_DELAY_S, self._beat_s / 2).delays(), ""
        while True:
            try:
                if must_write_first:
                    probe(self._store)
                    must_write_first = False
                if found := self._election.poll():
                    self._leave_outsiders()
                    return found
                if coordinator := self._election.unreachable_coordinator:
                    self._wait_as_outsider(coordinator)
            except StorageError as error:
                self._warn_once("storage", f"looking for the coordinator: {error}")
            system.sleep(next(delays))

    def _follow(self, successors: Successors) -> socket.socket | None:
        """Reconnects, or waits for an earlier successor to win, without storage. None to use the journal."""
        earlier = list(itertools.takewhile(lambda peer: peer != self._me, successors.peers))
        if not earlier:
            return None
        result = self._connect(successors.coordinator, successors.term, _HANDSHAKE_TIMEOUT_S)
        if not isinstance(result, HandshakeFailure):
            return result
        # A silent coordinator is replaced only once its heartbeat in storage has expired.
        wait_s = _SUCCESSOR_TIMEOUT_S + (self._expiry_s if result is HandshakeFailure.SILENT else 0)
        for peer in earlier:
            result = self._await_win(peer, successors.term + 1, system.now() + wait_s)
            if not isinstance(result, HandshakeFailure):
                self._election.note_reached(peer, successors.term + 1)
                return result
            if result not in (HandshakeFailure.REFUSED, HandshakeFailure.SILENT):
                break  # It is alive and has not won, so only the journal can tell who has.
        return None

    def _await_win(self, peer: Peer, term: int, deadline: float) -> socket.socket | HandshakeFailure:
        timeout_s = HOLD_S + self._settings.monitor_interval_s + _HANDSHAKE_TIMEOUT_S
        while True:
            result = self._connect(peer, term, timeout_s)
            if result is not HandshakeFailure.UNDECIDED or system.now() >= deadline:
                return result
            system.sleep(_FIRST_DELAY_S)

    def _handshake(self, record: RunRecord) -> socket.socket | HandshakeFailure:
        assert record.coordinator
        return self._connect(record.coordinator, record.term, _HANDSHAKE_TIMEOUT_S)

    def _connect(self, peer: Peer, term: int, timeout_s: float) -> socket.socket | HandshakeFailure:
        request = HandshakeRequest(self._me.name, peer.id, term, self._traits)
        try:
            return handshake(self._network, (peer.host, peer.port), request, timeout_s)
        except (NotAdmitted, WithoutTls) as refusal:
            with contextlib.suppress(StorageError):
                self._handle_refusal(peer, refusal)
            return HandshakeFailure.UNTRUSTED

    def _handle_refusal(self, peer: Peer, refusal: NotAdmitted | WithoutTls) -> None:
        network, url = self._run_network, self._store.url
        if isinstance(refusal, WithoutTls):
            # Anyone could send that answer, so it counts only for an agent that has no certificate.
            if not network.has_published(peer.id):
                raise RunInUse(f"the run's coordinator, {peer.name}, {_UPGRADE}")
        elif network.has_published(self._me.id):
            raise RunInUse(
                f"{url} is a copy of a run that is still training: its node {peer.name} does not see what "
                "this one writes.\nTo make the copy a run of its own, run `outlast stop` on the copy first."
            )
        else:
            network.publish()

    def _wait_as_outsider(self, coordinator: Peer) -> None:
        address = addresses.format_address(coordinator.host, coordinator.port)
        message = f"the coordinator {coordinator.name} is alive, but does not answer at {address}"
        self._warn_once(coordinator.id, f"{message}; this node waits. Check the network and --local-addr")
        if system.now() >= self._next_beat:
            self._is_outsider, self._next_beat = True, system.now() + self._beat_s
            others = [each.peer for each in self._outsiders.living() if each.peer != self._me]
            reached = len(others) - len(failures_to_connect(others, _HANDSHAKE_TIMEOUT_S))
            self._outsiders.enter(self._me, 1 + reached)

    def _leave_outsiders(self) -> None:
        if self._is_outsider:
            self._is_outsider = False
            with contextlib.suppress(StorageError):
                self._outsiders.leave(self._me)

    def _warn_once(self, subject: str, message: str) -> None:
        if subject != self._warning:
            self._warning = subject
            self._warn(message)


class FixedDiscovery(LeaderDiscovery):
    """As in torchrun: the coordinator is on the machine that the command line names."""

    def find(self, must_write_first: bool, successors: Successors | None) -> Run | socket.socket:
        pool, rules = self._settings.pool, self._settings.rules
        assert pool.endpoint
        started, delays, has_warned = system.now(), Backoff(_FIRST_DELAY_S, 1).delays(), False
        where = addresses.format_address(*pool.endpoint)
        while (waited_s := system.now() - started) < pool.join_timeout_s:
            self.listener = self.listener or self._try_to_listen(*pool.endpoint)
            if self.listener:
                return Run.open(self._store, rules.script, rules.accept_changes, self._me)
            result = self._connect(pool.endpoint)
            if not isinstance(result, HandshakeFailure):
                return result
            if result is HandshakeFailure.UNTRUSTED and not has_warned:
                has_warned = True
                self._warn(
                    f"whoever answers at {where} has another --secret-file, or is no agent of this release; "
                    "this node keeps trying"
                )
            elif waited_s > self._settings.timeouts.response_s and not has_warned:
                has_warned = True
                self._warn(f"no coordinator answers at {where} yet; this node keeps trying")
            system.sleep(next(delays))
        raise OutlastError(
            f"no coordinator has answered at {where} for {format_duration(pool.join_timeout_s)}.\n"
            "Start `outlast run` on that machine. With a --run-url that all nodes share, any can coordinate."
        )

    def _connect(self, address: tuple[str, int]) -> socket.socket | HandshakeFailure:
        request = HandshakeRequest(self._me.name, "", 0, self._traits)
        try:
            return handshake(self._network, address, request, _HANDSHAKE_TIMEOUT_S)
        except (NotAdmitted, WithoutTls):
            if self._settings.pool.secret:  # Anyone could send that answer.
                return HandshakeFailure.UNTRUSTED
            raise RunInUse(f"the coordinator at {addresses.format_address(*address)} {_UPGRADE}") from None

    def _try_to_listen(self, host: str, port: int) -> TlsListener | None:
        is_host, address = self._settings.pool.is_host, addresses.resolve(host)
        is_here = host == socket.gethostname() or bool(address and addresses.is_local(address))
        if not (is_here if is_host is None else is_host):
            return None
        # Listen on all addresses: for other machines, the name may resolve to any of them, or to a NAT.
        anywhere = "::" if ":" in (address or self._me.host) else "0.0.0.0"
        try:
            where = address if address and addresses.names_loopback(host) else anywhere
            return self._network.guard(listen(where, port, "--master-port"))
        except UsageError:
            if is_host:
                raise UsageError(
                    f"this node is to coordinate, but it cannot listen on port {port}.\n"
                    "Is another node here given --node-rank 0 too? If not, give all nodes another port."
                ) from None
            return None  # Another agent on this machine was first.
