"""Orders of the user's own, streams, and data sets too large to list."""

import itertools
import tracemalloc
import uuid

import datasets
import pytest
import torch
from torch.utils.data import IterableDataset, WeightedRandomSampler

from outlast.ops import OutlastError
from outlast.ops.schema.stored import Span
from outlast.trainer import Batches
from outlast.trainer.data.feed import Feed
from rig.trainers import events


def recording(seen):
    def loss(model, batch):
        keys = batch["id"] if isinstance(batch, dict) else batch[-1] if isinstance(batch, list) else batch
        seen.append(keys.tolist())
        return model(torch.ones(len(keys), 4)).square().mean()

    return loss


def micro_batches(make, url, targets, build):
    """What is read when a run is taken to each target in turn, by new objects each time."""
    seen = []
    for target in targets:
        (trainer := make(url=url, loss=recording(seen), **build())).fit(target)
    return seen, trainer


class Numbers(IterableDataset):
    read = 0

    def __init__(self):
        self.next = 0

    def __iter__(self):
        while self.next < 37:
            Numbers.read += 1
            self.next += 1
            yield self.next - 1


class ResumableNumbers(Numbers):
    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def hub_stream(shuffled=False):
    stream = datasets.Dataset.from_dict({"id": list(range(120))}).to_iterable_dataset(num_shards=6)
    return stream.shuffle(seed=1, buffer_size=8) if shuffled else stream


def test_weighted_sampling_resumes_and_differs_by_epoch(make):
    def build():
        return {"data": {"order": WeightedRandomSampler([0.0] * 40 + [1.0] * 10, 32)}}

    whole, _ = micro_batches(make, "whole", [6], build)
    assert whole == micro_batches(make, "parts", [1, 2, 6], build)[0]
    assert {key for batch in whole for key in batch} == set(range(40, 50)) and whole[:8] != whole[8:16]


def test_batches_of_several_scales_keep_their_keys_and_their_edges(make):
    class Scaled:
        def __len__(self):
            return 20

        def __getitem__(self, key):
            return torch.zeros(key[1]), torch.tensor(key[1])

    def order(epoch):
        assert epoch < 3, "no epoch past the target is drawn"
        indices = iter(torch.randperm(20).tolist())
        return [[(next(indices), scale) for _ in range(16 // scale)] for scale in (2, 4, 8)[: 3 - epoch % 2]]

    seen = []
    for target in ({"steps": 2}, {"epochs": 3}):
        make(loss=recording(seen), dataset=Scaled(), data={"order": order, "micro_size": 16}).fit(**target)
    assert seen == [[scale] * (16 // scale) for scale in (2, 4, 8, 2, 4, 2, 4, 8)]


@pytest.mark.parametrize(
    ("stream", "workers", "warning"),
    [
        (ResumableNumbers, 0, None),
        (Numbers, 0, "has no state_dict"),
        (hub_stream, 0, None),
        (hub_stream, 2, None),
        (lambda: hub_stream(shuffled=True), 0, "shuffle buffer"),
    ],
)
def test_a_stream_resumes_exactly_and_one_that_must_be_read_again_is_flagged(make, stream, workers, warning):
    def build():
        return {"dataset": stream(), "data": {"size": 12, "micro_size": 4, "workers": workers}}

    whole, _ = micro_batches(make, "whole", [14], build)
    parts, trainer = micro_batches(make, "parts", [3, 10, 14], build)
    assert parts == whole
    first_pass = list(itertools.chain(*whole))[: 37 if stream in (Numbers, ResumableNumbers) else 120]
    assert sorted(first_pass) == list(range(len(first_pass)))
    messages = [event["message"] for event in events(trainer, "warning")]
    assert (
        all(warning in message for message in messages)
        if warning and messages
        else not warning and not messages
    )


def test_a_stream_with_a_state_is_not_read_again(make):
    def build():
        return {"dataset": ResumableNumbers(), "data": {"size": 8, "micro_size": 4}}

    make(loss=recording([]), **build()).fit(4)
    trainer = make(loss=recording([]), **build())
    Numbers.read = 0
    trainer.fit(5)
    assert Numbers.read == 8


def test_a_stream_that_cannot_resume_is_flagged_at_the_start(make):
    class Unrepeatable:
        def __iter__(self):
            return (uuid.uuid4().int % 1000 for _ in itertools.count())

    (trainer := make(loss=recording([]), dataset=Unrepeatable(), data={"micro_size": 4})).fit(0)
    assert "cannot resume exactly" in events(trainer, "warning")[0]["message"]
    with pytest.raises(OutlastError, match="can be iterated again; got generator"):
        Batches((number for number in range(9)), size=3)


def test_a_billion_samples_cost_no_memory(make):
    seen = []
    trainer = make(loss=recording(seen), dataset=range(10**9))
    trainer.fit(1)
    tracemalloc.start()
    make(loss=recording(seen), dataset=range(10**9)).fit(3)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    keys = list(itertools.chain(*seen))
    assert peak_bytes < 2**22 and len(set(keys)) == 48 and max(keys) > 10**8


def test_a_repeat_does_not_read_a_stream_again():
    feed = Feed(Batches(Numbers(), 4), seed=0, device=torch.device("cpu"))
    first, Numbers.read = feed.get(Span(0, 4)), 0
    assert torch.equal(feed.get(Span(0, 4), is_expected=False), first) and Numbers.read == 0


def test_a_stream_that_is_split_by_take_and_skip_keeps_its_own_samples(make):
    def build():
        return {"dataset": hub_stream().skip(12).take(60), "data": {"size": 12, "micro_size": 4}}

    seen, _ = micro_batches(make, "run", [2, 5], build)
    assert list(itertools.chain(*seen)) == list(range(12, 72))


def test_samples_that_are_held_out_of_a_shuffled_stream_stay_out_in_later_passes(make):
    shuffled = hub_stream().shuffle(seed=1, buffer_size=16)
    held_out = {sample["id"] for sample in shuffled.take(24)}
    data = {"dataset": shuffled.skip(24), "data": {"size": 12, "micro_size": 4}}
    seen, _ = micro_batches(make, "run", [30], lambda: data)
    assert len(held_out) == 24 and held_out.isdisjoint(itertools.chain(*seen))
