"""A large state is copied beside the next step's forward and backward passes."""

import threading

import pytest
import torch
from torch import nn

from outlast.storage import Journal, open_store
from outlast.storage.checkpoint.reader import Reader
from outlast.trainer.checkpoint import overlap, staging
from rig.jobs import fault, saved_steps
from rig.trainers import mean_square


def net():
    return nn.Sequential(nn.Linear(4, 5000), nn.BatchNorm1d(5000), nn.Linear(5000, 4))


def stored(url, *parts):
    store = open_store(url)
    readers = {ref.step: Reader(store, ref) for ref in Journal(store).read().checkpoints}
    return {step: [reader.read(part) for part in parts] for step, reader in readers.items()}


def write_in_hook(trainer):
    trainer.before_step(lambda _: [each["exp_avg"].mul_(0.5) for each in trainer.optimizer.state.values()])


def write_in_forward(trainer):
    trainer.model[2].register_forward_hook(lambda module, *_: (module.bias.data.mul_(0.5), None)[1])


@pytest.mark.parametrize(("set_up", "overlaps"), [(id, 2), (write_in_hook, 0), (write_in_forward, 0)])
def test_it_holds_what_one_taken_between_the_steps_holds(make, monkeypatch, set_up, overlaps):
    """The copy is made when a forward pass has just changed BatchNorm's statistics."""
    may_fill, has_filled, fill, overlapped = threading.Event(), threading.Event(), staging.Staging.fill, []

    def late_fill(*arguments):
        if threading.current_thread() is not threading.main_thread():
            overlapped.append(may_fill.wait())
        fill(*arguments)
        has_filled.set()

    def train(url):
        def loss(model, batch):
            value = mean_square(model, batch)
            if trainer._session._snapshotter.is_copying:
                may_fill.set()
                has_filled.wait()
            return value

        set_up(trainer := make(url=url, net=net, loss=loss, data={"micro_size": 8, "drop_last": True}))
        for _ in trainer.steps(14):
            assert not trainer._session._snapshotter.is_copying, "the body may borrow the weights"
            may_fill.clear()
            has_filled.clear()
        assert saved_steps(trainer.url) == [5, 10, 14]
        return {
            step: (model, of["state"])
            for step, (model, of) in stored(trainer.url, "model", "optimizer").items()
        }

    monkeypatch.setattr(staging.Staging, "fill", late_fill)
    between = train("between")
    monkeypatch.setattr(overlap, "_SMALL_BYTES", 100_000)
    torch.testing.assert_close(train("beside"), between, rtol=0, atol=0)
    assert len(overlapped) == overlaps


def test_faults_in_the_step_beside_it_lose_no_checkpoint_and_change_no_bit(node, undisturbed):
    faults = [fault("kill", 11, rank=1), fault("nan", 21), fault("poison_buffer", 30, None, "update")]
    large = {"ballast": 9 * 2**20, "steps": 35}
    job = node.run("--keep-last=9", faults=faults, **large).finish()
    assert job.faults == ["crash", "nan", "nan"]
    assert [event["step"] for event in job.events("rollback")] == [20]
    assert saved_steps(job.url) == [0, 10, 20, 30, 35]
    calm = undisturbed(**large)
    assert job.weights == calm.weights
    torch.testing.assert_close(stored(job.url, "model")[20], stored(calm.url, "model")[20], rtol=0, atol=0)
