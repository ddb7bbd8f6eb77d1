"""The agent's loop: listen to the ranks, look for faults, and move recovery and stopping along."""

import time
from enum import Enum, auto

from ..ops.errors import ExitCode, OutlastError, UsageError
from ..ops.messages import Crashed, FromRank, StepDone, Trouble
from ..storage.heartbeat import Progress
from ..storage.ledger import Ledger
from . import failures
from .coordinator import Coordinator
from .hangs import HangWatch
from .memory import MemoryWatch
from .node import Exit, Node
from .rank import Rank
from .recovery import Recovery
from .reporter import Reporter
from .settings import Settings
from .stopping import Signals, Stopping

# A signal to every process reaches the ranks and the agent at nearly the same time.
_SIGNAL_SKEW_S = 0.5


class Verdict(Enum):
    GO_ON = auto()
    RESTART_ALL = auto()
    DONE = auto()


class Supervisor:
    def __init__(
        self, settings: Settings, node: Node, reporter: Reporter, memory: MemoryWatch, signals: Signals
    ) -> None:
        now = time.monotonic()
        self._settings, self._node, self._reporter = settings, node, reporter
        self._memory, self._signals = memory, signals
        self._ledger: Ledger = reporter.ledger
        self.coordinator = Coordinator(settings, node, self._ledger, reporter.scribe, now)
        self.stopping: Stopping | None = None
        self._recovery = Recovery(node, self._ledger, self.coordinator)
        self._hangs = HangWatch(settings.timeouts, now)
        self._signalled_at: dict[Rank, float] = {}
        self._next_look = now

    def start(self, environments: dict[int, dict[str, str]]) -> dict[int, int]:
        self._node.start(environments)
        pids = {number: rank.pid for number, rank in self._node.ranks.items()}
        for number, pid in pids.items():
            self._ledger.emit("rank_started", self.step, rank=number, pid=pid)
        return pids

    def tick(self) -> Verdict:
        for rank, news in self._node.poll(max(0, self._next_look - time.monotonic())):
            self.heed_signals()
            self._receive(rank, news)
        self.heed_signals()
        now = time.monotonic()
        if now >= self._next_look:
            self._next_look = now + self._settings.monitor_interval_s
            self._look(now)
        self.coordinator.advance(now)
        if self.stopping:
            return Verdict.DONE if self.stopping.is_over(now, self._signals.is_insistent) else Verdict.GO_ON
        if self._recovery.advance(now):
            return Verdict.RESTART_ALL
        return Verdict.DONE if self._node.is_empty and not self._recovery.is_under_way else Verdict.GO_ON

    def kill_all(self) -> None:
        for rank in self._node.ranks.values():
            self._node.kill(rank)

    def warn(self, message: str) -> None:
        self._ledger.emit("warning", self.step, message=message)

    def conclude(self) -> tuple[ExitCode, str]:
        """Once the verdict is DONE: the exit code, and why the run has not finished if that is not plain."""
        plan, saved = self.coordinator.plan, self._ledger.run.confirmed.checkpoints
        if saved and self.step > saved[-1].step:
            self.warn(f"steps {saved[-1].step + 1} to {self.step} could not be saved")
        if self.stopping:
            return self.stopping.exit_code, ""
        if self._uses_trainer and not (plan and plan.action == "finish"):
            return ExitCode.OK, "the script exited before its loop had ended"
        return ExitCode.OK, ""

    @property
    def progress(self) -> Progress:
        if self._uses_trainer:
            return self.coordinator.planner.progress(self._settings.ranks)
        return Progress(self.step, world_size=self._settings.ranks)

    @property
    def step(self) -> int:
        """Finished updates. For an unchanged script, optimizer steps since it was last started."""
        if self._uses_trainer:
            return self.coordinator.planner.step
        return max(0, min((rank.beacon.step for rank in self._node.ranks.values()), default=0) - 1)

    @property
    def _uses_trainer(self) -> bool:
        return bool(self._ledger.hello or self._ledger.run.record.identity)

    def heed_signals(self) -> None:
        if self._signals.first and not self.stopping:
            grace_s, now = self._settings.timeouts.shutdown_s, time.monotonic()
            self.stopping = Stopping(self._signals, grace_s, self._node, self._ledger, self.coordinator, now)

    def _receive(self, rank: Rank, news: FromRank | Exit) -> None:
        if rank.is_written_off:
            return
        match news:
            case Exit(code=0):
                self.coordinator.lose(rank, on_purpose=True)
            case Exit():
                self._fail(rank, self._diagnose(rank, str(news)))
            case Crashed(exit_code=int(code)):
                raise (UsageError if code == ExitCode.USAGE else OutlastError)(news.message)
            case Crashed():
                self._fail(rank, self._diagnose(rank, f"raised {news.message}", news))
            case _:
                if isinstance(news, StepDone):
                    self._hangs.step_done()
                self.coordinator.receive(rank, news, time.monotonic())

    def _diagnose(self, rank: Rank, what: str, crashed: Crashed | None = None) -> Trouble:
        trouble = failures.crash(rank, self._step_of(rank), what, crashed.traceback if crashed else "")
        if crashed and crashed.out_of_memory:
            message = trouble.message
        elif ("SIGKILL" in what or "Killed" in what) and self._memory.kernel_just_killed(time.monotonic()):
            message = f"{trouble.message} when the kernel ran out of memory"
        else:
            return trouble
        return self._out_of_memory(rank, message, trouble.traceback)

    def _out_of_memory(self, rank: Rank, message: str, traceback: str = "") -> Trouble:
        report = self._memory.report(list(self._node.ranks.values()))
        return failures.out_of_memory(rank, self._step_of(rank), message, report, traceback)

    def _step_of(self, rank: Rank) -> int:
        return rank.beacon.step or self.step

    def _fail(self, rank: Rank, trouble: Trouble) -> None:
        if self.stopping:
            if trouble.traceback and self.coordinator.is_in_loop(rank):
                self.warn(f"while stopping, {trouble.message}")
            rank.is_written_off = True
            self.coordinator.lose(rank)
        else:
            self._recovery.failed(rank, trouble, time.monotonic())

    def _look(self, now: float) -> None:
        active = self._node.active
        all_present = len(active) == self._settings.ranks
        is_ready = self.coordinator.is_training if self._uses_trainer else all_present
        self._reporter.show(
            self.progress, self.coordinator.planner.generation, is_ready and not self.stopping
        )
        if self.stopping:
            return
        self._signalled_at = {
            rank: self._signalled_at.get(rank, now) for rank in active if rank.beacon.signal
        }
        # A rank that is on its way out still holds its memory.
        nobody_leaving = all(
            rank.is_active or rank.exit_code is not None for rank in self._node.ranks.values()
        )
        if nobody_leaving and (over := self._memory.look(active, now)):
            self._fail(over[0], self._out_of_memory(*over))
        elif hung := self._hangs.look(active, now, self._uses_trainer, all_present):
            self._fail(*hung)
        elif signalled := [rank for rank, at in self._signalled_at.items() if now - at > _SIGNAL_SKEW_S]:
            rank = signalled[0]
            self._fail(rank, failures.crash(rank, self._step_of(rank), str(Exit(-rank.beacon.signal))))
