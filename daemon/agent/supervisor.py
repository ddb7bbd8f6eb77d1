"""The agent's loop: receives the ranks' messages, checks for faults, and handles coordinator orders."""

import contextlib
from enum import Enum, auto

from msgspec.structs import replace

from ...ops import system
from ...ops.background import run_detached
from ...ops.errors import ExitCode
from ...ops.ipc.messages import Crashed, Fault, FromRank, Plan, Ready, Regroup, SalvageDone, Share, ToRank
from ...storage.backends.probe import probe
from ...storage.backends.store import StorageError, Store
from ...storage.run.record import Peer
from ..control.uploader import Uploader
from ..health.hangs import blame
from ..health.monitor import HealthMonitor
from ..health.reporter import Reporter
from ..net import protocol as p
from ..net.reachability import Reachability
from ..settings import Settings
from ..workers.node import Exit, Node
from ..workers.rank import Rank
from .join_report import JoinReport
from .launches import Launches
from .stopping import Signals, Stopping
from .uplink import Attached, Detached, Uplink


class TickResult(Enum):
    GO_ON = auto()
    RESTART_ALL = auto()
    DONE = auto()


class Supervisor:
    def __init__(
        self,
        settings: Settings,
        me: Peer,
        store: Store,
        node: Node,
        uplink: Uplink,
        health: HealthMonitor,
        reporter: Reporter,
        signals: Signals,
    ) -> None:
        self.end: p.End | None = None
        self.stopping: Stopping | None = None
        self.run_id = ""
        self.launches = Launches(node, reporter)
        self._settings, self._me, self._node, self._uplink = settings, me, node, uplink
        self._store, self._health, self._reporter, self._signals = store, health, reporter, signals
        self._join_report = JoinReport(settings, me, node, self.launches)
        self._uploader = Uploader(store, uplink.send_later, reporter.warn)
        self._reachability = Reachability(settings.timeouts.response_s)
        self._start: p.Start | None = None
        self._next_check = self._next_status = 0.0

    @property
    def spare_nodes(self) -> int:
        return self._reporter.job_status.progress.spare_nodes

    def await_start(self, store_port: int) -> p.Start | None:
        """None if the node is to exit instead."""
        self._node.store, self._join_report.is_idle = (self._me.host, store_port), True
        self._uplink.send(p.Idle(store_port, self._node.memory.held))
        while not (self._start and self._node.can_launch):
            if self.tick() is TickResult.DONE:
                return None
        start, self._start, self._join_report.is_idle = self._start, None, False
        self._node.restarts = start.restarts
        return start

    def tick(self) -> TickResult:
        has_messages = self._uplink.has_messages and not self._start
        timeout_s = 0 if has_messages else max(0, self._next_check - system.now())
        for rank, message in self._node.poll(timeout_s, self._uplink.sources):
            self._handle_signals()
            if not rank.is_exit_expected or isinstance(message, SalvageDone):
                self._receive(rank, message)
        self._handle_signals()
        now = system.now()
        if now >= self._next_check:
            self._next_check = now + self._settings.monitor_interval_s
            self._check(now)
        # A node that is leaving needs a coordinator only to have its state saved.
        self._uplink.advance(now, may_search=not self.stopping or any(r.hello for r in self._node.active))
        while not (self._start or self.end) and (order := self._uplink.next()):
            self._handle_order(order, now)
        if self.stopping and not self.end and self.stopping.is_over(now, self._may_leave):
            self.end = p.End(self.stopping.exit_code)
        if self.end:
            return TickResult.DONE
        return (
            TickResult.RESTART_ALL if not self.stopping and self.launches.advance(now) else TickResult.GO_ON
        )

    def sit_out(self, why: str) -> None:
        """Makes this node join the job as shut out, so that it gets no work."""
        self._join_report.is_shut_out = True
        self._reporter.note("node_shut_out", message=why)

    def kill_all(self) -> None:
        for rank in self._node.ranks.values():
            self._node.kill(rank)

    def _may_leave(self) -> bool:
        coordinator = self._uplink.coordinator
        return (
            not self._uploader.is_busy
            and self._uplink.has_sent_all
            and (not coordinator or coordinator.may_close())
        )

    def _handle_signals(self) -> None:
        if self._signals.first and not self.stopping:
            grace_s = self._settings.timeouts.shutdown_s
            self.stopping, self._start = Stopping(self._signals, grace_s, self._node, self._reporter), None
            if self._uplink.is_attached:
                self._uplink.send(self.stopping.leaving_message())

    def _receive(self, rank: Rank, message: FromRank | Exit) -> None:
        match message:
            case Exit(code=0):
                self._uplink.send(self._health.status(self._reachability.unreachable, bool(self.stopping)))
                self._uplink.send(p.Done(rank.number, rank.progress.step))
            case Crashed(is_node_broken=True) if self._settings.pool.max_nodes > 1:
                self._fail(rank, replace(self._health.diagnose(rank, message), is_node_broken=True))
            case Crashed(exit_code=int(code)):
                self._refuse(rank, p.End(ExitCode(code), message.message, may_be_local=message.may_be_local))
            case SalvageDone():
                self.launches.salvage_done(rank, message)
            case Exit() | Crashed():
                self._fail(rank, self._health.diagnose(rank, message))
            case _:
                if isinstance(message, Share):
                    self._uploader.hold(rank.number, rank.slot_fd, message)
                elif isinstance(message, Ready) and message.fault and message.fault.kind == "peer":
                    self._reachability.suspect()
                elif isinstance(message, Ready) and message.fault and message.fault.kind == "oom":
                    message = replace(message, fault=replace(message.fault, node=self._me.name))
                rank.remember(message)
                self._uplink.send(p.RankMessage(rank.number, message))

    def _refuse(self, rank: Rank, end: p.End) -> None:
        rank.is_exit_expected, rank.failure = True, end
        self._uplink.send(end)

    def _fail(self, rank: Rank, fault: Fault) -> None:
        if self.stopping and fault.traceback and rank.hello:
            self._reporter.warn(f"while stopping, {fault.message}")
        if fault.kind == "hang":
            # It may only be waiting for a hung peer on another node, and hold the last whole state.
            self.launches.salvage_and_kill(rank, system.now())
        elif fault.kind != "crash":
            self._node.kill(rank)
        rank.is_exit_expected = True
        step = fault.step or self._reporter.job_status.progress.step
        rank.failure = p.Failed(rank.number, replace(fault, step=step, node=self._me.name))
        self._uplink.send(rank.failure)

    def _check(self, now: float) -> None:
        job_status = self._reporter.job_status
        self._reporter.show(is_ready=job_status.is_training and not self.stopping)
        if not self.stopping and (failure := self._health.check(job_status, now)):
            self._fail(*failure)
        self._reachability.check(sum(rank.progress.moves for rank in self._node.active), now)
        if self._uplink.coordinator or now >= self._next_status:
            self._next_status = now + self._settings.timeouts.status_s
            self._uplink.send(self._health.status(self._reachability.unreachable, bool(self.stopping)))

    def _handle_order(self, order: p.ToNode | Attached | Detached, now: float) -> None:
        ranks = self._node.ranks
        match order:
            case Attached():
                for message in self._join_report.messages():
                    self._uplink.send(message)
                if self.stopping:
                    self._uplink.send(self.stopping.leaving_message())
            case Detached():
                self._uploader.cancel()
                self._reporter.job_status = replace(self._reporter.job_status, is_training=False)
                for rank in self._node.active:
                    self._send_to_rank(rank, Regroup())
            case p.WriteProof():
                run_detached(lambda: self._write_proof(order), self._reporter.warn)
            case p.Welcome():
                self.run_id = order.run_id
                self._node.memory.admit_run(order.run_id)
            case p.Peers():
                self._reachability.peers = tuple(peer for peer in order.peers if peer != self._me)
            case p.JobStatus():
                self._reporter.job_status = order
            case p.LogEvent():
                self._reporter.log(order.event)
            case p.Start() if not self.stopping:
                self._start = order
            case p.Replace():
                self.launches.replace(order, now)
            case p.Kill():
                self._node.kill(ranks[order.number])
            case p.Halt() if self.stopping:
                self.stopping.halt()
            case p.Halt():
                self._join_report.is_shut_out |= order.for_good
                self.launches.halt(now)
            case p.WindDown():
                self.launches.wind_down()
            case p.SendToRank() if order.number in ranks:
                self._send_to_rank(ranks[order.number], order.message)
            case p.ReportHang() if order.number in ranks and ranks[order.number].is_active:
                self._fail(*blame(ranks[order.number], order.what))
            case p.StartUpload():
                self._uploader.start(order)
            case p.TryStorage():
                run_detached(self._try_storage, self._reporter.warn)
            case p.CancelUpload():
                self._uploader.cancel()
            case p.End():
                self.end = order

    def _try_storage(self) -> None:
        with contextlib.suppress(StorageError):
            probe(self._store)
            self._uplink.send_later(p.StorageWorks())

    def _write_proof(self, order: p.WriteProof) -> None:
        try:
            self._store.write(order.key, b"")
        except StorageError as error:
            # At a fixed address, a node without storage may still run an unchanged script.
            if not (error.refused and self._settings.pool.endpoint):
                return self._reporter.warn(f"this node cannot join the job yet: {error}")
        self._uplink.send_later(p.ProofWritten())

    def _send_to_rank(self, rank: Rank, message: ToRank) -> None:
        if isinstance(message, Plan):
            message = replace(message, in_memory=self._uploader.in_memory(message.checkpoint))
        elif isinstance(message, Regroup) and self.stopping:
            message = replace(message, exit_code=self.stopping.exit_code)
        rank.send(message)
