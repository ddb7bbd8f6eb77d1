"""Drives a Session from inside a framework's loop, and enters that loop again after each recovery.

A step ends at its update. What the framework does from there to its next batch is the step's tail: logging,
evaluation, its own checkpoint, and the hooks around an epoch. A position whose tail is done is "validated".
"""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ...ops.errors import UsageError
from ...ops.ipc.agent_channel import REPLAY_VARIABLE, agent_channel
from ...ops.ipc.messages import Hello, Position
from ...ops.ipc.rank_progress import Phase
from ...ops.schema.stored import Row
from ..core.phases import next_loop, recorded_layout
from ..core.session import Session, StepContext
from ..data.target import Target
from ..distributed.votes import StepVotes
from ..loaders.feed import LoaderFeed, Reading
from ..runtime.connect import link_to
from ..runtime.link import Abandoned
from ..runtime.solo import explain_errors
from ..runtime.startup import rank_and_world_size
from .settings import OF_OPTIMIZER, identity_of
from .workload import FrameworkWorkload, Job


@dataclass(frozen=True)
class Options:
    save_every: int = 100
    run_url: str | os.PathLike[str] | None = None


class _Replanned(BaseException):
    """Unwinds the framework's loop. No `except Exception` in a callback may stop it."""


class Driver:
    """Serves one train() or fit(). Use it as a context manager around all of that."""

    def __init__(self, options: Options, parameters: Iterable[Any]) -> None:
        if not agent_channel():
            explain_errors()
        if REPLAY_VARIABLE in os.environ:
            raise UsageError("a protected trainer saves no incidents, so there is nothing to replay.")
        self._options, self._link = options, link_to(options.run_url)
        self.warn = self._link.warn
        self._loop, self._phase = next_loop(self._link, parameters)
        # True if this loop has a checkpoint, which then wins over any of the framework's own.
        self.is_resumed = self._phase < len(self._link.fixed_settings())
        self._session: Session | None = None
        self._context: StepContext | None = None
        self._agreed: tuple[Row, StepVotes] | None = None
        self._has_warmed_up = self._had_long_tail = False

    def __enter__(self) -> "Driver":
        return self

    def __exit__(self, _kind: Any, error: BaseException | None, _traceback: Any) -> None:
        if not self._session:
            self._link.leave(error)

    def make_feed(self, loader: Any, reading: Reading) -> LoaderFeed:
        recorded = recorded_layout(self._link, self._phase)
        self._feed = LoaderFeed(loader, reading, *rank_and_world_size(), recorded, self._link)
        return self._feed

    def run(
        self,
        job: Job,
        target: Target,
        first_step: int,
        settings: dict[str, str],
        train: Callable[[bool], None],
    ) -> None:
        """Calls `train` until it returns. Its argument tells whether the last step's tail is still to do."""
        self._feed.commit()
        self.workload = FrameworkWorkload(job, self._feed, self._link)
        self._session = session = Session(self.workload, self._link)
        error = None
        try:
            session.open(lambda: self._hello(job, target, first_step, settings), target)
            self._context = session.begin_step()
            while self._context:
                self._attempt(session, train)
        except BaseException as raised:
            error = raised
            raise
        finally:
            self._context = None
            session.close(error)

    @property
    def is_running(self) -> bool:
        return self._context is not None

    @property
    def is_skipped(self) -> bool:
        """Whether the step's batch has been given up. The step still counts, and changes nothing."""
        assert self._context
        return self._context.work.batch.overlaps(self._context.plan.skips)

    def repeat_hooks(self, call: Callable[[], None]) -> None:
        """Runs hooks that ran before the restored step, for what they set up outside the state."""
        assert self._session
        self._link.progress.show(Phase.EVALUATING)
        call()
        if not self._session.rewind():
            self.warn("a hook changes the weights when an epoch begins, and has now done so twice")

    @contextlib.contextmanager
    def long_tail(self) -> Iterator[None]:
        """Around work that may take long, and that a fault in the next step should not repeat."""
        progress = self._link.progress
        phase = progress.phase
        progress.show(Phase.EVALUATING)
        yield
        self._had_long_tail = True
        progress.show(phase)

    def on_evaluation_batch(self, all_ranks_call: bool) -> None:
        """Gives up an evaluation when the run is stopping, so that the last step is saved in time."""
        assert self._session and self._context
        self._link.progress.show(Phase.EVALUATING)
        if all_ranks_call:
            own = (bool(self._link.exit_code), self._session.is_intact)
            are_stopping, are_intact = zip(*self._context.group.gather(own, tuple[bool, bool]), strict=True)
            if any(are_stopping) and all(are_intact):
                raise Abandoned

    def least_of_all(self, count: int) -> int:
        assert self._context
        return min(self._context.group.gather(count, int))

    def begin_step(self) -> None:
        """Call it before the step's first batch is read."""
        assert self._session
        if self._had_long_tail:
            self._feed.commit()
            self._session.settle()
        self._had_long_tail, self._agreed = False, None
        self._link.progress.show(Phase.LOADING if self._has_warmed_up else Phase.WARMING_UP)

    def begin_pass(self) -> None:
        self._link.progress.show(Phase.COMPUTING if self._has_warmed_up else Phase.WARMING_UP)

    def begin_update(self, loss_scale: float = 1) -> None:
        """Call it after the last backward pass. It raises on all ranks if the step must not be applied."""
        assert self._session and self._context
        if not self._agreed:
            self._feed.commit()
            self._agreed = self.workload.agree(self._session, self._context, loss_scale)
            self._session.begin_update()
            self._link.progress.show(Phase.UPDATING)

    def give_up_rewinding(self) -> None:
        """For a step that updates before its last backward pass."""
        assert self._session
        self._session.begin_update()

    def end_step(self) -> None:
        assert self._session and self._agreed
        self._session.end_step(*self._agreed)
        self._has_warmed_up, self._agreed, self._had_long_tail = True, None, False
        self._context = self._session.begin_step()
        if not self._context or self._context.restored:
            raise _Replanned
        self._link.progress.show(Phase.LOOP_BODY)

    def _attempt(self, session: Session, train: Callable[[bool], None]) -> None:
        assert self._context
        self._had_long_tail = self._has_warmed_up = False
        try:
            train(not self._context.plan.position.validated)
            self._feed.commit()
            session.finish()
        except _Replanned:
            return
        except Exception as error:
            session.fail(error)
        self._context = session.begin_step()

    def _hello(self, job: Job, target: Target, first_step: int, settings: dict[str, str]) -> Hello:
        save_every, feed = self._options.save_every, self._feed
        settings = settings | {
            "target": target.name,
            "save_every": str(save_every),
            "torch": torch.__version__,
        }
        return Hello(
            identity=feed.identity
            | identity_of(job.hyperparameters, self._link, self._phase)
            | self.workload.state.identity(),
            restored_names=(OF_OPTIMIZER,),
            settings={name: str(value) for name, value in settings.items()},
            target=target.name,
            total_steps=target.total_steps,
            micro_size=feed.micro_size,
            save_every=save_every,
            loop=self._loop,
            phase=self._phase,
            start=Position(0, first_step, first_step * feed.layout.global_size, validated=True),
            saves_incidents=False,
            validates=True,
        )
