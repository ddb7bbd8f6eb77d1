"""One pass over the validation data, split among the ranks. The result does not depend on the world size."""

import contextlib
import numbers
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import torch
import torch.distributed as dist

from ...ops.errors import UsageError
from ...ops.schema.stored import Span
from ...storage.checkpoint.shards import is_sharded
from ..common.modes import Modes
from ..common.results import Loss, Sum, unpack
from ..common.seeding import Purpose, derive, keeping_generators, seed_all
from ..data.batches import Batches, cut, unshuffled
from ..data.feed import Assignment, Feed
from ..distributed.mesh import Mesh
from ..distributed.strategy import Strategy
from ..distributed.tree import TreeSum, leaves_of, subtrees
from ..distributed.wrappers import reshard
from ..runtime.startup import run_seed


@dataclass(frozen=True)
class Ranks:
    rank: int
    world_size: int
    gather: Callable[[bytes], list[bytes]]
    # Called before each micro-batch. It may raise to leave the pass.
    pace: Callable[[], None] = lambda: None

    def by_share(self, mesh: Mesh) -> "Ranks":
        """Takes the ranks that share a batch for one."""
        rank, size = mesh.data_rank(self.rank), mesh.data_size(self.world_size)
        return Ranks(rank, size, lambda message: mesh.one_per_share(self.gather(message)), self.pace)

    @classmethod
    def alone(cls) -> "Ranks":
        return cls(0, 1, lambda message: [message])

    @classmethod
    def of_default_group(cls) -> "Ranks":
        def gather(message: bytes) -> list[bytes]:
            messages = [b""] * dist.get_world_size()
            dist.all_gather_object(messages, message)
            return messages

        return (
            cls(dist.get_rank(), dist.get_world_size(), gather) if dist.get_world_size() > 1 else cls.alone()
        )


class _Total(msgspec.Struct, array_like=True):
    shape: tuple[int, ...]
    # In float64, which holds whole numbers exactly up to 2^53.
    values: bytes
    # None for a Sum.
    weight: float | None
    is_whole: bool

    def __add__(self, other: "_Total") -> "_Total":
        if (self.shape, self.weight is None) != (other.shape, other.weight is None):
            raise UsageError("a validation figure changed its shape or its kind from one batch to the next.")
        values = (np.frombuffer(self.values) + np.frombuffer(other.values)).tobytes()
        weight = None if self.weight is None else self.weight + (other.weight or 0)
        return _Total(self.shape, values, weight, self.is_whole and other.is_whole)

    def result(self) -> Any:
        values = torch.from_numpy(np.frombuffer(self.values).copy()).reshape(self.shape)
        if self.weight is not None:
            return float(values) / self.weight
        return values.long() if self.is_whole else values


class _Totals(msgspec.Struct, array_like=True):
    by_name: dict[str, _Total]

    def __iadd__(self, other: "_Totals") -> "_Totals":
        for name, total in other.by_name.items():
            self.by_name[name] = self.by_name[name] + total if name in self.by_name else total
        return self


class Scorer:
    def __init__(
        self,
        data: Batches,
        evaluate: Callable[[Any, Any], Any],
        summarize: Callable[[dict[str, Any]], Mapping[str, Any]] | None,
        model: torch.nn.Module,
        strategy: Strategy,
        autocast: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> None:
        self._data, self._evaluate, self._summarize = data, evaluate, summarize
        self._model, self._strategy, self._autocast = model, strategy, autocast
        self._seed, self._device = run_seed(), next(model.parameters(), torch.empty(0)).device
        self._feed = Feed(unshuffled(data), self._seed, self._device)

    def score(self, ranks: Ranks) -> dict[str, float]:
        data, ranks = self._data, ranks.by_share(self._strategy.mesh)
        spans = cut(whole := Span(0, data.length), data.micro_size)
        work = Assignment(0, whole, spans, leaves_of(ranks.rank, ranks.world_size, len(spans)))
        padded_for = ranks.world_size if self._strategy.needs_equal_passes else None
        turns, own = work.turns(padded_for), TreeSum()
        self._feed.expect(lambda: (span for _, span in work.turns()))
        with _evaluating(self._model), keeping_generators(self._device):
            for leaf, span in turns:
                ranks.pace()
                batch = self._feed.get(span, is_expected=leaf is not None)
                seed_all(derive(self._seed, Purpose.VALIDATION, span.start), self._device)
                with self._autocast():
                    result = self._evaluate(self._model, batch)
                if leaf is not None:
                    own.add(range(leaf, leaf + 1), _totals_of(result, span.end - span.start))
        tree = TreeSum()
        for rank, message in enumerate(ranks.gather(msgspec.msgpack.encode(own.partials()))):
            nodes = subtrees(leaves_of(rank, ranks.world_size, len(spans)))
            for node, totals in zip(nodes, msgspec.msgpack.decode(message, type=list[_Totals]), strict=True):
                tree.add(node, totals)
        return self._figures({name: total.result() for name, total in tree.total().by_name.items()})

    def close(self) -> None:
        self._feed.close()

    def _figures(self, totals: dict[str, Any]) -> dict[str, float]:
        summarize = self._summarize
        summary = summarize(totals) if summarize else {}
        if not isinstance(summary, Mapping):
            raise UsageError(f"summarize must return a dict of numbers; got {type(summary).__name__}.")
        if wide := [
            name for name, value in (summary if summarize else totals).items() if not _is_number(value)
        ]:
            raise UsageError(
                f"the validation figure {wide[0]!r} is not one number.\nReduce it in summarize=."
            )
        return {
            str(name): float(value) for name, value in (totals | dict(summary)).items() if _is_number(value)
        }


@contextlib.contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = Modes(model)
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        reshard(model)
        modes.restore()


def _totals_of(result: Any, samples: int) -> _Totals:
    if isinstance(result, Mapping):
        figures, weight = result, float(samples)
    elif not isinstance(result, Loss | torch.Tensor):
        raise UsageError(f"evaluate must return a loss, a Loss or a dict; got {type(result).__name__}.")
    else:
        value, weight, _ = unpack(
            Loss(result.value, result.weight) if isinstance(result, Loss) else result, samples
        )
        figures = {"loss": value, **((isinstance(result, Loss) and result.metrics) or {})}
    totals = {}
    for name, figure in figures.items():
        is_sum = isinstance(figure, Sum)
        if not (is_sum or _is_number(figure)):
            raise UsageError(f"the validation figure {name!r} must be one number, or a Sum.")
        value: Any = figure.value if is_sum else figure
        value = value.full_tensor() if is_sharded(value) else value
        tensor = (
            torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None).detach().cpu()
        )
        values = tensor.double() if is_sum else tensor.double().reshape(()) * weight
        if is_sum or weight:
            is_whole = not tensor.is_floating_point()
            totals[str(name)] = _Total(
                tuple(values.shape), values.numpy().tobytes(), None if is_sum else weight, is_whole
            )
    return _Totals(totals)


def _is_number(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, torch.Tensor) else isinstance(value, numbers.Real)
