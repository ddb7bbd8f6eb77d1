"""Takes the ranks of a Trainer from one generation to the next. It never blocks."""

from concurrent.futures import Future

from msgspec.structs import replace

from ..ops.errors import ExitCode
from ..ops.messages import (
    FromRank,
    Hello,
    Plan,
    Ready,
    Regroup,
    Restored,
    SaveDelayed,
    SaveNow,
    Share,
    StepDone,
    Uploaded,
)
from ..storage.ledger import Ledger
from ..storage.planner import Planner
from ..storage.scribe import Scribe
from .node import Node
from .rank import Rank
from .settings import Settings
from .snapshots import Snapshots

_REPEAT_SAVE_REQUEST_S = 1


class Coordinator:
    def __init__(self, settings: Settings, node: Node, ledger: Ledger, scribe: Scribe, now: float) -> None:
        self.planner = Planner(ledger, settings.timeouts.save_s)
        self.snapshots = Snapshots(scribe, node.wake, now)
        self.plan: Plan | None = None
        self._settings, self._node, self._ledger, self._scribe = settings, node, ledger, scribe
        self._journalling: Future[None] | None = None
        self._waiting_since: float | None = None
        self._next_save_request = now
        self.start_over()

    def start_over(self) -> None:
        """All ranks are being started afresh."""
        # Each rank that is in a training loop, with what it said if it is waiting for a plan.
        self._in_loop: dict[Rank, Ready | None] = {}
        self._members: list[Rank] = []
        self._has_trained_together = False
        self._lockstep = False
        self._some_replaced = False
        self._a_rank_left = False
        self._first_ready: Ready | None = None

    @property
    def is_training(self) -> bool:
        running = bool(self._members) and all(self._in_loop.get(rank, True) is None for rank in self._members)
        return running and bool(self.plan and self.plan.action == "train")

    @property
    def can_replace_one_rank(self) -> bool:
        return self._has_trained_together and not self._lockstep

    def is_in_loop(self, rank: Rank) -> bool:
        return rank in self._in_loop

    def receive(self, rank: Rank, message: FromRank, now: float) -> None:
        match message:
            case Hello():
                self._greet(rank, message)
            case Ready() if rank in self._in_loop:
                self._in_loop[rank] = message
                self._first_ready = self._first_ready or message
                self._regroup(message.served_step)
            case StepDone():
                self.planner.step_done(message)
            case Restored():
                self.planner.restored(message)
            case SaveDelayed():
                self.planner.save_delayed(message)
            case Share() if diverged := self.snapshots.add(rank, message, self._members, now):
                self._ledger.fault(diverged)
                self._regroup()

    def lose(self, rank: Rank, on_purpose: bool = False) -> None:
        """A rank that leaves on purpose, by exiting with 0, ends the loop for the others."""
        if rank in self._in_loop:
            del self._in_loop[rank]
            self._some_replaced |= not on_purpose
            self._a_rank_left |= on_purpose
            self._regroup(rank.beacon.step if on_purpose else -1)

    def stop(self, exit_code: ExitCode) -> None:
        """The ranks finish the step in flight, save, and exit."""
        self.planner.exit_code = exit_code
        self._regroup(max((rank.beacon.step for rank in self._in_loop), default=-1))

    def holding_up_the_stop(self) -> list[Rank]:
        """Ranks that the last save can do without, because another is ready to make it."""
        if self.plan and self.plan.exit_code:  # The last save is under way, and a slow rank is needed for it.
            return [rank for rank in self._in_loop if rank.is_stopped()]
        self._regroup()
        can_save = any(ready and ready.position for ready in self._in_loop.values())
        return [rank for rank, ready in self._in_loop.items() if can_save and ready is None]

    def advance(self, now: float) -> None:
        if self.snapshots.just_finished():
            for rank in self._in_loop:
                rank.send(Uploaded())
        members = self._expected()
        if members and all(self._in_loop.get(rank) for rank in members):
            self._form_generation(members, now)
        elif self.is_training:
            self._request_timed_save(now)

    def _greet(self, rank: Rank, hello: Hello) -> None:
        if hello.lockstep and not self.plan and self._settings.ranks > 1 and not self._lockstep:
            message = (
                "the script used a collective before its loop, so a rank cannot be replaced alone: "
                "a crash will restart all ranks from the last checkpoint"
            )
            self._ledger.emit("warning", self.planner.step, message=message)
        self._ledger.greet(hello)
        self._in_loop[rank] = None
        self._lockstep |= hello.lockstep

    def _expected(self) -> list[Rank]:
        ranks = list(self._node.ranks.values())
        if self.planner.exit_code:
            return [rank for rank in ranks if rank in self._in_loop]
        return [rank for rank in ranks if rank.exit_code != 0 or rank.is_written_off]

    def _regroup(self, after_step: int = -1) -> None:
        for rank, ready in self._in_loop.items():
            if ready is None:
                rank.send(Regroup(after_step, self.planner.exit_code or 0))

    def _readies(self, members: list[Rank]) -> list[Ready]:
        return [ready for rank in members if (ready := self._in_loop[rank])]

    def _form_generation(self, members: list[Rank], now: float) -> None:
        readies = self._readies(members)
        if self._a_rank_left:
            readies = [replace(ready, finished=True) for ready in readies]
        if self._is_waiting_for_upload(readies, now):
            return
        self.planner.absorb(readies, fault_is_known=self._is_fault_known())
        self._a_rank_left = False
        for rank, ready in zip(members, readies, strict=True):
            self._in_loop[rank] = replace(ready, trouble=None, finished=False)
        readies = self._readies(members)
        if self._is_waiting_for_upload(readies, now) or self._is_waiting_for_journal(now):
            return
        self._waiting_since = None

        plan = self.planner.plan(readies, self.snapshots.uploading_step)
        everyone = len(members) == self._settings.ranks
        plan = replace(
            plan,
            keep_group=plan.keep_group and members == self._members,
            in_memory=self.snapshots.in_memory(plan.checkpoint),
            stale_default_group=self._some_replaced and everyone,
        )
        self.planner.issue(plan)
        self.snapshots.start_generation(plan.position.step)
        self.plan, self._members, self._first_ready = plan, members, None
        self._has_trained_together = True
        for number, rank in enumerate(members):
            rank.send(replace(plan, rank=number))
            self._in_loop[rank] = None
        if plan.action in ("finish", "exit"):
            self.start_over()

    def _is_fault_known(self) -> bool:
        """Whether a failed collective is only the echo of a rank that died or that regrouped first."""
        trouble = self._first_ready and self._first_ready.trouble
        if not (trouble and trouble.kind == "peer"):
            return True
        gone = any(rank not in self._in_loop for rank in self._members)
        return gone or self._ledger.faulted_at is not None or self.planner.exit_code is not None

    def _is_waiting_for_upload(self, readies: list[Ready], now: float) -> bool:
        upload = self.snapshots.upload
        return bool(upload and self.planner.waits_for_upload(readies) and self._keep_waiting(now))

    def _is_waiting_for_journal(self, now: float) -> bool:
        if self._journalling and self._journalling.done():
            self._journalling.result()
            self._journalling = None
        if not self._ledger.has_unjournalled_decision:
            return False
        if not self._journalling:
            self._journalling = self._scribe.journal()
            self._journalling.add_done_callback(lambda _: self._node.wake())
        return self._keep_waiting(now)

    def _keep_waiting(self, now: float) -> bool:
        self._waiting_since = self._waiting_since or now
        limit = self._settings.timeouts.save_s
        # A run that is stopping has its own deadline, and its own exit code.
        if now - self._waiting_since > limit and not self.planner.exit_code:
            raise self._scribe.timed_out(limit)
        return True

    def _request_timed_save(self, now: float) -> None:
        interval, snapshots = self._settings.save_interval_s, self.snapshots
        if (
            not interval
            or snapshots.upload
            or now < max(snapshots.last_time + interval, self._next_save_request)
        ):
            return
        self._next_save_request = now + min(interval, _REPEAT_SAVE_REQUEST_S)
        self._members[0].send(SaveNow(snapshots.last_step))
