"""Under plain `python` there is no agent, so the one rank plans for itself and writes its own checkpoints."""

import concurrent.futures
import functools
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from msgspec.structs import replace

from ...daemon.control.committer import Committer
from ...daemon.control.maintenance import RunMaintenance
from ...daemon.control.operator_queue import OperatorQueue
from ...daemon.control.planner import Planner
from ...daemon.control.run_state import STOPPED_BY_HAND, Rules, RunState
from ...ops.background import in_background
from ...ops.errors import ExitCode, OutlastError, UsageError, format_error
from ...ops.ipc.agent_channel import RUN_URL_VARIABLE
from ...ops.ipc.messages import (
    FromRank,
    Hello,
    Plan,
    RankEvent,
    Ready,
    Recorded,
    Regroup,
    RegroupSoon,
    Restored,
    SaveDelayed,
    SaveNow,
    Share,
    StepDone,
    Uploaded,
)
from ...ops.ipc.rank_progress import RankProgress
from ...ops.quantities import parse_count, parse_duration, parse_switch
from ...ops.schema.events import new_event
from ...ops.telemetry.logs import Log
from ...storage.backends.retry import DEFAULT_SAVE_TIMEOUT_S
from ...storage.backends.urls import default_url, open_store
from ...storage.checkpoint.slot import new_slot
from ...storage.run.eventlog import EventLog
from ...storage.run.record import Retention
from ...storage.run.run import Run
from .link import Link


class SoloLink(Link):
    def __init__(self, run_url: str | os.PathLike[str] | None) -> None:
        script = os.path.basename(sys.argv[0]).lstrip("-") or "interactive"
        store = open_store(run_url or os.environ.get(RUN_URL_VARIABLE) or default_url(script))
        rules = Rules(
            script=script,
            accept_changes=_setting("ACCEPT_CHANGES", parse_switch, False),
            retention=Retention(
                _setting("KEEP_LAST", lambda text: parse_count(text, 1), Retention().keep_last),
                _setting("KEEP_EVERY", lambda text: parse_count(text, 1), None),
            ),
        )
        self._timeout_s = _setting("SAVE_TIMEOUT", parse_duration, DEFAULT_SAVE_TIMEOUT_S)
        run = Run.open(store, script, rules.accept_changes)
        super().__init__(RankProgress(), new_slot(), store.url, run.record.run_id)
        weakref.finalize(self, os.close, self.slot_fd)
        self._log, self._events = Log(), EventLog(store, run.record.term)
        self._run_state = RunState(run, rules, self._emit)
        self._planner = Planner(self._run_state, self._timeout_s)
        self._committer = Committer(self._run_state, self._events)
        self._queue = OperatorQueue(self._run_state)
        self._upload: tuple[int, Future[Any]] | None = None
        # Keeps the end of an upload from falling between a plan's making and its taking effect.
        self._freeing = threading.Lock()
        self._maintenance: RunMaintenance | None = None
        self._stop_code: ExitCode | None = None
        self._emit("started", self._planner.step, url=store.url, run_id=self.run_id, term=run.record.term)

    def send(self, message: FromRank) -> None:
        match message:
            case Hello():
                self._run_state.accept_hello(message)
                self._maintenance = RunMaintenance(
                    self._run_state.run, self._committer, self._planner.progress(1)
                )
            case StepDone():
                self._planner.hear(message)
                self._uploading_step()
                assert self._maintenance
                self._maintenance.check()
                self._maintenance.progress = self._planner.progress(1)
                self._heed_requests(self._maintenance)
            case Recorded() | RankEvent() | Restored() | SaveDelayed():
                self._planner.hear(message)
            case Share():
                self._upload = (message.position.step, in_background(lambda: self._save(message)))

    def next_plan(self, ready: Ready) -> Plan:
        self._settle(ready)
        self._planner.absorb([ready], fault_is_known=False)
        while True:
            self._settle(replace(ready, fault=None, finished=False))
            if self._run_state.has_unjournalled_decision:
                self._await(self._committer.journal())
            exit_code = self._exit_wanted
            with self._freeing:
                plan = self._planner.plan([ready], self._uploading_step(), exit_code)
                self._receive(plan)
            if exit_code == self._exit_wanted:  # Else a signal came meanwhile.
                self._planner.issue(plan)
                return plan

    def on_signal(self, number: int) -> None:
        if self._stop_code and number == signal.SIGINT:
            self.exit_code = 0  # A second Ctrl-C does not wait for a save.
            raise KeyboardInterrupt
        self._stop_code = self._stop_code or ExitCode.for_signal(number)
        self._receive(Regroup(self.progress.step, self._stop_code))
        self.interrupt_pause()

    def leave(self, error: BaseException | None) -> None:
        if self._upload:
            concurrent.futures.wait([self._upload[1]], self._timeout_s if error is None else 10)
        step, exit_code = self._planner.step, self._stop_code
        if exit_code == ExitCode.PREEMPTED:
            self._run_state.preempted(step, "the process was told to stop")
            self._run_state.goodput.lose_time_to("preempted")
        self._queue.answer_saves(step)
        if self._exit_wanted == ExitCode.OK and isinstance(error, SystemExit):
            self._run_state.close(ExitCode.OK, step, STOPPED_BY_HAND)
        elif error and not exit_code:
            code = error.exit_code if isinstance(error, OutlastError) else ExitCode.GAVE_UP
            self._run_state.close(code, step, str(error) or type(error).__name__)
        else:
            self._run_state.close(exit_code or ExitCode.OK, step)
        maintenance = self._maintenance or RunMaintenance(
            self._run_state.run, self._committer, self._planner.progress(1)
        )
        maintenance.progress, self._maintenance = self._planner.progress(1), None
        maintenance.close(timeout_s=10)

    @property
    def _exit_wanted(self) -> ExitCode | None:
        return self._stop_code or (ExitCode.OK if self._queue.is_stopping else None)

    def _heed_requests(self, maintenance: RunMaintenance) -> None:
        queue, step = self._queue, self._planner.step
        for request in maintenance.requests():
            if queue.take(request, step) or queue.is_stopping:
                self._receive(RegroupSoon())
        queue.answer_saves(step)
        if queue.step_to_save is not None:
            self._receive(SaveNow(queue.step_to_save - 1))

    def _emit(self, kind: str, step: int, **details: Any) -> None:
        event = new_event(kind, step, **details)
        self._log.event(event)
        self._events.add(event)

    def _save(self, share: Share) -> None:
        self._committer.save(share, self.slot_fd)
        with self._freeing:
            self._receive(Uploaded(self._run_state.frozen_digest))

    def _settle(self, ready: Ready) -> None:
        is_leaving = self._exit_wanted is not None
        if self._upload and (is_leaving or self._planner.waits_for_upload([ready], self._upload[0])):
            self._await(self._upload[1])

    def _uploading_step(self) -> int | None:
        """Raises what the last upload raised."""
        if self._upload and self._upload[1].done():
            self._upload[1].result()
            return None
        return self._upload[0] if self._upload and not self.slot_is_free.is_set() else None

    def _await(self, future: Future[Any]) -> None:
        try:
            future.result(self._timeout_s)
        except concurrent.futures.TimeoutError:
            raise self._committer.timed_out(self._timeout_s) from None


@functools.cache
def explain_errors() -> None:
    """An uncaught error of ours ends the script with the message and exit code that `outlast run` gives."""
    earlier = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        if not isinstance(error, OutlastError) or hasattr(sys, "ps1"):
            return earlier(kind, error, traceback)
        sys.stderr.write(format_error(error))
        sys.exit(error.exit_code)

    sys.excepthook = hook


def _setting(name: str, parse: Callable[[str], Any], default: Any) -> Any:
    text = os.environ.get(f"OUTLAST_{name}")
    try:
        return parse(text) if text else default
    except ValueError as error:
        raise UsageError(f"OUTLAST_{name}: {error}.") from None
