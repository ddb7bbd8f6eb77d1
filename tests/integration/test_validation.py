import pytest
import safetensors.torch
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import TensorDataset

from outlast.ops import OutlastError
from outlast.trainer import Batches, Ema, Sum, Validation, load
from rig.jobs import listed, outlast, saved_steps
from rig.trainers import assert_same_bits, events, mean_square

GENERATOR = torch.Generator().manual_seed(0)
HELD_OUT = TensorDataset(*torch.randn(2, 23, 4, generator=GENERATOR), torch.arange(23))


def confusion(model, batch):
    x, y, index = batch
    counts = torch.bincount(y.argmax(1) * 4 + model(x).argmax(1), minlength=16).view(4, 4)
    return {
        "loss": mean_square(model, batch),
        "confusion": Sum(counts),
        "seen": Sum(torch.bincount(index, minlength=23)),
    }


def mean_iou(totals):
    counts = totals["confusion"]
    assert totals["seen"].tolist() == [1] * 23
    return {"miou": (counts.diag() / (counts.sum(0) + counts.sum(1) - counts.diag())).mean()}


def scripted(scores):
    """The model's own score at each step is given, by a buffer that counts the updates."""

    def net():
        model = torch.nn.Linear(4, 4)
        model.register_buffer("updates", torch.zeros(()))
        return model

    return net, lambda model, batch: {"score": scores[round(float(model.updates))]}


def counting(trainer):
    trainer.after_update(lambda step: trainer.model.updates.fill_(step))
    return trainer


def test_a_figure_that_is_no_mean_counts_each_sample_once_and_can_be_had_from_a_checkpoint(make):
    validation = Validation(Batches(HELD_OUT, 5), confusion, summarize=mean_iou)
    trainer = make(validation=validation)
    assert [step.number for step in trainer.steps(10) if step.validation] == [4, 8]
    assert [event["step"] for event in events(trainer, "validated")] == [4, 8, 10]

    at_once = confusion(trainer.model, HELD_OUT[:])
    totals = {name: getattr(value, "value", value) for name, value in at_once.items()}
    assert trainer.last_validation == pytest.approx(
        {"loss": totals["loss"].item(), "miou": mean_iou(totals)["miou"].item()}
    )
    load(trainer.url, fresh := make(url="unused").model)
    assert validation.run(fresh) == trainer.last_validation

    (unvalidated := make(url="unvalidated")).fit(10)
    assert_same_bits(trainer, unvalidated)


@pytest.mark.parametrize("stop", [None, 6, 7])
def test_the_best_are_kept_and_patience_ends_the_run_also_across_a_resume(make, tmp_path, stop):
    net, evaluate = scripted({2: 0.1, 4: 0.7, 6: 0.3, 7: 0.0, 8: 0.9, 10: float("nan"), 12: 0.8, 14: 0.85})

    def build():
        rules = {"every": 2, "best": "score", "mode": "max", "keep": 2, "patience": 3}
        return counting(
            make(net=net, validation=Validation(Batches(HELD_OUT, 23), evaluate, **rules), save_every=1)
        )

    if stop:
        build().fit(stop)
    (trainer := build()).fit(100)
    assert [event["step"] for event in events(trainer, "early_stop")] == [14]
    best = {each["step"]: each["score"] for each in listed("checkpoints", trainer.url) if each["best"]}
    assert best == pytest.approx({8: 0.9, 14: 0.85}) and 4 not in saved_steps(trainer.url)
    assert outlast("export", trainer.url, tmp_path / "best.safetensors", "--step=best").code == 0
    assert safetensors.torch.load_file(tmp_path / "best.safetensors")["updates"] == 8
    assert not list(build().steps(200))


def test_the_ema_is_validated_and_ranked_apart(make):
    # The average of the count lags, so it meets the one good score later than the model does.
    net, evaluate = scripted({count: abs(count - 3) for count in range(20)})
    validation = Validation(Batches(HELD_OUT, 23), evaluate, every=1, best="score")
    trainer = counting(make(net=net, validation=validation, ema=Ema(0.5, warm_up=False), save_every=100))
    trainer.fit(12)
    assert trainer.last_validation == {"score": 9, "ema/score": 8}
    assert load(trainer.url, trainer.model, step="best").step == 3
    assert load(trainer.url, trainer.model, step="best", ema=True).step == 4
    assert round(float(trainer.model.updates)) == 3


def test_a_plateau_lowers_the_rate_and_resumes(make):
    net, evaluate = scripted(dict.fromkeys(range(20), 1.0))

    def build():
        validation = Validation(Batches(HELD_OUT, 23), evaluate, every=2, best="score")
        return make(
            net=net,
            validation=validation,
            schedule=lambda each: ReduceLROnPlateau(each, factor=0.5, patience=1),
        )

    rates = [step.lr[0] for target in (3, 4, 12) for step in build().steps(target)]
    assert rates == [0.01] * 6 + [0.005] * 4 + [0.0025] * 2


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"best": "accuracy"}, "no figure 'accuracy', only loss"),
        ({"evaluate": confusion}, "'confusion' is not one number"),
        ({"evaluate": lambda model, batch: {"rows": batch[2]}}, "must be one number, or a Sum"),
        ({"mode": "highest"}, "mode must be"),
    ],
)
def test_a_validation_that_cannot_work_is_refused_by_name(make, options, expected):
    with pytest.raises(OutlastError, match=expected):
        make(validation=Validation(Batches(HELD_OUT, 5), **options)).fit(1)


def test_an_epoch_whose_last_batch_is_skipped_is_validated_all_the_same(make):
    def loss(model, batch):
        return mean_square(model, batch) * (float("nan") if len(batch[0]) == 2 else 1)

    trainer = make(loss=loss, validation=Validation(Batches(HELD_OUT, 23)))
    trainer.fit(epochs=2)
    assert [event["step"] for event in events(trainer, "validated")] == [3, 6]


def test_a_loop_that_has_ended_does_not_validate_a_later_loops_checkpoint(make):
    validation = Validation(Batches(HELD_OUT, 23), every=100)
    (first := make(validation=validation)).fit(4)
    with pytest.raises(ZeroDivisionError):
        for step in first.steps(12):
            assert 1 / (step.number - 7)
    (again := make(validation=validation)).fit(4)
    again.fit(12)
    assert [event["step"] for event in events(again, "validated")] == [4, 12]


def test_a_module_is_put_back_through_its_own_train_method(make):
    class Merging(torch.nn.Linear):
        is_merged = False

        def train(self, mode=True):
            if self.is_merged == mode:
                self.is_merged = not mode
                self.weight.data.mul_(0.5 if mode else 2)
            return super().train(mode)

    validation = Validation(Batches(HELD_OUT, 23), every=1)
    (trainer := make(net=lambda: Merging(4, 4), validation=validation)).fit(3)
    (plain := make(url="plain", net=lambda: Merging(4, 4))).fit(3)
    assert not trainer.model.is_merged
    assert torch.equal(trainer.model.weight, plain.model.weight)
