"""Runs a drill's two jobs, and prints the comparison."""

import contextlib
import operator
import random
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import xxhash

from ...daemon.control.run_state import DEFAULT_MAX_RESTARTS
from ...daemon.net.message_socket import MessageSocket
from ...ops.errors import ExitCode, OutlastError, UsageError
from ...ops.ipc.drill_channel import Resume, Stepped
from ...ops.signals import handle_signals
from ...ops.telemetry.terminal import STDOUT, Terminal
from ..common.parsing import one_line
from .causes import explain
from .history import Distance, History, distance, first_difference
from .injector import FaultInjector, Injection
from .job import Job, Recipe
from .schedule import ADD, FALLBACK_FAULTS, FAULTS, NEED_A_TRAINER, NODE_LOSSES, schedule

_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
_LEAST_STEP_TIMEOUT_S = 3
_STEP_TIMEOUT_MARGIN = 5
# A short drill barely moves the weights, so a tolerance relative to their norm alone would miss errors.
_TOLERANCE = Distance(of_norm=1e-3, of_movement=0.02)


@dataclass(frozen=True)
class Outcome:
    # The last lines that the script printed under faults.
    output: list[str]
    calm_weights: str
    faulted_weights: str
    # Where the runs diverge and why, if they ended differently.
    difference: str | None
    # How far apart they ended, for a script whose result need not be bit-exact.
    distance: Distance | None


class Drill:
    def __init__(self, recipe: Recipe, faults: Sequence[str] | None, seed: int) -> None:
        self._recipe, self._faults, self._rng = recipe, faults, random.Random(seed)
        self._terminal = Terminal()
        self._has_trainer = self._can_resize = False

    def say(self, text: str = "") -> None:
        self._terminal.say(text, STDOUT)

    def run(self) -> Outcome:
        # Exit through SystemExit, to kill the agents. They have their own sessions, and miss these signals.
        handle_signals(_ENDING_SIGNALS, _exit_once)
        if self._recipe.pool.max_nodes == 1 and (asked := {*NODE_LOSSES, ADD} & set(self._faults or ())):
            raise UsageError(f"--faults: {min(asked)} needs --nnodes with a MAX of 2 or more.")
        with tempfile.TemporaryDirectory(prefix="outlast-drill-") as scratch:
            try:
                calm = self._run_calm(Path(scratch))
                faulted, job = self._run_faulted(calm, Path(scratch))
            finally:
                handle_signals(_ENDING_SIGNALS, lambda *_: None)
        diverged = first_difference(calm, faulted, self._has_trainer, has_ended=True)
        return Outcome(
            output=[line for agent in job.agents for line in agent.output],
            calm_weights=xxhash.xxh3_128_hexdigest(calm.final.hashes),
            faulted_weights=xxhash.xxh3_128_hexdigest(faulted.final.hashes),
            distance=distance(calm, faulted),
            difference=diverged and explain(*diverged, self._has_trainer, job.events("skip", "split")),
        )

    def conclude(self, outcome: Outcome) -> None:
        self.say(f"\nweights after the calm run:  {outcome.calm_weights}")
        self.say(f"weights after the faults:    {outcome.faulted_weights}")
        apart = outcome.distance
        if outcome.difference and apart and all(map(operator.le, apart, _TOLERANCE)):
            return self.say(
                f"Alike to about {apart.of_norm:.0e} of their norm. The same bits are not promised here."
            )
        if outcome.difference:
            raise OutlastError(f"the two runs ended with different weights.\n{outcome.difference}")
        self.say("Identical, bit for bit.")

    def _run_calm(self, scratch: Path) -> History:
        nodes = self._recipe.pool.min_nodes
        self.say(f"\n1. A calm run, on {_count(nodes, 'node')} of {_count(self._recipe.ranks, 'rank')}")
        with contextlib.closing(Job("calm", self._recipe, self._flags(nodes, {}), scratch)) as job:
            self._follow(job, history := History(), None, None)
        if not history.last:
            raise UsageError(
                "the script took no optimizer step, so there is nothing to drill.\n"
                "If it found a finished checkpoint of its own, move that away."
            )
        self._has_trainer = history.last.step is not None
        self._can_resize = self._has_trainer and history.last.can_resize
        return history

    def _run_faulted(self, calm: History, scratch: Path) -> tuple[History, Job]:
        least = self._recipe.pool.min_nodes
        # If the result may depend on the world size, added nodes are only spares.
        most = self._recipe.pool.max_nodes if self._can_resize else least
        pool = max(most, least + 1) if most > 1 else 1
        planned = schedule(self._choose_faults(pool), calm.final.step, least, pool, self._rng)
        # An unchanged script may never reset its restart budget, so allow one more restart for each fault.
        defaults = {"max-restarts": str(DEFAULT_MAX_RESTARTS + len(planned)), "heartbeat-timeout": "4s"}
        if self._has_trainer:
            timeout_s = max(_LEAST_STEP_TIMEOUT_S, _STEP_TIMEOUT_MARGIN * max(calm.step_times))
            defaults["step-timeout"] = f"{timeout_s:.0f}"

        self.say("\n2. The same run, under faults")
        self.say(f"   {'after step':<12}{'fault':<18}{'on':<20}{'agents':<8}{'stalled':<10}steps redone")
        with contextlib.closing(Job("faults", self._recipe, self._flags(most, defaults), scratch)) as job:
            injector = FaultInjector(
                job, planned, replace(self._recipe.pool, max_nodes=most), self._rng, self._show
            )
            history = History()
            try:
                self._follow(job, history, injector, calm.final.step)
            except OutlastError as error:
                if history.moments and (
                    diverged := first_difference(calm, history, self._has_trainer, has_ended=False)
                ):
                    raise OutlastError(f"{error}\n{explain(*diverged, self._has_trainer, [])}") from None
                raise
        if not injector.is_complete:
            raise OutlastError(
                "the run under faults ended before all of them had struck and been survived.\n"
                "Did it resume from a checkpoint of the calm run? They share any with an absolute path."
            )
        return history, job

    def _flags(self, most: int, defaults: dict[str, str]) -> dict[str, str]:
        own = {"nnodes": f"{self._recipe.pool.min_nodes}:{most}", "rdzv-conf": "last_call_timeout=0"}
        return defaults | self._recipe.flags | own

    def _choose_faults(self, pool: int) -> Sequence[str]:
        def obstacle(fault: str) -> str | None:
            if fault in NEED_A_TRAINER and not self._has_trainer:
                return "a script with a Trainer or a Guard"
            needs_nodes = fault in (*NODE_LOSSES, ADD) and pool == 1
            return (
                f"--nnodes with a {'MAX' if self._can_resize else 'MIN'} of 2 or more"
                if needs_nodes
                else None
            )

        for fault in self._faults or ():
            if needed := obstacle(fault):
                raise UsageError(f"--faults: {fault} needs {needed}.")
        possible = [fault for fault in FAULTS if not obstacle(fault) and fault not in (ADD, *FALLBACK_FAULTS)]
        return self._faults or self._rng.sample(possible, len(possible))

    def _follow(
        self, job: Job, history: History, injector: FaultInjector | None, total_steps: int | None
    ) -> None:
        started = time.monotonic()
        held: list[tuple[MessageSocket, Stepped, Resume]] = []
        for _ in range(self._recipe.pool.min_nodes):
            job.add_node()
        try:
            while not job.is_over:
                for connection, stepped in job.listen(timeout_s=0.05):
                    step = history.add(stepped, injector and injector.last_fault, now := time.monotonic())
                    held.append(
                        (connection, stepped, injector.on_step(stepped, step, now) if injector else Resume())
                    )
                    if stepped.loss is not None:
                        self._terminal.show_progress(step, stepped.total_steps, stepped.loss)
                if injector:
                    injector.check()
                while held and not (injector and injector.is_holding(held[0][1], time.monotonic())):
                    connection, _, resume = held.pop(0)
                    connection.send(resume)
                job.show_held(bool(held))
        finally:
            self._terminal.hide_progress()
        if history.last:
            self.say(f"   {_summary(history, total_steps, time.monotonic() - started)}")

    def _show(self, injection: Injection) -> None:
        redone = injection.steps_redone if self._has_trainer else "-"
        stall = f"{injection.stall_s:.2f} s"
        what = f"{injection.step:<12}{injection.fault:<18}{one_line(injection.target):<20}"
        self.say(f"   {what}{injection.nodes:<8}{stall:<10}{redone}")


def _exit_once(received: int, _frame: object) -> None:
    # `timeout` signals twice, as people do, and a second exit would cut the clean-up short.
    handle_signals(_ENDING_SIGNALS, lambda *_: None)
    sys.exit(ExitCode.INTERRUPTED if received == signal.SIGINT else ExitCode.PREEMPTED)


def _summary(history: History, calm_steps: int | None, seconds: float) -> str:
    assert history.last
    usual_ms = history.usual_step_s * 1000
    text = f"{_count(history.steps_done, 'step')} in {seconds:.0f} s, usually {usual_ms:.0f} ms each"
    if calm_steps and history.steps_done > calm_steps:
        text += f"; {history.steps_done - calm_steps} of them redone"
    if history.first_loss is not None and history.last.loss is not None:
        text += f"; the loss went from {history.first_loss:.2f} to {history.last.loss:.2f}"
    return text


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
