"""Reports the job's status to every node, and detects what no node can see alone, such as a deadlock."""

from msgspec.structs import replace

from ...ops.ipc.messages import Fault
from ...ops.ipc.rank_progress import ScriptState
from ...ops.schema.stored import micro_size_at
from ...ops.telemetry.figures import JobFigures, State
from ...storage.run.heartbeat import Progress
from ..control.core import ControlCore
from ..control.job_state import JobPhase
from ..control.run_state import RunState
from ..net.protocol import JobStatus, ReportHang
from ..settings import Settings
from .deadlock import find_deadlock
from .members import Member
from .membership import Membership
from .rounds import Rounds

# Long enough for ranks to answer a Regroup, and for their nodes to report that.
_DEADLOCK_CONFIRMED_AFTER_S = 1.5
# The job's state, by the cause that time is being lost to.
_STATES: dict[str | None, State] = {
    None: "training",
    "checkpoint": "training",
    "rollback": "training",
    "startup": "starting",
    "shutdown": "ending",
}


class JobMonitor:
    def __init__(
        self,
        settings: Settings,
        run_state: RunState,
        membership: Membership,
        core: ControlCore[Member],
        rounds: Rounds,
    ) -> None:
        self._settings, self._run_state, self._membership = settings, run_state, membership
        self._core, self._rounds = core, rounds
        self._next_status = 0.0
        # Metrics show only the last tally broadcast. A successor resumes from it, so counters never fall.
        self._sent_tally = run_state.goodput.tally
        self._waiting_with = 0
        earlier = run_state.run.earlier_progress
        self._seen_step = earlier.step
        self._script = ScriptState(earlier.step, earlier.nan_step)
        self._stuck_since: float | None = None

    @property
    def step(self) -> int:
        """Finished updates."""
        return self._core.planner.step if self._rounds.uses_trainer else self._script.step

    @property
    def progress(self) -> Progress:
        active = self._membership.active
        world_size = sum(member.size for member in active)
        progress = self._core.planner.progress(world_size) if self._rounds.uses_trainer else None
        return replace(
            progress or Progress(self.step, world_size=world_size, nan_step=self._script.nan_step),
            nodes=len(active),
            spare_nodes=len([member for member in self._membership.usable if not member.is_active]),
            is_waiting=bool(self._waiting_with),
            tally=self._run_state.goodput.tally,
        )

    @property
    def figures(self) -> JobFigures:
        run_state, planner, progress = self._run_state, self._core.planner, self.progress
        record, saved = run_state.run.record, run_state.run.confirmed.checkpoints
        micro_size = run_state.hello and run_state.hello.micro_size
        return JobFigures(
            run_id=record.run_id,
            url=run_state.run.store.url,
            script=run_state.rules.script,
            state="waiting"
            if progress.is_waiting
            else _STATES.get(run_state.goodput.losing_to, "recovering"),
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
            has_nan_weights=progress.nan_step is not None,
            skipped_samples=sum(skip.end - skip.start for skip in record.skips),
            micro_size=micro_size and micro_size_at(progress.step + 1, micro_size, record.splits),
            checkpoint=saved[-1] if saved else None,
            snapshot_step=planner.snapshot and planner.snapshot[0],
            snapshot_time=planner.snapshot and planner.snapshot[1],
            slowdowns=dict(self._core.stragglers.slowdowns),
            tally=self._sent_tally,
        )

    @property
    def why_not_save(self) -> str:
        if not self._rounds.uses_trainer and self._run_state.goodput.tally.steps > 0:
            return "the script has no Trainer or Guard, so only it can save."
        if self._waiting_with and self._run_state.saved_step is None:
            return "the job is waiting for nodes, and has nothing to save yet."
        return ""

    @property
    def is_short_of_nodes(self) -> bool:
        is_idle = self._core.state.job is JobPhase.HOLDING or not self._rounds.is_under_way
        return is_idle and not self._membership.choose_from(self._membership.usable)

    def broadcast(self, now: float) -> None:
        members, core, all_present = self._membership.members, self._core, self._all_present
        job_status = JobStatus(
            progress=self.progress,
            uses_trainer=self._rounds.uses_trainer,
            all_present=all_present,
        )
        is_training = core.state.job is JobPhase.TRAINING if job_status.uses_trainer else all_present
        is_due = now >= self._next_status
        if is_due:
            self._next_status = now + self._settings.timeouts.status_s
        if is_due or len(members) == 1:
            self._sent_tally = job_status.progress.tally
        for member in members:
            if is_due or member.is_own:
                member.send(replace(job_status, is_training=is_training and member.is_active))

    def check(self, now: float, needs_nodes: bool) -> None:
        self._break_deadlock(now)
        pool, nodes = self._settings.pool, len(self._membership.usable)
        waiting_with = nodes if needs_nodes and self.is_short_of_nodes else 0
        if waiting_with and waiting_with != self._waiting_with:
            lack = f"needs {pool.min_nodes}"
            if nodes >= pool.min_nodes:
                needs = ["fits the script's mesh"] * bool(self._membership.world_sizes.rule)
                needs += [f"divides {pool.world_size_divides}"] * bool(pool.world_size_divides)
                lack = f"no choice of them has a world size that {' and '.join(needs)}"
            message = f"waiting for nodes: the job has {nodes}, and {lack}"
            earlier = self._run_state.run.earlier.status
            if earlier in ("finished", "failed") and not self._rounds.has_started:
                message += f"; the run had {earlier}, and will be started again"
            self._run_state.emit("waiting", self.step, nodes=nodes, message=message)
        self._waiting_with = waiting_with
        self._track_goodput()

    @property
    def _all_present(self) -> bool:
        active = self._membership.active
        return bool(active) and all(m.ranks and all(rank.is_alive for rank in m.ranks) for m in active)

    def follow_script(self) -> None:
        """Call it after each node's status. An unchanged script's state is kept through a restart."""
        if self._rounds.uses_trainer:
            return
        active, was = self._membership.active, self._script
        seen = ScriptState.of_all([member.status.script for member in active])
        nan_step = (was.nan_step or seen.nan_step) if seen.nan_step or not seen.step else None
        self._script = ScriptState(seen.step or was.step, nan_step)
        if nan_step and not was.nan_step:
            node = next(member.name for member in active if member.status.script.nan_step == nan_step)
            message = (
                f"the script's weights hold NaN after step {nan_step}. Outlast cannot roll back a script "
                "that has no Trainer or Guard, so stop it and resume from one of its own earlier checkpoints."
            )
            self._run_state.fault(Fault(kind="nan", step=nan_step, node=node, message=message), spend=False)

    def _track_goodput(self) -> None:
        goodput = self._run_state.goodput
        step = min((member.status.step for member in self._membership.active), default=0)
        # A Trainer's ranks report each step. An unchanged script's steps come from the nodes' status.
        is_seen = not self._rounds.uses_trainer and self._all_present and not self._core.state.must_restart
        if is_seen and step > self._seen_step:
            goodput.resume()
            goodput.progressed(step - self._seen_step)
        self._seen_step = step
        goodput.advance(is_waiting=bool(self._waiting_with))

    def _break_deadlock(self, now: float) -> None:
        active = self._membership.active
        stuck = {
            (member, number): phase
            for member in active
            for number, phase in (member.status.stuck or {}).items()
        }
        found = all(member.status.stuck is not None for member in active) and find_deadlock(stuck)
        self._stuck_since = (self._stuck_since or now) if found else None
        if found and self._stuck_since and now - self._stuck_since > _DEADLOCK_CONFIRMED_AFTER_S:
            (member, number), what = found
            member.send(ReportHang(number, what))
            self._stuck_since = None
