"""Weights on their way into a run and out of it."""

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from outlast.ops import OutlastError
from outlast.trainer import Ema, Loaded, Pretrained, load
from rig.jobs import listed, outlast
from rig.trainers import assert_same_bits, events


def with_frozen_table():
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
    model.table = nn.Parameter(torch.randn(500_000), requires_grad=False)
    return model


@pytest.mark.parametrize("kind", ["run", "file", "folder", "dict"])
def test_a_new_run_starts_from_pretrained_weights_and_a_resumed_one_never_reads_them(make, tmp_path, kind):
    (earlier := make(url="earlier")).fit(5)
    (folder := tmp_path / "my weights").mkdir()
    safetensors.torch.save_file(earlier.model.state_dict(), folder / "model.safetensors")
    source = {"run": earlier.url, "file": folder / "model.safetensors", "folder": folder}.get(kind)
    (new := make(pretrained=source or earlier.model.state_dict(), ema=(ema := Ema()))).fit(0)
    with ema.applied():
        assert_same_bits(new, earlier)
    assert not new.optimizer.state
    assert [step.number for step in make(pretrained=tmp_path / "gone.safetensors", ema=Ema()).steps(2)] == [
        1,
        2,
    ]


def test_a_partial_load_must_be_asked_for_and_says_what_it_left_out(make):
    source = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 10), nn.Linear(10, 1)).state_dict()
    del source["0.bias"]
    with pytest.raises(OutlastError, match="partial=True"):
        make(url="strict", pretrained=source).fit(0)
    (trainer := make(pretrained=Pretrained(source, partial=True))).fit(0)
    assert torch.equal(trainer.model[0].weight, source["0.weight"])
    assert events(trainer, "pretrained")[0]["left_out"] == (
        "the source has no 0.bias; the model has no 3.weight, 3.bias; the shapes differ for 2.weight, 2.bias"
    )
    with pytest.raises(OutlastError, match="Nothing fits"):
        load({f"module.{name}": value for name, value in source.items()}, trainer.model, partial=True)


def test_frozen_parameters_are_uploaded_once_until_they_change(make):
    make(net=with_frozen_table).fit(12)
    trainer = make(net=with_frozen_table)
    trainer.after_update(
        lambda step: step == 22 and trainer.model.table.data.copy_(trainer.model.table.roll(1))
    )
    trainer.fit(40)
    large = [event["step"] for event in events(trainer, "checkpoint") if event["bytes"] > 2_000_000]
    assert large == [0, 25]
    assert len(list((trainer.url / "frozen").iterdir())) == 1
    assert outlast("verify", trainer.url).code == 0

    (resumed := make(net=with_frozen_table)).fit(40)
    assert_same_bits(resumed, trainer)
    next((trainer.url / "frozen").rglob("*.safetensors")).write_bytes(b"")
    assert outlast("verify", trainer.url).code == 70


def test_export_takes_a_step_the_ema_or_what_trains_and_writes_a_folder_too(make, tmp_path):
    trainer, weights = make(net=with_frozen_table, ema=(ema := Ema(0.9))), {}
    for step in trainer.steps(10):
        weights[step.number] = trainer.model[0].weight.detach().clone()

    def exported(*flags):
        assert outlast("export", trainer.url, tmp_path / "out.pt", *flags).code == 0
        return torch.load(tmp_path / "out.pt")

    assert torch.equal(exported("--step", "5")["0.weight"], weights[5])
    assert list(exported("--trainable")) == ["0.weight", "0.bias", "2.weight", "2.bias"]
    with ema.applied():
        torch.testing.assert_close(exported("--ema"), dict(trainer.model.state_dict()), rtol=0, atol=0)

    assert outlast("export", trainer.url, f"{tmp_path}/a folder/").code == 0
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(read := with_frozen_table().state_dict(), checkpoint_id=tmp_path / "a folder", no_dist=True)
    torch.testing.assert_close(read, trainer.model.state_dict(), rtol=0, atol=0)

    steps = ", ".join(str(each["step"]) for each in listed("checkpoints", trainer.url))
    for flags, message in (
        (["out.pt", "--step=7"], f"Its newest are: {steps}"),
        (["out.pt", "--step=best"], "needs Validation(best=...)"),
        (["out.pt", "--step=last"], "neither a step's number nor best"),
        (["out.pt", "--module=critic"], "Name one of: model"),
        (["a folder/"], "is not empty"),
    ):
        result = outlast("export", trainer.url, f"{tmp_path}/{flags[0]}", *flags[1:])
        assert result.code == 2 and message in result.err


def test_pretrained_weights_may_hold_a_mask(make):
    def net():
        model = nn.Linear(4, 4)
        model.register_buffer("mask", torch.zeros(2))
        return model

    source = net().state_dict() | {"mask": torch.full((2,), -torch.inf)}
    for steps in (1, 6):
        (trainer := make(net=net, pretrained=source, ema=Ema())).fit(steps)
    assert trainer.model.mask.isinf().all() and not events(trainer, "fault")


def test_pretrained_weights_with_a_nan_are_named_and_never_saved(make):
    good = make(url="source").model.state_dict()
    with pytest.raises(OutlastError, match=r"model/2\.bias"):
        make(pretrained=good | {"2.bias": torch.full((4,), torch.nan)}).fit(3)
    make(pretrained=good).fit(3)


def test_load_takes_a_wrapped_models_own_names_and_refuses_a_folder_of_rivals(make, tmp_path):
    trainer, compiled = make(), torch.compile(make(url="other").model)
    trainer.fit(5)
    assert load(torch.compile(trainer.model).state_dict(), compiled) == Loaded(None, [], [], [])
    assert torch.equal(compiled._orig_mod[0].weight, trainer.model[0].weight)
    for step in (0, 5):
        outlast("export", trainer.url, tmp_path / f"{step}.safetensors", f"--step={step}")
    with pytest.raises(OutlastError, match="in more than one file"):
        load(tmp_path, compiled)
