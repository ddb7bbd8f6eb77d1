"""Validation during training: when it is due, and how scores drive early stopping and the scheduler."""

import math
from collections.abc import Callable
from typing import Any

from ...ops.errors import UsageError
from ...ops.ipc.messages import Plan, Position, RankEvent
from ...ops.ipc.rank_progress import Phase
from ...ops.schema.stored import Ranking, Scores, Span
from ..data.batches import Batches, epoch_at, next_batch, stride_of
from ..distributed.group import Group
from ..features.ema import Ema
from ..features.schedule import Scheduling
from ..features.scoring import Ranks, Scorer
from ..features.validation import Validation
from ..runtime.link import Abandoned, Link
from ..step.stepper import Computation


class Validator:
    def __init__(
        self,
        validation: Validation,
        computation: Computation,
        data: Batches,
        ema: Ema | None,
        scheduling: Scheduling,
        link: Link,
    ) -> None:
        if validation.every is None and data.stream:
            raise UsageError("a stream has no epochs, so its Validation needs every=, in steps.")
        self._validation, self._data, self._ema = validation, data, ema
        self._scheduling, self._link, self._seed = scheduling, link, computation.seed
        evaluate = validation.evaluate or computation.loss
        self._scorer = Scorer(
            validation.data,
            evaluate,
            validation.summarize,
            computation.model,
            computation.strategy,
            computation.precision.autocast,
        )
        self.load_state_dict(None)

    @property
    def ranking(self) -> Ranking | None:
        best = self._validation.best
        return Ranking(best, self._validation.mode == "max", self._validation.keep) if best else None

    @property
    def should_stop_early(self) -> bool:
        return self._validation.patience is not None and self._without_gain >= self._validation.patience

    def is_due(self, position: Position, skips: tuple[Span, ...]) -> bool:
        if position.validated or not position.step:
            return False
        if every := self._validation.every:
            return position.step % every == 0
        epoch_end = (epoch_at(self._data, position.cursor - 1) + 1) * stride_of(self._data)
        return next_batch(self._data, self._seed, position.cursor, skips, epoch_end) is None

    def validate(
        self, position: Position, plan: Plan, group: Group, begin_update: Callable[[], None]
    ) -> tuple[dict[str, float], Scores]:
        """Returns the metrics (the EMA's under `ema/`) and the scores. Updates state only after scoring."""
        # An off-schedule final validation must not affect the scheduler or early stopping, because a run
        # that is later extended would then differ from one that never stopped.
        validation, is_scheduled = self._validation, self.is_due(position, plan.skips)
        ranks = Ranks(group.rank, group.world_size, group.gather_messages, lambda: self._pace(group))
        figures, ema_figures = self._scorer.score(ranks), {}
        if self._ema:
            with self._ema.applied():
                ema_figures = self._scorer.score(ranks)
        name = validation.best or "loss"
        needs_score = validation.best or validation.patience or self._scheduling.needs_score
        if needs_score and name not in figures:
            raise UsageError(
                f"the validation has no figure {name!r}, only {', '.join(figures)}.\nCheck its best=."
            )

        begin_update()
        self.latest = figures | {f"ema/{name}": value for name, value in ema_figures.items()}
        if needs_score and is_scheduled:
            self._record_score(figures[name])
        scores: Any = [
            each.get(name, math.nan) if validation.best else math.nan for each in (figures, ema_figures)
        ]
        finite: Scores = tuple(score if math.isfinite(score) else None for score in scores)  # type: ignore
        if group.rank == 0:
            shown = {name: value if math.isfinite(value) else None for name, value in self.latest.items()}
            self._link.send(RankEvent("validated", position.step, {"figures": shown}))
            if self.should_stop_early:
                message = f"{name} has not improved in {self._without_gain} validations"
                self._link.send(RankEvent("early_stop", position.step, {"message": message}))
        return self.latest, finite

    def close(self) -> None:
        self._scorer.close()

    def state_dict(self) -> dict[str, Any]:
        return {
            "best": self._best,
            "without_gain": self._without_gain,
            "latest": self.latest,
            "goal": self._goal,
        }

    def load_state_dict(self, saved: dict[str, Any] | None) -> None:
        saved = saved if saved and saved["goal"] == self._goal else {}
        self._best: float = saved.get("best", math.inf)
        self._without_gain: int = saved.get("without_gain", 0)
        self.latest: dict[str, float] = saved.get("latest", {})

    @property
    def _goal(self) -> str:
        return f"{self._validation.mode} {self._validation.best or 'loss'}"

    def _record_score(self, score: float) -> None:
        cost = -score if self._validation.mode == "max" else score
        is_gain = cost < self._best - self._validation.min_delta
        self._best, self._without_gain = (cost, 0) if is_gain else (self._best, self._without_gain + 1)
        self._scheduling.after_validation(score)

    def _pace(self, group: Group) -> None:
        """Runs before each micro-batch. A fault or a stop abandons the validation, which is redone later."""
        link = self._link
        link.progress.show(Phase.VALIDATING)
        must_leave = link.abandon_is_requested
        if must_leave if link.can_abandon_step else any(group.gather(must_leave, bool)):
            raise Abandoned
