"""The run record, which holds every decision about a run. Each journal entry stores a complete copy."""

import re
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict, replace

from ...ops.errors import UsageError
from ...ops.schema.stored import LAYOUT_PREFIX, TRAINER_PREFIX, CheckpointRef, MeshShape, Ranking, Span, Split
from ...ops.schema.tally import Tally

KEPT_INCIDENTS = 10
KEPT_ANSWERS = 20
# The name includes the term, so that a later term can recognize uploads that will never be committed.
SNAPSHOT_FOLDER = re.compile(r"(?:checkpoints|incidents|frozen)/\d{1,19}-(?P<term>\d{1,19})t[0-9a-f]{8}")

Status = Literal["running", "finished", "stopped", "preempted", "interrupted", "failed"]


class Retention(Struct, frozen=True):
    keep_last: int = 3
    keep_every: int | None = None


class Peer(Struct, frozen=True):
    """One agent process. A restarted agent gets a new id."""

    id: str
    name: str
    # Where it listens for other agents. The port is 0 in a job of one node, which does not listen.
    host: str = ""
    port: int = 0


class Budget(Struct, frozen=True, kw_only=True):
    """The recovery attempts used since the last progress."""

    # A checkpoint beyond this step resets all but the restarts.
    step: int = 0
    restarts: int = 0
    # The step of the first restart. A checkpoint beyond it resets the restarts.
    restart_step: int = 0
    first_traceback: str = ""
    ooms: int = 0
    oom_step: int | None = None
    node_lost_step: int | None = None
    rollbacks: int = 0
    rollback_step: int = 0
    # The last non-finite batch, its step, and the batches already skipped in a row at that step.
    nan_batch: Span | None = None
    nan_step: int | None = None
    skipped_in_a_row: tuple[Span, ...] = ()


class Answer(Struct, frozen=True):
    """The result of an operator's request."""

    step: int
    refusal: str = ""


class FinishedPhase(Struct, frozen=True, kw_only=True):
    """What a Trainer or a Guard left behind when the script went on to another."""

    identity: dict[str, str]
    # Oldest first. The last has the state at the phase's end.
    checkpoints: tuple[CheckpointRef, ...]
    ranking: Ranking | None
    ended: dict[str, int]
    skips: tuple[Span, ...]
    splits: tuple[Split, ...]


class RunRecord(Struct, frozen=True, kw_only=True):
    run_id: str
    term: int = 0
    # None after the coordinator has resigned. `successor` may then be the id of the node to take over.
    coordinator: Peer | None = None
    successor: str = ""
    # The coordinator resigned while the ranks needed no restart, so the next one may keep them running.
    keeps_ranks: bool = False
    # The nodes that train, and a digest of what all of a job's nodes must have in common.
    nodes: tuple[Peer, ...] = ()
    job: str = ""
    mesh: MeshShape = MeshShape()
    status: Status = "running"
    reason: str = ""
    exit_code: int = 0
    script: str = ""
    identity: dict[str, str] = {}
    timeline: int = 0
    # The furthest step that `outlast rollback` has undone.
    undone_step: int = 0
    # Oldest first.
    checkpoints: tuple[CheckpointRef, ...] = ()
    ranking: Ranking | None = None
    # Checkpoints that a rollback undid. They are never resumed, and are deleted at the next commit.
    abandoned: tuple[CheckpointRef, ...] = ()
    incidents: tuple[CheckpointRef, ...] = ()
    skips: tuple[Span, ...] = ()
    splits: tuple[Split, ...] = ()
    # The step at which each loop ended, by its target. `break` can end a loop before its target.
    ended: dict[str, int] = {}
    budget: Budget = Budget()
    faults: dict[str, int] = {}
    # By the request's id.
    answers: dict[str, Answer] = {}
    # The tally at the start of this term. The heartbeat has the current one.
    tally: Tally = Tally()
    # The fields above describe the phase after these.
    phases: tuple[FinishedPhase, ...] = ()

    @property
    def is_alone(self) -> bool:
        """True if the job has one node, so that no other node can take over."""
        return bool(self.coordinator and not self.coordinator.port)

    def all_checkpoints(self) -> list[CheckpointRef]:
        """Those of every phase."""
        return [*(ref for phase in self.phases for ref in phase.checkpoints), *self.checkpoints]

    def as_of_phase(self, number: int) -> "RunRecord":
        """For a finished phase, the record with that phase's fields in place of the current one's."""
        return replace(self, **asdict(self.phases[number])) if number < len(self.phases) else self

    def fixed_settings(self) -> list[dict[str, str]]:
        """For each phase that has a checkpoint, what its identity says that a resize must not change."""
        identities = [phase.identity for phase in self.phases] + [self.identity] * bool(self.checkpoints)
        prefixes = LAYOUT_PREFIX, TRAINER_PREFIX
        return [{k: v for k, v in each.items() if k.startswith(prefixes)} for each in identities]

    def folders(self) -> set[str]:
        refs = (*self.all_checkpoints(), *self.abandoned, *self.incidents)
        return {*(ref.folder for ref in refs), *(ref.frozen.folder for ref in refs if ref.frozen)}


def reopened(record: RunRecord, coordinator: Peer, job: str, tally: Tally) -> RunRecord:
    """The record at the start of a new term."""
    if record.status == "failed":
        # An operator has restarted the run, so the failed recovery's budget, skips and splits are reset.
        record = _reset_to_last_checkpoint(record)
    if record.status == "finished":
        record = replace(record, budget=Budget())
    return replace(
        record,
        term=record.term + 1,
        coordinator=coordinator,
        successor="",
        keeps_ranks=False,
        job=job,
        status="running",
        reason="",
        tally=tally,
    )


def _reset_to_last_checkpoint(record: RunRecord) -> RunRecord:
    last = record.checkpoints[-1] if record.checkpoints else None
    step, cursor = (last.step, last.cursor) if last else (0, 0)
    return replace(
        record,
        budget=Budget(),
        skips=tuple(skip for skip in record.skips if skip.start < cursor),
        splits=tuple(split for split in record.splits if split.step <= step),
    )


def with_next_phase(record: RunRecord) -> RunRecord:
    """Of the finished phase it keeps the last checkpoint, the best ones and the permanent ones."""
    kept = {*record.checkpoints[-1:], *best_of(record.checkpoints, record.ranking)}
    finished = FinishedPhase(
        identity=record.identity,
        checkpoints=tuple(ref for ref in record.checkpoints if ref.permanent or ref in kept),
        ranking=record.ranking,
        ended=record.ended,
        skips=record.skips,
        splits=record.splits,
    )
    empty = FinishedPhase(identity={}, checkpoints=(), ranking=None, ended={}, skips=(), splits=())
    return replace(
        record,
        **asdict(empty),
        phases=(*record.phases, finished),
        # No state from before counts as one of the new phase's.
        timeline=record.timeline + 1,
        undone_step=0,
        abandoned=(),
        budget=Budget(),
    )


def committed(record: RunRecord, new: CheckpointRef, retention: Retention, save_every: int) -> RunRecord:
    earlier = [ref for ref in record.checkpoints if ref.step < new.step]
    if retention.keep_every and earlier:
        # By step and not by count, so that an extra save at a preemption does not shift the pattern.
        period = retention.keep_every * save_every
        new = replace(new, permanent=new.step // period > earlier[-1].step // period)
    refs = [*earlier, new]
    kept = {*refs[-retention.keep_last :], *best_of(refs, record.ranking)}
    return replace(
        record,
        checkpoints=tuple(ref for ref in refs if ref.permanent or ref in kept),
        abandoned=(),
        budget=_refilled(record.budget, new.step),
    )


def _refilled(budget: Budget, saved_step: int) -> Budget:
    if saved_step > budget.restart_step:
        budget = replace(budget, restarts=0, restart_step=0, first_traceback="")
    if saved_step <= budget.step:
        return budget
    return Budget(
        restarts=budget.restarts, restart_step=budget.restart_step, first_traceback=budget.first_traceback
    )


def ranked(refs: Sequence[CheckpointRef], ranking: Ranking | None, ema: bool) -> list[CheckpointRef]:
    """The checkpoints that have a score, best first. The earlier one wins a tie."""
    sign = -1 if ranking and ranking.maximize else 1
    scored = [(sign * score, ref.step, ref) for ref in refs if (score := ref.scores[ema]) is not None]
    return [ref for _, _, ref in sorted(scored, key=lambda each: each[:2])]


def best_of(refs: Sequence[CheckpointRef], ranking: Ranking | None) -> set[CheckpointRef]:
    return {
        ref for ema in (False, True) for ref in ranked(refs, ranking, ema)[: ranking.keep if ranking else 0]
    }


def rolled_back(record: RunRecord, to: CheckpointRef) -> RunRecord:
    return replace(
        record,
        timeline=record.timeline + 1,
        checkpoints=tuple(ref for ref in record.checkpoints if ref.step <= to.step),
        abandoned=(*record.abandoned, *(ref for ref in record.checkpoints if ref.step > to.step)),
    )


def checkpoint_at(record: RunRecord, step: int) -> CheckpointRef:
    for ref in record.checkpoints:
        if ref.step == step:
            return ref
    steps = ", ".join(str(ref.step) for ref in record.checkpoints[-20:])
    advice = f"Its newest are: {steps}." if steps else "It has none. Only a Trainer or a Guard makes them."
    raise UsageError(f"the run has no checkpoint of step {step}.\n{advice}")


def rolled_back_by_hand(record: RunRecord, step: int, from_step: int) -> RunRecord:
    """The record after `outlast rollback`, without any decision made after that step's checkpoint."""
    record = _reset_to_last_checkpoint(rolled_back(record, checkpoint_at(record, step)))
    ended = {target: end for target, end in record.ended.items() if end <= step}
    return replace(record, ended=ended, undone_step=max(record.undone_step, from_step))


def with_answer(record: RunRecord, request_id: str, answer: Answer) -> RunRecord:
    return replace(record, answers=dict([*record.answers.items(), (request_id, answer)][-KEPT_ANSWERS:]))


def with_incident(record: RunRecord, new: CheckpointRef) -> RunRecord:
    return replace(record, incidents=(*record.incidents, new)[-KEPT_INCIDENTS:])


def with_fault(record: RunRecord, cause: str) -> RunRecord:
    return replace(record, faults={**record.faults, cause: record.faults.get(cause, 0) + 1})
