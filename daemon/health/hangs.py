"""Finds, from outside, the rank that has stopped making progress.

A rank that waits on its peers keeps its pulse going, so the one without a pulse is the one that is behind.
"""

from dataclasses import dataclass

from ...ops.ipc.messages import Trouble
from ...ops.ipc.rank_progress import Phase
from ...ops.quantities import format_duration
from ..settings import DEFAULT_START_TIMEOUT_S, DEFAULT_STEP_TIMEOUT_S, LONGEST_CREDITED_S, Timeouts
from ..workers.rank import Rank
from .peer_errors import is_waiting

_WARM_UP_MARGIN = 3


@dataclass
class _Watch:
    pulse: int = -1
    moves: int = -1
    without_pulse_s: float = 0
    without_moves_s: float = 0
    stopped_s: float = 0


class HangWatch:
    def __init__(self, timeouts: Timeouts, now: float) -> None:
        self._timeouts = timeouts
        self._step_s = timeouts.step_s or DEFAULT_STEP_TIMEOUT_S
        self._start_s = timeouts.start_s or DEFAULT_START_TIMEOUT_S
        self._watches: dict[Rank, _Watch] = {}
        self._last_look = now
        self._longest_warm_up_s = 0.0
        self._has_warmed_up = False

    def look(
        self, ranks: list[Rank], now: float, uses_trainer: bool, all_present: bool
    ) -> tuple[Rank, Trouble] | None:
        elapsed, self._last_look = min(now - self._last_look, LONGEST_CREDITED_S), now
        if self._watches.keys() != set(ranks):
            for watch in self._watches.values():
                watch.without_moves_s = 0  # They may have been waiting for the rank that has just gone.
        self._watches = {rank: self._watches.get(rank) or _Watch() for rank in ranks}
        for rank, watch in self._watches.items():
            self._update(rank, watch, elapsed)
        # By this node's own ranks, because it may be new to a job that is far on.
        self._has_warmed_up |= any(rank.beacon.is_warm for rank in ranks)

        for rank, watch in self._watches.items():
            if watch.stopped_s > self._step_s:
                return blame(rank, f"has been frozen for {format_duration(self._step_s)}")
        for rank, watch in self._watches.items():
            phase = rank.beacon.phase
            limit, flag = self._limit(phase, uses_trainer, all_present)
            if limit is not None and watch.without_pulse_s > limit:
                what = f"made no progress for {format_duration(limit)} ({flag}) while {phase.activity}"
                has_no_pulse_while_waiting = phase in (Phase.STARTING, Phase.SCRIPT) or _is_bound(rank)
                return self._blame_by_stack(what) if has_no_pulse_while_waiting else blame(rank, what)
        return None

    @property
    def stuck(self) -> dict[int, Phase] | None:
        """Each rank's phase, if none has moved for a whole step timeout."""
        if any(watch.without_moves_s < self._step_s for watch in self._watches.values()):
            return None
        return {rank.number: rank.beacon.phase for rank in self._watches}

    def _update(self, rank: Rank, watch: _Watch, elapsed: float) -> None:
        beacon = rank.beacon
        pulse, moves = beacon.pulse, beacon.moves
        watch.without_pulse_s = watch.without_pulse_s + elapsed if pulse == watch.pulse else 0
        watch.without_moves_s = watch.without_moves_s + elapsed if moves == watch.moves else 0
        watch.stopped_s = watch.stopped_s + elapsed if pulse == watch.pulse and rank.is_stopped() else 0
        if beacon.phase is Phase.WARMING_UP and not self._has_warmed_up:
            self._longest_warm_up_s = max(self._longest_warm_up_s, watch.without_pulse_s)
        watch.pulse, watch.moves = pulse, moves

    def _limit(self, phase: Phase, uses_trainer: bool, all_present: bool) -> tuple[float | None, str]:
        match phase:
            case Phase.PAUSED | Phase.AFTER_LOOP | Phase.LEFT_LOOP:
                return None, ""
            case Phase.STARTING:
                return self._start_s if uses_trainer else self._timeouts.start_s, "--start-timeout"
            case Phase.SCRIPT:
                # Once a rank has finished, the others are writing their results.
                return self._timeouts.step_s if all_present and not uses_trainer else None, "--step-timeout"
            case Phase.WARMING_UP if self._has_warmed_up:
                return self._step_s + _WARM_UP_MARGIN * self._longest_warm_up_s, "--step-timeout"
            case Phase.WARMING_UP:
                return self._start_s, "--start-timeout"
            case Phase.VALIDATING:
                return self._timeouts.validation_s or self._step_s, "--validation-timeout"
            case Phase.SAVING | Phase.RESTORING:
                return self._timeouts.save_s, "--save-timeout"
            case _:
                return self._step_s, "--step-timeout"

    def _blame_by_stack(self, what: str) -> tuple[Rank, Trouble]:
        """In torch's own collectives, only the stack tells a waiting rank from the one that it waits for."""
        ranks = [
            rank
            for rank in self._watches
            if rank.beacon.phase in (Phase.STARTING, Phase.SCRIPT) or _is_bound(rank)
        ]
        running = {rank: not rank.is_stopped() for rank in ranks}
        stacks = {rank: rank.stack() for rank in ranks}

        def has_moved(rank: Rank) -> bool:
            return self._watches[rank].without_pulse_s < self._step_s / 2

        lagging = min(
            ranks,
            key=lambda rank: (
                running[rank],
                is_waiting(_main_thread(stacks[rank])),
                has_moved(rank),
                rank.beacon.step,
            ),
        )
        return blame(lagging, what, stacks)


def blame(rank: Rank, what: str, stacks: dict[Rank, str] | None = None) -> tuple[Rank, Trouble]:
    step = rank.beacon.step
    stacks = stacks or {rank: rank.stack()}
    return rank, Trouble(
        kind="hang",
        step=step,
        rank=rank.in_world,
        message=f"rank {rank.in_world} {what}",
        stack=_main_thread(stacks[rank]),
        report="\n".join(f"== rank {each.in_world} ==\n{stack}" for each, stack in stacks.items() if stack),
    )


def _is_bound(rank: Rank) -> bool:
    return bool(rank.hello and rank.hello.is_bound)


def _main_thread(dump: str) -> str:
    # faulthandler lists the main thread last.
    return dump.strip().rpartition("\n\n")[2]
