"""Reads a stream as a fixed number of shards. Micro-batches use them round-robin, whichever rank reads."""

import copy
import math
from collections.abc import Iterator
from typing import Any

import msgspec
import torch

from ...ops.errors import UsageError
from ...ops.schema.stored import Span
from ...storage.checkpoint.codec import pack, unpack
from ..common.seeding import Purpose, derive, keeping_generators, seed_all
from .batches import Batches, collated

_SAMPLES_BETWEEN_TRIALS = (3, 14)
_SAMPLES_COMPARED = 4


class Mark(msgspec.Struct, frozen=True, array_like=True):
    """A position in a shard. A shard that runs out starts its next pass."""

    shard: int
    samples: int = 0
    passes: int = 0
    in_pass: int = 0
    # The data set's state_dict, if it has one that resumes exactly.
    state: bytes | None = None


class _Shard:
    def __init__(self, stream: "Stream", mark: Mark) -> None:
        self._stream, self._number = stream, mark.shard
        self.samples, self._passes, self._in_pass = mark.samples, mark.passes, mark.in_pass
        self._open(mark.state)
        if mark.state is None:
            self.samples, self._in_pass = mark.samples - mark.in_pass, 0
            self.skip_to(mark.samples)

    def mark(self) -> Mark:
        state = pack(self._dataset.state_dict()) if self._stream.has_state else None
        return Mark(self._number, self.samples, self._passes, self._in_pass, state)

    def skip_to(self, samples: int) -> None:
        while self.samples < samples:
            self.take()

    def take(self) -> Any:
        while True:
            seed_all(
                derive(derive(self._stream.seed, Purpose.SHARD, self._number), Purpose.SAMPLE, self.samples)
            )
            for sample in self._iterator:
                self.samples, self._in_pass = self.samples + 1, self._in_pass + 1
                return sample
            if not self._in_pass:
                raise UsageError(self._why_empty())
            self._passes, self._in_pass = self._passes + 1, 0
            self._open(None)

    def _why_empty(self) -> str:
        if self._stream.shards == 1 or self._passes:
            return "the stream gave no sample.\nEach iter() of it must start from its beginning."
        return (
            f"shard {self._number} of the stream's {self._stream.shards} has no sample.\n"
            "Leave out the files that a filter empties, or use fewer micro-batches in a step."
        )

    def _open(self, state: bytes | None) -> None:
        stream = self._stream
        whole = stream.data.dataset
        # Deep-copied, because a Hugging Face stream shares its epoch with its shards and shallow copies.
        part = whole.shard(stream.shards, self._number) if stream.shards > 1 else whole
        self._dataset = copy.deepcopy(part) if hasattr(whole, "shard") else copy.copy(part)
        # set_epoch reseeds a shuffle that precedes take() or skip(), which would then select other samples.
        if hasattr(self._dataset, "set_epoch") and not stream.is_a_selection:
            self._dataset.set_epoch(self._passes)
        # Load the initial state by default, because a shallow copy inherits the original's current state.
        if state := state or stream.first_state:
            self._dataset.load_state_dict(unpack(state))
        seed_all(derive(derive(stream.seed, Purpose.SHARD, self._number), Purpose.ORDER, self._passes))
        self._iterator: Iterator[Any] = iter(self._dataset)


class Stream:
    def __init__(self, data: Batches, seed: int) -> None:
        self.data, self.seed = data, seed
        dataset, per_step = data.dataset, data.size // data.micro_size
        # Hugging Face divides the count of take() or skip() among the shards, which selects other samples.
        self.is_a_selection = has_stage(dataset, ("Take", "Skip"))
        can_shard = hasattr(dataset, "shard") and not self.is_a_selection
        most = getattr(dataset, "num_shards", math.inf) if can_shard else 1
        self.shards = max(
            count for count in range(1, per_step + 1) if per_step % count == 0 and count <= max(most, 1)
        )
        self.first_state: bytes | None = None
        self.has_state = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        self._marks = {number: Mark(number) for number in range(self.shards)}
        self._open: dict[int, _Shard] = {}
        with keeping_generators(torch.device("cpu")):
            self.warning = self._try_resuming()

    def read(self, span: Span) -> tuple[Any, list[Mark]]:
        samples, marks = [], []
        # After an OOM split, or with one part for each rank, a span may not be exactly one micro-batch.
        for cursor in range(span.start, span.end):
            micro_batch, offset = divmod(cursor, self.data.micro_size)
            turn, number = divmod(micro_batch, self.shards)
            samples.append(self._shard_at(number, turn * self.data.micro_size + offset).take())
            if cursor + 1 == span.end or offset + 1 == self.data.micro_size:
                marks.append(self._open[number].mark())
        return collated(self.data, self.seed, span, samples), marks

    def close_shards(self) -> None:
        """Call it before a fork, so that workers do not share the shards' open files."""
        self._open.clear()

    def commit(self, marks: list[Mark]) -> None:
        for mark in marks:
            if mark.samples > self._marks[mark.shard].samples:
                self._marks[mark.shard] = mark

    def state_dict(self) -> bytes:
        return msgspec.msgpack.encode(list(self._marks.values()))

    def load_state_dict(self, saved: bytes | None) -> None:
        marks = msgspec.msgpack.decode(saved, type=list[Mark]) if saved else []
        if len(marks) != self.shards:
            raise UsageError(
                f"the run read its stream as {len(marks)} shards, and this script reads {self.shards}."
            )
        self._marks = {
            mark.shard: mark if self.has_state else msgspec.structs.replace(mark, state=None)
            for mark in marks
        }

    def _shard_at(self, number: int, samples: int) -> _Shard:
        shard, mark = self._open.get(number), self._marks[number]
        # Reading forward is faster than restoring a mark, unless the gap is more than one global batch.
        is_far_behind = shard and mark.state is not None and mark.samples - shard.samples > self.data.size
        if not shard or shard.samples > samples or is_far_behind:
            shard = self._open[number] = _Shard(self, mark if mark.samples <= samples else Mark(number))
        shard.skip_to(samples)
        return shard

    def _try_resuming(self) -> str | None:
        """Tests each way of resuming on the first few samples. Returns a warning if one does not work."""
        dataset = self.data.dataset
        if self.has_state and not hasattr(dataset, "shard"):
            self.first_state = pack(dataset.state_dict())

        def read_on(shard: _Shard, count: int) -> list[Any]:
            return [_fingerprint(shard.take()) for _ in range(count)]

        first, marks, samples = _Shard(self, Mark(0)), [], []
        for count in _SAMPLES_BETWEEN_TRIALS:
            samples += read_on(first, count)
            marks.append(first.mark())
        samples += read_on(first, _SAMPLES_COMPARED)
        if read_on(_Shard(self, Mark(0)), len(samples)) != samples:
            return "the stream gives other samples each time it is read, so it cannot resume exactly"
        if not self.has_state:
            return "the stream has no state_dict, so resuming will read it again up to where it was"
        # Hugging Face replays the current chunk on resume, so a shuffle buffer could pass this short test.
        if not has_stage(dataset, ("BufferShuffled",)) and all(
            read_on(_Shard(self, mark), _SAMPLES_COMPARED) == samples[mark.samples :][:_SAMPLES_COMPARED]
            for mark in marks
        ):
            return None
        self.has_state = False
        return (
            "the stream's state_dict does not bring back the same samples, as with a shuffle buffer, so "
            "resuming will read it again up to where it was"
        )


def has_stage(stage: Any, kinds: tuple[str, ...]) -> bool:
    """Whether a Hugging Face stream's pipeline has a stage whose class name starts with one of `kinds`."""
    if isinstance(stage, list | tuple):
        return any(has_stage(each, kinds) for each in stage)
    inner = [value for name, value in getattr(stage, "__dict__", {}).items() if "ex_iterable" in name]
    name = type(stage).__name__
    return (name.endswith("ExamplesIterable") and name.startswith(kinds)) or has_stage(inner, kinds)


def _fingerprint(sample: Any) -> Any:
    try:
        return pack(sample)
    except UsageError:
        # A sample such as an image. Its repr may hold its address, so compare its parts or its bytes.
        if isinstance(sample, dict):
            return [_fingerprint(item) for item in sample.values()]
        if isinstance(sample, list | tuple):
            return [_fingerprint(item) for item in sample]
        return sample.tobytes() if hasattr(sample, "tobytes") else type(sample)
