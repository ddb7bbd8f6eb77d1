"""Detects a hung rank from outside its process.

A rank that waits for its peers keeps advancing its `ticks`, so the one whose ticks stop is to blame.
"""

from dataclasses import dataclass

from ...ops.ipc.messages import Fault
from ...ops.ipc.rank_progress import Phase
from ...ops.quantities import format_duration
from ..settings import DEFAULT_START_TIMEOUT_S, DEFAULT_STEP_TIMEOUT_S, MAX_COUNTED_GAP_S, Timeouts
from ..workers.rank import Rank
from .peer_errors import is_waiting

_WARM_UP_MARGIN = 3


@dataclass
class _RankTimers:
    ticks: int = -1
    moves: int = -1
    without_ticks_s: float = 0
    without_moves_s: float = 0
    stopped_s: float = 0


class HangDetector:
    def __init__(self, timeouts: Timeouts, now: float) -> None:
        self._timeouts = timeouts
        self._step_s = timeouts.step_s or DEFAULT_STEP_TIMEOUT_S
        self._start_s = timeouts.start_s or DEFAULT_START_TIMEOUT_S
        self._timers: dict[Rank, _RankTimers] = {}
        self._last_check = now
        self._longest_warm_up_s = 0.0
        self._has_warmed_up = False

    def check(
        self, ranks: list[Rank], now: float, uses_trainer: bool, all_present: bool
    ) -> tuple[Rank, Fault] | None:
        elapsed, self._last_check = min(now - self._last_check, MAX_COUNTED_GAP_S), now
        if self._timers.keys() != set(ranks):
            for timers in self._timers.values():
                # They may have been waiting for the rank that has just gone.
                timers.without_moves_s = timers.without_ticks_s = 0
        self._timers = {rank: self._timers.get(rank) or _RankTimers() for rank in ranks}
        for rank, timers in self._timers.items():
            self._update(rank, timers, elapsed)
        # Judged by this node's own ranks, because the node may have just joined a long-running job.
        self._has_warmed_up |= any(rank.progress.is_warm for rank in ranks)

        for rank, timers in self._timers.items():
            if timers.stopped_s > self._step_s:
                return blame(rank, f"has been frozen for {format_duration(self._step_s)}")
        for rank, timers in self._timers.items():
            phase = rank.progress.phase
            limit, flag = self._limit(phase, uses_trainer, all_present)
            if limit is not None and timers.without_ticks_s > limit:
                what = f"made no progress for {format_duration(limit)} ({flag}) while {phase.activity}"
                is_silent_while_waiting = phase in (Phase.STARTING, Phase.SCRIPT) or _uses_torch_collectives(
                    rank
                )
                return self._blame_by_stack(what) if is_silent_while_waiting else blame(rank, what)
        return None

    @property
    def stuck(self) -> dict[int, Phase] | None:
        """Each rank's phase, if none has made progress for a whole step timeout."""
        if any(timers.without_moves_s < self._step_s for timers in self._timers.values()):
            return None
        return {rank.number: rank.progress.phase for rank in self._timers}

    def _update(self, rank: Rank, timers: _RankTimers, elapsed: float) -> None:
        progress = rank.progress
        ticks, moves = progress.ticks, progress.moves
        timers.without_ticks_s = timers.without_ticks_s + elapsed if ticks == timers.ticks else 0
        timers.without_moves_s = timers.without_moves_s + elapsed if moves == timers.moves else 0
        timers.stopped_s = timers.stopped_s + elapsed if ticks == timers.ticks and rank.is_stopped() else 0
        if progress.phase is Phase.WARMING_UP and not self._has_warmed_up:
            self._longest_warm_up_s = max(self._longest_warm_up_s, timers.without_ticks_s)
        timers.ticks, timers.moves = ticks, moves

    def _limit(self, phase: Phase, uses_trainer: bool, all_present: bool) -> tuple[float | None, str]:
        match phase:
            case Phase.PAUSED | Phase.AFTER_LOOP | Phase.LEFT_LOOP:
                return None, ""
            case Phase.STARTING:
                return self._start_s if uses_trainer else self._timeouts.start_s, "--start-timeout"
            case Phase.SCRIPT:
                # No limit once a rank has finished, because the others may be writing their results.
                return self._timeouts.step_s if all_present and not uses_trainer else None, "--step-timeout"
            case Phase.WARMING_UP if self._has_warmed_up:
                return self._step_s + _WARM_UP_MARGIN * self._longest_warm_up_s, "--step-timeout"
            case Phase.WARMING_UP:
                return self._start_s, "--start-timeout"
            case Phase.VALIDATING:
                return self._timeouts.validation_s or self._step_s, "--validation-timeout"
            case Phase.EVALUATING:
                return self._timeouts.validation_s or self._start_s, "--validation-timeout"
            case Phase.SAVING | Phase.RESTORING:
                return self._timeouts.save_s, "--save-timeout"
            case _:
                return self._step_s, "--step-timeout"

    def _blame_by_stack(self, what: str) -> tuple[Rank, Fault]:
        """In torch's own collectives, only the stack distinguishes a waiting rank from the hung one."""
        ranks = [
            rank
            for rank in self._timers
            if rank.progress.phase in (Phase.STARTING, Phase.SCRIPT) or _uses_torch_collectives(rank)
        ]
        running = {rank: not rank.is_stopped() for rank in ranks}
        stacks = {rank: rank.stack() for rank in ranks}

        def has_moved(rank: Rank) -> bool:
            return self._timers[rank].without_ticks_s < self._step_s / 2

        lagging = min(
            ranks,
            key=lambda rank: (
                running[rank],
                is_waiting(_main_thread(stacks[rank])),
                has_moved(rank),
                rank.progress.step,
            ),
        )
        return blame(lagging, what, stacks)


def blame(rank: Rank, what: str, stacks: dict[Rank, str] | None = None) -> tuple[Rank, Fault]:
    step = rank.progress.step
    stacks = stacks or {rank: rank.stack()}
    return rank, Fault(
        kind="hang",
        step=step,
        rank=rank.in_world,
        message=f"rank {rank.in_world} {what}",
        stack=_main_thread(stacks[rank]),
        report="\n".join(f"== rank {each.in_world} ==\n{stack}" for each, stack in stacks.items() if stack),
    )


def _uses_torch_collectives(rank: Rank) -> bool:
    return bool(rank.hello and not rank.hello.can_abandon_step)


def _main_thread(dump: str) -> str:
    # faulthandler lists the main thread last.
    return dump.strip().rpartition("\n\n")[2]
