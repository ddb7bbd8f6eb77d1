"""Under plain `python` there is no agent, so the one rank drives a control core in its own process."""

import contextlib
import functools
import math
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from ...daemon.control import inputs
from ...daemon.control.committer import Committer
from ...daemon.control.core import ControlCore, CoreSettings
from ...daemon.control.effects import Commit, Effect, FlushJournal, RankId, Send, Upload
from ...daemon.control.inputs import Goal, TermPhase
from ...daemon.control.maintenance import RunMaintenance
from ...daemon.control.placement import Placement
from ...daemon.control.run_state import STOPPED_BY_HAND, Rules, RunState
from ...daemon.control.uploader import StartUpload, Uploader, UploadReport
from ...ops import system
from ...ops.errors import ExitCode, OutlastError, UsageError, format_error
from ...ops.ipc.agent_channel import RUN_URL_VARIABLE
from ...ops.ipc.messages import FromRank, Hello, Plan, Ready, Regroup, Share, StepDone
from ...ops.ipc.rank_progress import RankProgress
from ...ops.quantities import parse_count, parse_duration, parse_switch
from ...ops.schema.events import new_event
from ...ops.telemetry.logs import Log
from ...storage.backends.retry import DEFAULT_SAVE_TIMEOUT_S, retry_briefly
from ...storage.backends.urls import default_url, open_store
from ...storage.checkpoint.slot import new_slot
from ...storage.run.eventlog import EventLog
from ...storage.run.record import Retention
from ...storage.run.run import Run
from .link import Link

_CHECK_EVERY_S = 0.1
_LAST_WRITES_S = 10
# The last term that this process has begun, by run URL.
_last_terms: dict[str, int] = {}


class _ThisNode:
    name, store, memory = "", ("", 0), ("", 0)


class SoloLink(Link):
    def __init__(self, run_url: str | os.PathLike[str] | None) -> None:
        script = os.path.basename(sys.argv[0]).lstrip("-") or "interactive"
        store = open_store(run_url or os.environ.get(RUN_URL_VARIABLE) or default_url(script))
        rules = Rules(
            script=script,
            accept_changes=setting("ACCEPT_CHANGES", parse_switch, False),
            retention=Retention(
                setting("KEEP_LAST", lambda text: parse_count(text, 1), Retention().keep_last),
                setting("KEEP_EVERY", lambda text: parse_count(text, 1), None),
            ),
        )
        self._timeout_s = setting("SAVE_TIMEOUT", parse_duration, DEFAULT_SAVE_TIMEOUT_S)
        # A script names a URL again to resume it, and so does a notebook's cell that is run again.
        is_interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules
        self._is_rerun_likely = bool(run_url) or is_interactive or rules.accept_changes
        self._store, self._rules, self._log = store, rules, Log()
        self._rank = RankId(_ThisNode(), 0)
        # Guards the core. Storage threads call the core too, so that a commit never waits for a slow step.
        self._changed = threading.Condition()
        self._plan: Plan | None = None
        # From a storage thread, to be raised on the training thread.
        self._error: BaseException | None = None
        self._maintenance: RunMaintenance | None = None
        self._stop_code: ExitCode | None = None
        self._open_run()
        super().__init__(RankProgress(), new_slot(), store.url, self._run_state.run.record.run_id)
        weakref.finalize(self, os.close, self.slot_fd)

    def may_be_rerun(self, is_alike: bool) -> bool:
        return is_alike or self._is_rerun_likely

    def fixed_settings(self) -> list[dict[str, str]]:
        return self._run_state.run.record.fixed_settings()

    def send(self, message: FromRank) -> None:
        if isinstance(message, Hello) and _last_terms[self.url] != self._run_state.run.record.term:
            self._open_run()  # The script has made another Trainer or Guard for this run since.
        core = self._core
        with self._changed:
            if isinstance(message, Share):
                self._uploader.hold(self._rank.number, self.slot_fd, message)
            core.receive(self._rank, message, system.now())
            if isinstance(message, Hello):
                if refusal := core.admission.mismatches.get(self._rank.node):
                    raise refusal
                self._maintenance = self._start_maintenance()
            elif isinstance(message, StepDone):
                self._after_step()

    def next_plan(self, ready: Ready) -> Plan:
        core, stopping_since = self._core, math.inf
        with self._changed:
            core.receive(self._rank, ready, system.now())
            while True:
                if self._stop_code:
                    core.apply(inputs.GoalSet(Goal.STOP))
                self._advance()
                if plan := self._take_plan():
                    return plan
                if core.state.goal is Goal.STOP:
                    if core.has_saved_all:
                        return core.planner.exit_plan(self._stop_code or ExitCode.OK)
                    # The core sets no deadline for a stop. It relies on an agent's grace period for that.
                    stopping_since = min(stopping_since, system.now())
                if self._stalled_s(stopping_since) > self._timeout_s:
                    raise self._committer.health.timed_out(self._timeout_s)
                self._changed.wait(_CHECK_EVERY_S)

    def on_signal(self, number: int) -> None:
        if self._stop_code and number == signal.SIGINT:
            self.exit_code = 0  # A second Ctrl-C does not wait for a save.
            raise KeyboardInterrupt
        self._stop_code = self._stop_code or ExitCode.for_signal(number)
        self._receive(Regroup(self.progress.step, self._stop_code))
        self.interrupt_pause()

    def leave(self, error: BaseException | None) -> None:
        core = self._core
        with self._changed:
            since, limit_s = system.now(), self._timeout_s if error is None else _LAST_WRITES_S
            while core.snapshots.progressed_at and not self._error and self._stalled_s(since) < limit_s:
                self._changed.wait(_CHECK_EVERY_S)
            core.start_over()
            self._close_run(error)
        maintenance = self._maintenance or self._start_maintenance()
        maintenance.progress, self._maintenance = core.planner.progress(1), None
        maintenance.close(_LAST_WRITES_S)

    def _open_run(self) -> None:
        store, rules = self._store, self._rules
        run = retry_briefly(
            lambda: Run.open(store, rules.script, rules.accept_changes),
            lambda message: self._log.event(new_event("warning", 0, message=message)),
        )
        _last_terms[store.url] = term = run.record.term
        self._events = EventLog(store, term)
        self._run_state = RunState(run, rules, self._emit)
        self._committer = Committer(self._run_state, self._events)
        self._uploader = Uploader(store, self._on_upload_report, self._warn)
        settings, health = CoreSettings(save_timeout_s=self._timeout_s), self._committer.health
        self._core = ControlCore(settings, self._run_state, health, Placement(), self._perform, system.now())
        self._core.apply(inputs.TermMoved(TermPhase.ACTIVE))
        self._emit("started", self._core.planner.step, url=store.url, run_id=run.record.run_id, term=term)

    def _stalled_s(self, waiting_since: float) -> float:
        return system.now() - max(waiting_since, self._core.snapshots.progressed_at or 0)

    def _close_run(self, error: BaseException | None) -> None:
        run_state, requests = self._run_state, self._core.requests
        step, exit_code = self._core.planner.step, self._stop_code
        if exit_code == ExitCode.PREEMPTED:
            run_state.preempted(step, "the process was told to stop")
            run_state.goodput.lose_time_to("preempted")
        requests.answer_saves(step)
        if requests.is_stopping and not exit_code and isinstance(error, SystemExit):
            run_state.close(ExitCode.OK, step, STOPPED_BY_HAND)
        elif error and not exit_code:
            code = error.exit_code if isinstance(error, OutlastError) else ExitCode.GAVE_UP
            run_state.close(code, step, str(error) or type(error).__name__)
        elif run_state.is_phase_finished and not exit_code:
            run_state.leave_as_it_was()
        else:
            run_state.close(exit_code or ExitCode.OK, step)

    def _start_maintenance(self) -> RunMaintenance:
        return RunMaintenance(self._run_state.run, self._committer, self._core.planner.progress(1))

    def _after_step(self) -> None:
        core, maintenance = self._core, self._maintenance
        assert maintenance
        maintenance.check()
        maintenance.progress = core.planner.progress(1)
        for request in maintenance.requests():
            core.request(request, core.planner.step)
        core.requests.answer_saves(core.planner.step)
        self._advance()

    def _advance(self) -> None:
        if self._error:
            raise self._error
        self._core.advance(system.now())

    def _take_plan(self) -> Plan | None:
        plan, self._plan = self._plan, None
        if plan and self._stop_code and self._core.state.goal is Goal.CONTINUE:
            self._receive(Regroup(-1, self._stop_code))  # A signal came while the plan was being made.
        return plan

    def _perform(self, effect: Effect[_ThisNode]) -> None:
        match effect:
            case Send(message=Regroup() as regroup):
                self._receive(replace(regroup, exit_code=self._stop_code or 0))
            case Send(message=message):
                self._receive(message)
                if isinstance(message, Plan):
                    self._plan = message
            case Upload(order=StartUpload() as order):
                self._uploader.start(order)
            case Upload():
                self._uploader.cancel()
            case _:
                self._committer.perform(effect, self._on_completed)

    def _on_upload_report(self, report: UploadReport) -> None:
        with self._from_storage_thread():
            self._core.receive_upload(self._rank.node, report, system.now())

    def _on_completed(self, effect: Commit | FlushJournal, error: BaseException | None) -> None:
        with self._from_storage_thread():
            self._core.completed(effect, error)

    @contextlib.contextmanager
    def _from_storage_thread(self) -> Iterator[None]:
        with self._changed:
            try:
                yield
            except Exception as error:
                self._error = self._error or error
            self._changed.notify_all()

    def _warn(self, message: str) -> None:
        self._emit("warning", self._core.planner.step, message=message)

    def _emit(self, kind: str, step: int, **details: Any) -> None:
        event = new_event(kind, step, **details)
        self._log.event(event)
        self._events.add(event)


@functools.cache
def explain_errors() -> None:
    """Makes an uncaught OutlastError exit with the message and exit code that `outlast run` would give."""
    earlier = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        if not isinstance(error, OutlastError) or hasattr(sys, "ps1"):
            return earlier(kind, error, traceback)
        sys.stderr.write(format_error(error))
        sys.exit(error.exit_code)

    sys.excepthook = hook


def setting(name: str, parse: Callable[[str], Any], default: Any) -> Any:
    text = os.environ.get(f"OUTLAST_{name}", "").strip()
    try:
        return parse(text) if text else default
    except ValueError as error:
        raise UsageError(f"OUTLAST_{name}: {error}.") from None
