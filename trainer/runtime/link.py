"""A rank's link to the source of its plans: the agent, or a control core of its own under plain `python`."""

import contextlib
import json
import math
import os
import queue
import signal
import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

from ...ops import system
from ...ops.errors import OutlastError
from ...ops.ipc.agent_channel import FIXED_SETTINGS_VARIABLE, RUN_ID_VARIABLE, RUN_URL_VARIABLE, AgentChannel
from ...ops.ipc.framing import Unframer
from ...ops.ipc.messages import (
    Crashed,
    FromRank,
    Plan,
    RankEvent,
    Ready,
    Regroup,
    RegroupSoon,
    Salvage,
    SalvageDone,
    SaveNow,
    Share,
    ToRank,
    Uploaded,
)
from ...ops.ipc.rank_progress import Phase, RankProgress
from .memory_client import MemoryClient
from .startup import rank_and_world_size

_FIRST_COLLECTIVE_TIMEOUT_S = 600.0


class Abandoned(Exception):
    """A regroup was requested, so the current work is dropped."""


class Link(ABC):
    def __init__(self, progress: RankProgress, slot_fd: int, url: str, run_id: str) -> None:
        self.progress, self.slot_fd = progress, slot_fd
        self.url, self.run_id = url, run_id
        # None where no restart can follow.
        self.memory: MemoryClient | None = None
        # Called on another thread. It sends SalvageDone.
        self.on_salvage: Callable[[], None] | None = None
        self.slot_is_free = system.new_event()
        self.snapshot_time = -math.inf
        # Non-zero once the run is stopping.
        self.exit_code = 0
        self.pause_was_interrupted = False
        self.handles_signals = False
        self.regroup_is_requested = False
        # From the loop's Strategy.
        self.can_abandon_step = True
        # How long this rank waits in one collective.
        self.collective_timeout_s = _FIRST_COLLECTIVE_TIMEOUT_S
        self.storage_timeout_s = 0.0
        # Until a plan says so.
        self.is_main = rank_and_world_size()[0] == 0
        # That of the loop which the rank is in, from 0.
        self.phase = 0
        self.frozen_digest = ""
        self._snapshot_step = -1
        self._save_requested_after = -math.inf
        self._last_step_allowed = math.inf

    @property
    def save_is_requested(self) -> bool:
        return self._save_requested_after >= self._snapshot_step

    @property
    def abandon_is_requested(self) -> bool:
        return self._last_step_allowed < math.inf

    @contextlib.contextmanager
    def closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.leave(error)
            raise

    @contextlib.contextmanager
    def handling_signals(self) -> Iterator[None]:
        """Sends SIGTERM and SIGINT to `on_signal`. Python allows that on the main thread only."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGTERM, signal.SIGINT) if is_main_thread else ()
        earlier = {number: signal.signal(number, lambda got, _: self.on_signal(got)) for number in numbers}
        self.handles_signals = is_main_thread
        try:
            yield
        finally:
            self.handles_signals = False
            for number, handler in earlier.items():
                if threading.current_thread() is threading.main_thread():
                    signal.signal(number, handler or signal.SIG_DFL)

    def interrupt_pause(self) -> None:
        """Exits from `paused()` if the run is stopping, so that slow work cannot use up the grace period."""
        is_paused = self.progress.phase is Phase.PAUSED and self.can_abandon_step
        if self.exit_code and is_paused and not self.pause_was_interrupted:
            self.pause_was_interrupted = True
            raise SystemExit(self.exit_code)

    def check(self) -> None:
        if self.progress.step > self._last_step_allowed and self.can_abandon_step:
            raise Abandoned

    def warn(self, message: str, step: int | None = None) -> None:
        """For what all ranks notice. Only the main one reports it."""
        if self.is_main:
            self.send(
                RankEvent("warning", self.progress.step if step is None else step, {"message": message})
            )

    def claim_slot(self, step: int) -> None:
        """Marks the slot as busy until this step's snapshot is uploaded, or a new plan arrives."""
        self.slot_is_free.clear()
        self.snapshot_time, self._snapshot_step = system.now(), step

    def hand_over(self, share: Share) -> None:
        self.claim_slot(share.position.step)
        self.send(share)

    def _receive(self, message: ToRank) -> None:
        match message:
            case Plan():
                self.storage_timeout_s = message.storage_timeout_s
                if self.memory:
                    self.memory.follow(message)
                self.is_main, self.frozen_digest = message.rank == 0, message.frozen_digest
                self._last_step_allowed, self._snapshot_step = math.inf, -1
                self._save_requested_after, self.regroup_is_requested = -math.inf, False
                (self.slot_is_free.clear if message.uploading else self.slot_is_free.set)()
            case Regroup():
                self._last_step_allowed = min(self._last_step_allowed, message.after_step)
                self.exit_code = message.exit_code
                self.regroup_is_requested |= not self.can_abandon_step
            case RegroupSoon():
                self.regroup_is_requested = True
            case SaveNow():
                self._save_requested_after = message.last_step
            case Salvage() if salvage := self.on_salvage:
                salvage()
            case Salvage():
                self.send(SalvageDone())
            case Uploaded():
                self.frozen_digest = message.frozen_digest
                self.slot_is_free.set()

    @abstractmethod
    def send(self, message: FromRank) -> None: ...

    @abstractmethod
    def next_plan(self, ready: Ready) -> Plan: ...

    @abstractmethod
    def on_signal(self, number: int) -> None:
        """Runs inside a signal handler."""

    def fixed_settings(self) -> list[dict[str, str]]:
        """What a resize must not change, for each phase that had a checkpoint when the rank started."""
        return []

    def report_fatal(self, error: OutlastError) -> None:
        """Ends the job from another thread, while the training thread is blocked."""
        self.send(
            Crashed(message=str(error), traceback="", out_of_memory=False, exit_code=int(error.exit_code))
        )

    def may_be_rerun(self, is_alike: bool) -> bool:
        """Whether a loop over a new model may be the script's first again, as in a notebook or a test."""
        return False

    def leave(self, error: BaseException | None) -> None:  # noqa: B027
        """Called when the loop ends. `error` is the exception that ended it, if any."""


class AgentLink(Link):
    def __init__(self, agent_channel: AgentChannel) -> None:
        super().__init__(
            agent_channel.progress,
            agent_channel.slot_fd,
            os.environ[RUN_URL_VARIABLE],
            os.environ[RUN_ID_VARIABLE],
        )
        self._agent_channel, self.memory = (
            agent_channel,
            MemoryClient(agent_channel.memory, self.progress.show_alive),
        )
        self._plans: queue.SimpleQueue[Plan] = queue.SimpleQueue()
        agent_channel.before_crash = lambda: self._receive(Salvage())
        threading.Thread(target=self._listen, name="outlast-link", daemon=True).start()

    def send(self, message: FromRank) -> None:
        self._agent_channel.send(message)

    def fixed_settings(self) -> list[dict[str, str]]:
        return json.loads(os.environ.get(FIXED_SETTINGS_VARIABLE, "[]"))

    def next_plan(self, ready: Ready) -> Plan:
        self.progress.show(Phase.AWAITING_PLAN)
        self.send(ready)
        while True:
            try:
                return self._plans.get(timeout=0.05)
            except queue.Empty:
                self.progress.show_alive()

    def on_signal(self, number: int) -> None:
        self.progress.show_signal(number)
        self.interrupt_pause()

    def _listen(self) -> None:
        try:
            self._receive_all()
        except ConnectionError:
            pass  # The agent is gone, and this process is about to be killed.
        except Exception:
            # Without this thread the rank would wait for a plan for good, and look alive.
            traceback.print_exc()
            os._exit(1)

    def _receive_all(self) -> None:
        unframer = Unframer(ToRank)
        while data := self._agent_channel.channel.recv(1 << 16):
            for message in unframer.feed(data):
                self._receive(message)
                if isinstance(message, Plan):
                    self._plans.put(message)
                elif self.exit_code and self.handles_signals and self.progress.phase is Phase.PAUSED:
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
