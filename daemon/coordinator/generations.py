"""Takes the ranks of a Trainer from one generation to the next."""

import math
from collections.abc import Callable
from concurrent.futures import Future

from msgspec.structs import replace

from ...ops.errors import ExitCode
from ...ops.ipc.messages import (
    FromRank,
    Hello,
    Plan,
    RankEvent,
    Ready,
    Recorded,
    Restored,
    SaveDelayed,
    SaveNow,
    Share,
    StepDone,
    Uploaded,
)
from ..control.committer import Committer
from ..control.fault_policy import RESTART_BACKOFF
from ..control.planner import Planner
from ..control.run_state import RunState
from ..settings import Settings
from .members import Member, RemoteRank
from .membership import Membership
from .rank_table import RankTable
from .snapshots import Snapshots
from .stragglers import Stragglers

_REPEAT_SAVE_REQUEST_S = 1


class Generations:
    def __init__(
        self,
        settings: Settings,
        membership: Membership,
        run_state: RunState,
        committer: Committer,
        wake: Callable[[], None],
        now: float,
    ) -> None:
        self.planner = Planner(run_state, settings.timeouts.save_s)
        self.snapshots = Snapshots(run_state.run, committer, wake, now)
        self.stragglers = Stragglers(run_state.emit)
        self.plan: Plan | None = None
        # The ranks are to save and wait, because all will be started again.
        self.must_save_and_hold = False
        # The next plan is for the next coordinator to make.
        self.is_handing_over = False
        # What an operator has asked for.
        self.is_stopping = False
        self.step_to_save: int | None = None
        self._settings, self._membership, self._run_state, self._committer = (
            settings,
            membership,
            run_state,
            committer,
        )
        self._wake = wake
        self._journalling: Future[None] | None = None
        self._waiting_since: float | None = None
        self._next_save_request = self._not_before = now
        # The last loop was left at its end.
        self.has_finished = False
        self._first_hello: Hello | None = None
        self.start_over()

    def start_over(self, after_loop: bool = False) -> None:
        """All ranks are being started afresh, or have left their loop."""
        # A node that comes with a restart must not be the one that the others are compared with.
        has_peers = self._settings.pool.max_nodes > 1
        self.loop = RankTable(self._run_state, self._first_hello if has_peers and not after_loop else None)
        self.has_finished = after_loop
        # All is saved that can be, and the ranks wait.
        self.is_holding = self.must_save_and_hold = False

    @property
    def is_training(self) -> bool:
        return self.loop.is_running and bool(self.plan and self.plan.action == "train")

    @property
    def ranks_can_start_alone(self) -> bool:
        return self.loop.has_met and not self.loop.restart_together

    def receive(self, rank: RemoteRank, message: FromRank, now: float) -> None:
        match message:
            case Hello():
                self._warn_of_lockstep(message)
                self.loop.accept_hello(rank, message)
            case Ready():
                self.loop.hear(rank, message)
            case _ if rank not in self.loop.planned:
                pass
            case StepDone() | Recorded() | RankEvent() | Restored() | SaveDelayed():
                self.planner.hear(message)
                if isinstance(message, StepDone):
                    self.stragglers.hear(message.step, message.compute_times)
            case Share() if diverged := self.snapshots.add(rank, message, self.loop.planned, now):
                self._run_state.fault(diverged)
                self.loop.regroup()

    def lose_node(self, member: Member) -> None:
        self.loop.mismatches.pop(member, None)
        self.snapshots.lose(member)
        for rank in member.ranks:
            self.loop.lose(rank)

    def is_complete(self, member: Member) -> bool:
        """All of its ranks are training, or waiting to."""
        ranks = [rank for rank in member.ranks if not rank.is_done]
        return bool(ranks) and all(
            self.loop.ranks.get(rank) or (rank in self.loop.ranks and rank in self.loop.planned)
            for rank in ranks
        )

    def release(self, member: Member) -> None:
        """Lets its waiting ranks exit, because it is leaving or the run is stopping."""
        for rank in self.loop.ready_ranks_of([member]):
            rank.send(self.planner.exit_plan(member.leaving.exit_code if member.leaving else ExitCode.OK))
            self.loop.lose(rank)

    def advance(self, now: float, may_plan: bool) -> None:
        if self.snapshots.just_ended(now):
            for rank in self.loop.ranks:
                rank.send(Uploaded(self._run_state.frozen_digest))
        if self.is_training:
            self._request_save(now)
        elif may_plan and self.loop.ranks and all(map(self.loop.ranks.get, self._expected(now))):
            self._form(now)

    def _warn_of_lockstep(self, hello: Hello) -> None:
        has_peers = self._settings.ranks > 1 or self._settings.pool.max_nodes > 1
        if (
            hello.restart_together
            and hello.can_abandon_step
            and has_peers
            and not self.plan
            and not self.loop.restart_together
        ):
            message = (
                "the script used a collective before its loop, so a rank cannot be replaced alone: "
                "a crash will restart all ranks from the last checkpoint"
            )
            self._run_state.emit("warning", self.planner.step, message=message)

    def _expected(self, now: float) -> list[RemoteRank]:
        """A seated node's replacement is waited for, unless some node is running out of time."""
        members, loop = self._membership.members, self.loop
        is_urgent = any(member.leaving and now >= member.waits_until for member in members)
        return [
            rank
            for member in members
            for rank in member.ranks
            if (rank in loop.ranks and (member.is_active or rank in loop.planned))
            or (member.is_active and member.is_usable and self._is_coming(rank) and not is_urgent)
        ]

    def _is_coming(self, rank: RemoteRank) -> bool:
        return rank.is_alive if self.must_save_and_hold else not rank.is_done

    def _form(self, now: float) -> None:
        loop, planner = self.loop, self.planner
        everyone = loop.ready_ranks_of(self._membership.members)
        if not self._absorb(everyone, now):
            return
        loop.has_met |= all(self.is_complete(member) for member in self._membership.active)
        if self.ranks_can_start_alone:
            self.must_save_and_hold = False  # A node left before that was known.
        chosen = self._choose(everyone)
        ranks = loop.ready_ranks_of(chosen)
        holders = [everyone[index] for index in planner.holders(loop.readies(everyone))]
        # State that no chosen node holds, or that must outlive a wait, goes to storage first.
        if set(holders).isdisjoint(ranks) and not self._has_saved(holders, now):
            return
        for member in self._membership.members:
            if member.leaving:
                self.release(member)
        self.is_holding = not ranks
        if not ranks or self.is_handing_over or now < self._not_before:
            self._waiting_since = None
        elif not self._is_waiting_for_upload(loop.readies(ranks), now):
            # If this pool is lost in its first steps, the next must be able to count that.
            if self._is_waiting_for_journal(now, and_for_placement=not (self.plan or holders)):
                return
            plan = planner.plan(loop.readies(ranks), self.snapshots.uploading_step)
            loop.has_changed |= chosen != self._membership.active
            self._membership.place(chosen, plan.position.step)
            self._issue(plan, ranks)

    def _absorb(self, ranks: list[RemoteRank], now: float) -> bool:
        """Enters what the ranks have reported in the record, once. False if that has to wait."""
        loop = self.loop
        readies = [
            replace(ready, finished=ready.finished or loop.a_rank_left) for ready in loop.readies(ranks)
        ]
        if not any(ready.fault or ready.finished for ready in readies):
            return True
        if self._is_waiting_for_upload(readies, now):
            return False
        is_known = self._is_fault_known()
        self.planner.absorb(readies, is_known)
        if not is_known:  # If the network is at fault, the nodes need a moment to find out where.
            self._not_before = now + RESTART_BACKOFF.delay_s(self._run_state.run.record.budget.restarts - 1)
        loop.a_rank_left = False
        for rank, ready in zip(ranks, readies, strict=True):
            loop.ranks[rank] = replace(ready, fault=None, finished=False)
        return True

    def _choose(self, everyone: list[RemoteRank]) -> list[Member]:
        # Nobody can succeed a coordinator at a fixed address.
        own = self._membership.own
        is_closing = self._settings.pool.endpoint and own and own.leaving
        if self.must_save_and_hold or self.is_stopping or is_closing or not self.loop.has_met:
            return []
        complete = [member for member in self._membership.usable if self.is_complete(member)]
        chosen = self._membership.choose_from(complete)
        # Finishing takes no MIN.
        at_end = self.planner.is_at_end(self.loop.readies(everyone))
        return chosen or (
            [member for member in complete if member.is_active] or complete[:1] if at_end else []
        )

    def _has_saved(self, holders: list[RemoteRank], now: float) -> bool:
        if not holders:
            return True
        if self.snapshots.uploading_step is not None or self._is_waiting_for_journal(now):
            return False
        # Only ranks that can reach each other.
        connected = [rank for rank in holders if not rank.member.is_cut_off]
        holders = connected or [rank for rank in holders if rank.member is holders[0].member]
        plan = self.planner.plan(self.loop.readies(holders), None, ExitCode.PREEMPTED)
        if plan.action == "save":
            self._issue(plan, holders)
        return plan.action != "save"

    def _issue(self, plan: Plan, ranks: list[RemoteRank]) -> None:
        loop = self.loop
        none_left = not any(rank.is_done for member in self._membership.active for rank in member.ranks)
        plan = replace(
            plan,
            store=ranks[0].member.store,
            keep_group=plan.keep_group and ranks == list(loop.planned),
            stale_default_group=loop.has_changed and none_left,
        )
        self.planner.issue(plan)
        self.snapshots.start_generation(plan.position.step)
        self.stragglers.start_generation([rank.member.name for rank in ranks])
        self.plan, self._waiting_since, self.is_holding = plan, None, False
        loop.begin(ranks)
        for number, rank in enumerate(ranks):
            rank.send(replace(plan, rank=number))
        self._first_hello, self.has_finished = self._first_hello or loop.hello, False
        if plan.action == "finish":
            self.start_over(after_loop=True)

    def _is_fault_known(self) -> bool:
        """Whether a failed collective is only the echo of a rank that died or that regrouped first."""
        loop = self.loop
        fault = loop.first_ready and loop.first_ready.fault
        if not (fault and fault.kind == "peer"):
            return True
        gone = any(rank not in loop.ranks or rank.member.leaving for rank in loop.planned)
        return gone or self._run_state.faulted_at is not None

    def _is_waiting_for_upload(self, readies: list[Ready], now: float) -> bool:
        step = self.snapshots.uploading_step
        return step is not None and self.planner.waits_for_upload(readies, step) and self._keep_waiting(now)

    def _is_waiting_for_journal(self, now: float, and_for_placement: bool = False) -> bool:
        if self._journalling and self._journalling.done():
            self._journalling.result()
            self._journalling = None
        run = self._run_state.run
        placement_lags = and_for_placement and run.record.nodes != run.confirmed.nodes
        if not (self._run_state.has_unjournalled_decision or placement_lags):
            return False
        if not self._journalling:
            self._journalling = self._committer.journal()
            self._journalling.add_done_callback(lambda _: self._wake())
        return self._keep_waiting(now)

    def _keep_waiting(self, now: float) -> bool:
        self._waiting_since = self._waiting_since or now
        limit = self._settings.timeouts.save_s
        # Nodes that are all leaving have their own deadline, and their own exit code.
        if now - self._waiting_since > limit and self._membership.usable:
            raise self._committer.timed_out(limit)
        return True

    def _request_save(self, now: float) -> None:
        interval, snapshots = self._settings.save_interval_s or math.inf, self.snapshots
        if snapshots.uploading_step is not None or now < self._next_save_request:
            return
        is_asked_for = self.step_to_save is not None and self.step_to_save > (self._run_state.saved_step or 0)
        if is_asked_for or now >= snapshots.last_time + interval:
            self._next_save_request = now + min(interval, _REPEAT_SAVE_REQUEST_S)
            self.loop.tell_main(SaveNow(snapshots.last_step))
