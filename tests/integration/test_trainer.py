"""The Trainer in this process, as one rank."""

import copy
import os
import weakref

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim.lr_scheduler import ConstantLR, CosineAnnealingLR, MultiStepLR, SequentialLR, StepLR
from torch.utils.data import DataLoader

from outlast.ops import OutlastError
from outlast.trainer import Batches, Loss, Trainer
from rig.jobs import listed, outlast
from rig.trainers import assert_same_bits, mean_square


def test_it_matches_a_plain_loop_on_the_same_batches(make):
    seen = []

    def weighted(model, batch):
        x, y, index = batch
        seen.append(index)
        errors, tokens = (model(x) - y).square().mean(1), index % 4
        return Loss(
            (errors * tokens).sum() / tokens.sum(),
            tokens.sum(),
            {"size": (index * tokens).sum() / tokens.sum()},
        )

    trainer = make(loss=weighted)
    plain = copy.deepcopy(trainer.model)
    optimizer = torch.optim.AdamW(plain.parameters(), lr=0.01)
    scheduler = StepLR(optimizer, 7, 0.5)
    for step in trainer.steps(30):
        batch = trainer.samples[torch.cat(seen)]
        expected = weighted(plain, batch)
        seen.clear()
        optimizer.zero_grad()
        expected.value.backward()
        optimizer.step()
        scheduler.step()
        assert step.loss == pytest.approx(expected.value.item(), rel=1e-5)
        assert step.metrics["size"] == pytest.approx(expected.metrics["size"].item(), rel=1e-5)
    assert step.number == 30
    torch.testing.assert_close(trainer.model.state_dict(), plain.state_dict())


@pytest.mark.parametrize(("drop_last", "steps", "samples"), [(False, 4, 50), (True, 3, 48)])
def test_each_epoch_reads_each_sample_once_across_a_resume(make, drop_last, steps, samples):
    seen = []

    def recording(model, batch):
        seen.extend(batch[2].tolist())
        return mean_square(model, batch)

    make(loss=recording, data={"drop_last": drop_last}).fit(2)
    epochs = [step.epoch for step in make(loss=recording, data={"drop_last": drop_last}).steps(epochs=2)]
    assert epochs == [0] * (steps - 2) + [1] * steps
    assert len(seen) == 2 * samples
    assert len(set(seen[:samples])) == len(set(seen[samples:])) == samples
    assert seen[:samples] != seen[samples:]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.conv = nn.Conv2d(2, 2, 2, padding=1).to(memory_format=torch.channels_last)
        self.unused = nn.Parameter(torch.ones(2))
        self.register_buffer("mask", torch.full((2,), -torch.inf))

    def forward(self, x):
        return self.second(self.first(x).tanh()) + self.conv(x.view(-1, 2, 2, 1)).flatten(1)[:, :4]


class WideMomentum(torch.optim.Optimizer):
    """Keeps float32 state for bfloat16 parameters, which load_state_dict would round."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            momentum = self.state[parameter].setdefault("momentum", torch.zeros(parameter.shape))
            parameter -= self.param_groups[0]["lr"] * momentum.mul_(0.9).add_(parameter.grad)


@pytest.mark.parametrize(
    "options", [{"net": Tied}, {"dtype": torch.bfloat16, "optimizer": WideMomentum}], ids=["tied", "bf16"]
)
@pytest.mark.parametrize("stop", [4, 9], ids=["at an epoch's edge", "mid-epoch"])
def test_a_resumed_run_has_the_same_bits(make, options, stop):
    (whole := make(url="whole", **options)).fit(20)
    make(**options).fit(stop)
    (resumed := make(**options)).fit(20)
    assert_same_bits(resumed, whole)
    torch.testing.assert_close(
        resumed.optimizer.state_dict()["state"], whole.optimizer.state_dict()["state"], rtol=0, atol=0
    )


def test_an_unused_parameter_is_left_alone_and_tied_weights_export_under_both_names(make, tmp_path):
    (trainer := make(net=Tied)).fit(5)
    assert trainer.model.unused.tolist() == [1, 1] and trainer.model.unused not in trainer.optimizer.state
    assert outlast("export", trainer.url, tmp_path / "w.safetensors").code == 0
    torch.testing.assert_close(
        safetensors.torch.load_file(tmp_path / "w.safetensors"), trainer.model.state_dict()
    )


def test_a_checkpoint_moves_between_a_plain_and_a_compiled_model(make):
    def compiled():
        return torch.compile(Tied(), backend="eager")

    (whole := make(url="whole", net=Tied)).fit(6)
    make(net=Tied).fit(2)
    make(net=compiled).fit(4)
    (resumed := make(net=Tied)).fit(6)
    assert_same_bits(resumed, whole)


def wrapped(steps):
    for step in steps:  # noqa: UP028
        yield step


@pytest.mark.parametrize("how", ["break", "stop", "wrapped"])
def test_leaving_early_saves_and_ends_the_run(make, how):
    trainer = make()
    steps = trainer.steps(100)
    for step in wrapped(steps) if how == "wrapped" else steps:
        if step.number == 7 and how == "stop":
            trainer.stop()
        elif step.number == 7:
            break
    assert listed("checkpoints", trainer.url)[-1]["step"] == 7
    assert list(make().steps(100)) == []
    assert "by break or stop()" in listed("events", trainer.url)[-2]["message"]
    assert [step.number for step in make().steps(9)] == [8, 9]


@pytest.mark.parametrize("where", ["statement", "inner loop"])
def test_an_exception_in_the_body_does_not_end_the_run(make, where):
    with pytest.raises(KeyError):
        for step in make().steps(10):
            if step.number == 7 and where == "statement":
                raise KeyError
            for _ in map({}.__getitem__, range(step.number == 7)):
                pass
    assert [step.number for step in make().steps(10)] == [6, 7, 8, 9, 10]


def test_a_rollback_after_break_ends_at_the_step_of_the_break(make):
    (whole := make(url="whole")).fit(8)
    trainer = make()
    for step in trainer.steps(100):
        if step.number == 8:
            trainer.model[0].bias.data[0] = torch.nan
            break
    assert listed("status", trainer.url)[0]["faults"] == {"nan": 1}
    assert_same_bits(trainer, whole)


def test_two_loops_in_a_row_go_on_from_each_other(make):
    (whole := make(url="whole")).fit(12)
    trainer = make()
    trainer.fit(3)
    steps = trainer.steps(12)
    assert next(steps).number == 4
    assert [step.number for step in steps] == list(range(5, 13))
    assert_same_bits(trainer, whole)
    assert listed("status", trainer.url)[0]["step"] == 12


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def test_further_state_comes_back_and_what_cannot_be_saved_fails_at_once(make):
    make(state={"mine": Holder({3: (1.5, "x")})}).fit(1)
    make(state={"mine": (holder := Holder(None))}).fit(1)
    assert holder.value == {3: (1.5, "x")}
    with pytest.raises(OutlastError, match="cannot save state/mine/value: it is a object"):
        make(state={"mine": Holder(object())})


def test_an_accepted_learning_rate_takes_effect(make, monkeypatch):
    make().fit(8)
    with pytest.raises(OutlastError, match=r"lr of parameter group 0: was 0\.01, now 0\.1"):
        make(lr=0.1).fit(9)
    monkeypatch.setenv("OUTLAST_ACCEPT_CHANGES", "1")
    (changed := make(lr=0.1)).fit(9)
    monkeypatch.delenv("OUTLAST_ACCEPT_CHANGES")
    (again := make(lr=0.1)).fit(10)
    assert (
        changed.optimizer.param_groups[0]["lr"]
        == again.optimizer.param_groups[0]["lr"]
        == pytest.approx(0.05)
    )


def test_a_changed_schedule_is_refused_and_takes_effect_once_accepted(make, monkeypatch):
    def drop_at(milestone):
        return lambda each: SequentialLR(
            each, [ConstantLR(each, 0.5, 2), MultiStepLR(each, [milestone])], [2]
        )

    make(schedule=drop_at(50)).fit(5)
    with pytest.raises(OutlastError, match=r"milestones of the scheduler: was .*50.*, now .*6"):
        make(schedule=drop_at(6)).fit(10)
    monkeypatch.setenv("OUTLAST_ACCEPT_CHANGES", "1")
    (changed := make(schedule=drop_at(6))).fit(10)
    (whole := make(url="whole", schedule=drop_at(6))).fit(10)
    assert_same_bits(changed, whole)


@pytest.mark.parametrize(
    ("now", "lr"), [(lambda each: CosineAnnealingLR(each, 12), 0.005), (lambda _: None, 0.01)]
)
def test_an_accepted_schedule_does_not_inherit_the_old_ones_last_rate(make, monkeypatch, now, lr):
    make(schedule=lambda each: CosineAnnealingLR(each, 5)).fit(5)
    monkeypatch.setenv("OUTLAST_ACCEPT_CHANGES", "1")
    (longer := make(schedule=now)).fit(6)
    assert longer.optimizer.param_groups[0]["lr"] == pytest.approx(lr)
    with pytest.raises(OutlastError, match="the state of AdamW, not of RMSprop"):
        make(optimizer=torch.optim.RMSprop).fit(7)


def test_a_second_trainer_on_the_same_objects_goes_on(make):
    (whole := make(url="whole")).fit(12)
    (first := make()).fit(9)
    data = Batches(first.samples, size=16, micro_size=5)
    Trainer(
        first.model, first.optimizer, mean_square, data, scheduler=first.scheduler, run_url=first.url
    ).fit(12)
    assert_same_bits(first, whole)


def test_eval_in_the_body_does_not_reach_the_next_step(make):
    def noisy():
        return nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.Dropout(0.5).eval())

    (whole := make(url="whole", net=noisy)).fit(6)
    trainer = make(net=noisy)
    for step in trainer.steps(6):
        trainer.model.train(step.number > 3)
    assert_same_bits(trainer, whole)


def test_a_batch_that_poisons_the_optimizer_is_rolled_back_and_skipped(make):
    def huge_once(model, batch):
        # Finite, but its square overflows in Adam's second moment.
        return mean_square(model, batch) * (1e25 if 11 in batch[2] else 1)

    (trainer := make(loss=huge_once)).fit(epochs=1)
    kinds = [event["kind"] for event in listed("events", trainer.url)]
    assert (kinds.count("rollback"), kinds.count("skip")) == (2, 1)
    assert all(state["exp_avg_sq"].isfinite().all() for state in trainer.optimizer.state.values())
    assert listed("status", trainer.url)[0]["step"] == 3


def test_a_checkpoint_that_a_rollback_abandoned_is_never_resumed(make):
    doomed = make()

    def diverge_at_13(*_):
        if doomed.scheduler.last_epoch == 12:
            doomed.model[0].bias.data[0] = torch.inf

    doomed.optimizer.register_step_post_hook(diverge_at_13)
    with pytest.raises(KeyError):
        for step in doomed.steps(20):
            if step.replayed and step.number < 10:
                raise KeyError
    rollbacks = [event["step"] for event in listed("events", doomed.url) if event["kind"] == "rollback"]
    assert rollbacks[-1] < 10 <= rollbacks[0]
    assert len(os.listdir(doomed.url / "checkpoints")) > len(listed("checkpoints", doomed.url))
    assert next(step.number for step in make().steps(20)) == rollbacks[-1] + 1


def test_the_failed_attempts_tensors_are_freed_before_the_retry(make):
    activations = []

    def fails_once(model, batch):
        hidden = model(batch[0])
        activations.append(weakref.ref(hidden))
        if len(activations) == 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        assert activations[0]() is None
        return hidden.square().mean()

    (trainer := make(loss=fails_once)).fit(1)
    assert listed("status", trainer.url)[0]["faults"] == {"oom": 1}


def changes_a_parameter(model, batch):
    with torch.no_grad():
        model[0].weight.mul_(0.9)
    return mean_square(model, batch)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"loss": lambda model, batch: model(batch[0])}, r"one element.*shape \[5, 4\]"),
        ({"loss": lambda model, batch: Loss(mean_square(model, batch), -1)}, "not negative"),
        ({"loss": changes_a_parameter}, r"changed the parameter 0\.weight in place"),
        ({"net": lambda: nn.DataParallel(nn.Linear(4, 4))}, "DataParallel"),
        ({"net": lambda: nn.Linear(4, 4, device="meta")}, "still on the meta device"),
        ({"precision": "fp8"}, "precision must be"),
        ({"clip_norm": 0}, "clip_norm must be a number above 0"),
        ({"schedule": torch.optim.lr_scheduler.ReduceLROnPlateau}, "needs validation="),
        ({"loggers": ["out.csv"]}, "loggers must be a list of"),
        ({"optimizer": torch.optim.LBFGS}, "LBFGS"),
        ({"save_every": 0}, "save_every must be a whole number"),
        ({"data": {"micro_size": 17}}, "larger than the global batch"),
        ({"data": {"size": 51, "drop_last": True}}, "gives no batch"),
    ],
)
def test_what_cannot_work_is_refused_by_name(make, options, expected):
    with pytest.raises(OutlastError, match=expected):
        make(**options).fit(1)


def test_a_data_loader_is_not_a_data_set():
    with pytest.raises(OutlastError, match="got DataLoader"):
        Batches(DataLoader([1, 2]), size=1)


def test_a_large_state_spans_several_files(make):
    def large():
        model = nn.Linear(4, 4)
        model.register_buffer("table", torch.randn(3, 3_000_000))
        return model

    (first := make(net=large)).fit(1)
    assert len(os.listdir(listed("checkpoints", first.url)[-1]["url"])) > 2
    resumed = make(net=large)
    resumed.model.table.zero_()
    resumed.fit(1)
    assert torch.equal(resumed.model.table, first.model.table)
