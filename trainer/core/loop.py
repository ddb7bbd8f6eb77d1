"""What Trainer and Guard share: a `for` loop that restores, survives faults, and saves when it is left."""

import contextlib
import functools
import os
import signal
import sys
import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from msgspec.structs import replace

from ...ops.errors import OutlastError, UsageError, format_error
from ...ops.ipc.agent_channel import agent_channel
from ...ops.ipc.drill_channel import drill_channel
from ...ops.ipc.messages import Hello
from ...ops.ipc.rank_progress import Phase
from ...storage.backends.urls import open_store
from ..common.torch_private import default_group_was_used
from ..data.target import Target
from ..debug.drill_reporter import DrillReporter
from ..runtime.link import AgentLink, Link
from ..runtime.solo import SoloLink
from ..runtime.startup import end_lazy_start
from .leaving import left_on_purpose
from .session import Session, Workload

Item = TypeVar("Item")


class Loop(ABC, Generic[Item]):
    def __init__(self, work: Workload, save_every: int, link: Link) -> None:
        self._work, self._link, self._save_every = work, link, save_every
        self._session = Session(work, save_every, link)

    @property
    def rank(self) -> int:
        return self._session.plan.rank if self._session.plan else int(os.environ.get("RANK", 0))

    @property
    def world_size(self) -> int:
        return self._session.plan.world_size if self._session.plan else int(os.environ.get("WORLD_SIZE", 1))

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

    def _around_body(self) -> Callable[[], None]:
        """Returns what to call each time that the loop's body has run."""
        return lambda: None

    def _steps_to(self, target: Target) -> Iterator[Item]:
        return _Steps(functools.partial(self._loop, target))

    def _loop(self, target: Target) -> Iterator[Item]:
        link, error = self._link, None
        end_lazy_start()
        self._work.state.enter_loop()
        try:
            with _signals_sent_to(link):
                is_bound = self._work.is_bound
                lockstep = is_bound or self._session.plan is not None or default_group_was_used()
                link.send(hello := replace(self._hello(target), lockstep=lockstep, is_bound=is_bound))
                self._work.history.settings = hello.identity | hello.settings
                drill, after_body = drill_channel(), self._around_body()
                steps = self._session.run(
                    target, drill and DrillReporter(drill, hello, self._work.state, link.progress)
                )
                for step in steps:
                    try:
                        yield step
                    except GeneratorExit:
                        if left_on_purpose(sys._getframe().f_back):
                            self.stop()
                        elif not link.exit_code or is_bound:
                            raise
                        after_body()
                        self._wind_down(steps)
                        return
                    after_body()
        except GeneratorExit:
            error = OutlastError("the loop was left by an exception, or by other means than break")
            raise
        except BaseException as raised:
            error = raised
            raise
        finally:
            link.progress.show(Phase.LEFT_LOOP if error else Phase.AFTER_LOOP)
            self._session.close()
            link.leave(error)

    def _wind_down(self, steps: Iterator[Item]) -> None:
        """Saves and ends the run, after the loop's body has gone."""
        try:
            for _ in steps:
                self._body_is_missing()
        except BaseException as error:
            if isinstance(error, SystemExit) and self._link.pause_was_interrupted:
                return  # The same exit is already on its way up from the body.
            # Python swallows what a closing generator raises, and would run the code after the loop.
            self._link.leave(error)
            _exit_now(error)

    def _body_is_missing(self) -> None:
        """A recovery has gone back to a step that the script had left its loop behind."""


class _Steps(Generic[Item]):
    """The `for` statement alone holds the generator, so `break` closes it even if this object is kept."""

    def __init__(self, start: Callable[[], Iterator[Item]]) -> None:
        self._start = start
        self._begun: Iterator[Item] | None = None

    def __iter__(self) -> Iterator[Item]:
        steps, self._begun = self._begun or self._start(), None
        return steps

    def __next__(self) -> Item:
        self._begun = self._begun or self._start()
        return next(self._begun)


def link_to(run_url: str | os.PathLike[str] | None) -> Link:
    link = _agent_link()
    if link is None:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise UsageError(
                "a loop on several ranks needs its agent.\nStart it with `outlast run`, not torchrun."
            )
        return SoloLink(run_url)
    if run_url and open_store(run_url).url != link.url:
        warnings.warn(f"run_url is ignored under `outlast run`, which saves to {link.url}", stacklevel=3)
    return link


@functools.cache
def _agent_link() -> AgentLink | None:
    tied = agent_channel()
    return AgentLink(tied) if tied else None


@contextlib.contextmanager
def _signals_sent_to(link: Link) -> Iterator[None]:
    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, lambda got, _: link.on_signal(got)) for number in numbers}
    link.handles_signals = bool(numbers)
    try:
        yield
    finally:
        link.handles_signals = False
        for number, handler in earlier.items():
            if threading.current_thread() is threading.main_thread():
                signal.signal(number, handler or signal.SIG_DFL)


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
