"""What Trainer and Guard share: a `for` loop that restores, survives faults, and saves when it is left."""

import atexit
import contextlib
import os
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from typing import Any, Generic, TypeVar

from ...ops.errors import ExitCode, OutlastError, format_error
from ...ops.ipc.messages import Hello
from ...ops.ipc.rank_progress import Phase
from ..common.seeding import Purpose, derive, seed_all
from ..data.target import Target
from ..runtime.link import Link
from ..runtime.startup import rank_and_world_size, run_seed
from .leaving import left_on_purpose
from .session import Session
from .workload import Workload

Item = TypeVar("Item")


class Loop(ABC, Generic[Item]):
    def __init__(self, workload: Workload, link: Link) -> None:
        self._link, self._session, self._device = link, Session(workload, link), workload.device

    @property
    def rank(self) -> int:
        return self._session.plan.rank if self._session.plan else rank_and_world_size()[0]

    @property
    def world_size(self) -> int:
        return self._session.plan.world_size if self._session.plan else rank_and_world_size()[1]

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def run_id(self) -> str:
        return self._link.run_id

    @property
    def run_url(self) -> str:
        return self._link.url

    def stop(self) -> None:
        """Ends training on all ranks after the current step, as `break` does."""
        self._session.request_stop()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Lifts the step timeout, for slow work in the loop's body."""
        progress = self._link.progress
        phase = progress.phase
        progress.show(Phase.PAUSED)
        try:
            self._link.interrupt_pause()
            yield
        finally:
            progress.show(phase)

    @abstractmethod
    def _hello(self, target: Target) -> Hello: ...

    @abstractmethod
    def _run_steps(self) -> Iterator[Item]:
        """Drives the open session, and yields once for each step."""

    def _steps_to(self, target: Target) -> Iterator[Item]:
        return _Steps(lambda: _closed_at_exit(self._loop(target)))

    def _loop(self, target: Target) -> Generator[Item, None, None]:
        link, error = self._link, None
        try:
            self._session.open(lambda: self._hello(target), target)
            steps = self._run_steps()
            for step in steps:
                try:
                    yield step
                except GeneratorExit:
                    if left_on_purpose(sys._getframe().f_back):
                        self.stop()
                    elif not (link.exit_code and link.can_abandon_step):
                        raise
                    self._wind_down(steps)
                    break
            self._seed_what_follows()
        except GeneratorExit:
            error = _left_early()
            raise
        except BaseException as raised:
            error = raised
            raise
        finally:
            self._session.close(error)

    def _seed_what_follows(self) -> None:
        """The code after the loop draws the same numbers whether the last step was computed or restored."""
        if (plan := self._session.plan) and plan.action == "finish":
            seed_all(derive(run_seed(), Purpose.UPDATE, plan.end_step or 0), self._device)

    def _wind_down(self, steps: Iterator[Item]) -> None:
        """Saves and ends the run, after the script has left its `for` loop."""
        try:
            for _ in steps:
                self._on_step_after_break()
        except BaseException as error:
            if isinstance(error, SystemExit) and self._link.pause_was_interrupted:
                return  # The loop's body is already raising this exit.
            # Python swallows what a closing generator raises, and would run the code after the loop.
            self._link.leave(error)
            _exit_now(error)

    def _on_step_after_break(self) -> None:
        """Called if a recovery repeats a step after the script has left its `for` loop."""


class _Steps(Generic[Item]):
    """Keeps no reference to the generator, so `break` closes it even if the script keeps this object."""

    def __init__(self, start: Callable[[], Iterator[Item]]) -> None:
        self._start = start
        self._begun: Iterator[Item] | None = None

    def __iter__(self) -> Iterator[Item]:
        steps, self._begun = self._begun or self._start(), None
        return steps

    def __next__(self) -> Item:
        self._begun = self._begun or self._start()
        return next(self._begun)


class _ScriptEnded(OutlastError):
    exit_code = ExitCode.OK


_open_loops: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()
_is_exiting = False


def _closed_at_exit(loop: Generator[Item, None, None]) -> Iterator[Item]:
    # Registered last, so that it runs before the exit handlers of the data loader and the loggers.
    atexit.unregister(_close_open_loops)
    atexit.register(_close_open_loops, os.getpid())
    _open_loops.add(loop)
    return loop


def _close_open_loops(pid: int) -> None:
    """Closing a loop needs threads, which no longer run once Python collects what the script still holds."""
    global _is_exiting
    _is_exiting = True
    for loop in list(_open_loops) if os.getpid() == pid else ():
        with contextlib.suppress(ValueError):  # A daemon thread is inside it.
            loop.close()


def _left_early() -> OutlastError:
    if _is_exiting and not hasattr(sys, "last_value"):
        return _ScriptEnded("the script exited before its loop had ended")
    return OutlastError("the loop was left by an exception, or by other means than break")


def _exit_now(error: BaseException) -> None:
    code: Any = error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1
    if isinstance(error, OutlastError):
        sys.stderr.write(format_error(error))
        code = error.exit_code
    elif not isinstance(error, SystemExit):
        sys.excepthook(type(error), error, error.__traceback__)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(code)
