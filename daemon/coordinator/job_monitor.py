"""How the job as a whole is doing: told to every node, and watched for what no node can see alone."""

from msgspec.structs import replace

from ...ops.schema.stored import micro_size_at
from ...ops.telemetry.figures import JobFigures, State
from ...storage.run.heartbeat import Progress
from ..control.run_state import Ledger
from ..net.protocol import Blame, Outlook
from ..settings import Settings
from .deadlock import find_deadlock
from .generations import Generations
from .membership import Roster
from .rounds import Rounds

# Long enough for ranks to answer a regroup, and for their nodes to say so.
_DEADLOCK_CONFIRMED_AFTER_S = 1.5
# By what the time is being lost to.
_STATES: dict[str | None, State] = {
    None: "training",
    "checkpoint": "training",
    "rollback": "training",
    "startup": "starting",
    "shutdown": "ending",
}


class Overview:
    def __init__(
        self, settings: Settings, ledger: Ledger, roster: Roster, generations: Generations, rounds: Rounds
    ) -> None:
        self._settings, self._ledger, self._roster = settings, ledger, roster
        self._generations, self._rounds = generations, rounds
        self._next_pulse = 0.0
        # A successor goes on from what it was told, so to show more would make the counters fall.
        self._told = ledger.accountant.tally
        self._waiting_with = 0
        self._seen_step = ledger.run.earlier_progress.step
        self._stuck_since: float | None = None

    @property
    def step(self) -> int:
        """Finished updates. For an unchanged script, optimizer steps since it was last started."""
        if self._rounds.uses_trainer:
            return self._generations.planner.step
        return min((member.pulse.step for member in self._roster.seated), default=0)

    @property
    def progress(self) -> Progress:
        seated = self._roster.seated
        world_size = sum(member.size for member in seated)
        progress = self._generations.planner.progress(world_size) if self._rounds.uses_trainer else None
        return replace(
            progress or Progress(self.step, world_size=world_size),
            nodes=len(seated),
            spare_nodes=len([member for member in self._roster.usable if not member.is_seated]),
            is_waiting=bool(self._waiting_with),
            tally=self._ledger.accountant.tally,
        )

    @property
    def figures(self) -> JobFigures:
        ledger, planner, progress = self._ledger, self._generations.planner, self.progress
        record, saved = ledger.run.record, ledger.run.confirmed.checkpoints
        micro_size = ledger.hello and ledger.hello.micro_size
        return JobFigures(
            run_id=record.run_id,
            url=ledger.run.store.url,
            script=ledger.rules.script,
            state="waiting" if progress.is_waiting else _STATES.get(ledger.accountant.culprit, "recovering"),
            step=progress.step,
            target_step=progress.total_steps,
            row=planner.row,
            validation=planner.validation,
            world_size=progress.world_size or 0,
            nodes=progress.nodes,
            spare_nodes=progress.spare_nodes,
            min_nodes=self._settings.pool.min_nodes,
            term=record.term,
            generation=planner.generation,
            faults=record.faults,
            skipped_samples=sum(skip.end - skip.start for skip in record.skips),
            micro_size=micro_size and micro_size_at(progress.step + 1, micro_size, record.splits),
            checkpoint=saved[-1] if saved else None,
            slowdowns=dict(self._generations.stragglers.slowdowns),
            tally=self._told,
        )

    @property
    def why_not_save(self) -> str:
        if not self._rounds.uses_trainer and self._ledger.accountant.tally.steps > 0:
            return "the script has no Trainer or Guard, so only it can save."
        if self._waiting_with and self._ledger.saved_step is None:
            return "the job is waiting for nodes, and has nothing to save yet."
        return ""

    @property
    def is_short_of_nodes(self) -> bool:
        is_idle = self._generations.is_holding or not self._rounds.is_under_way
        return is_idle and not self._roster.choose_from(self._roster.usable)

    def tell(self, now: float) -> None:
        members, generations, all_present = self._roster.members, self._generations, self._all_present
        outlook = Outlook(
            progress=self.progress,
            uses_trainer=self._rounds.uses_trainer,
            all_present=all_present,
        )
        is_training = generations.is_training if outlook.uses_trainer else all_present
        is_due = now >= self._next_pulse
        if is_due:
            self._next_pulse = now + self._settings.timeouts.pulse_s
        if is_due or len(members) == 1:
            self._told = outlook.progress.tally
        for member in members:
            if is_due or member.is_own:
                member.send(replace(outlook, is_training=is_training and member.is_seated))

    def look(self, now: float, needs_nodes: bool) -> None:
        self._break_deadlock(now)
        pool, nodes = self._settings.pool, len(self._roster.usable)
        waiting_with = nodes if needs_nodes and self.is_short_of_nodes else 0
        if waiting_with and waiting_with != self._waiting_with:
            lack = f"needs {pool.min_nodes}"
            if nodes >= pool.min_nodes:
                lack = f"no choice of them has a world size that divides {pool.world_size_divides}"
            message = f"waiting for nodes: the job has {nodes}, and {lack}"
            earlier = self._ledger.run.earlier.status
            if earlier in ("finished", "failed") and not self._rounds.has_started:
                message += f"; the run had {earlier}, and will be started again"
            self._ledger.emit("waiting", self.step, nodes=nodes, message=message)
        self._waiting_with = waiting_with
        self._keep_accounts()

    @property
    def _all_present(self) -> bool:
        seated = self._roster.seated
        return bool(seated) and all(m.ranks and all(rank.is_alive for rank in m.ranks) for m in seated)

    def _keep_accounts(self) -> None:
        accountant, step = self._ledger.accountant, self.step
        # A Trainer's ranks report each step. Those of an unchanged script are only seen from outside.
        is_seen = not self._rounds.uses_trainer and self._all_present and not self._rounds.is_broken
        if is_seen and step > self._seen_step:
            accountant.resume()
            accountant.progressed(step - self._seen_step)
        self._seen_step = step
        accountant.advance(is_waiting=bool(self._waiting_with))

    def _break_deadlock(self, now: float) -> None:
        seated = self._roster.seated
        stuck = {
            (member, number): phase
            for member in seated
            for number, phase in (member.pulse.stuck or {}).items()
        }
        found = all(member.pulse.stuck is not None for member in seated) and find_deadlock(stuck)
        self._stuck_since = (self._stuck_since or now) if found else None
        if found and self._stuck_since and now - self._stuck_since > _DEADLOCK_CONFIRMED_AFTER_S:
            (member, number), what = found
            member.send(Blame(number, what))
            self._stuck_since = None
