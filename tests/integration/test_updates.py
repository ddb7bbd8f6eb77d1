"""What happens in and around an update. Each is compared with a plain loop, or an unbroken run."""

import copy
from collections import defaultdict

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import StepLR

from outlast.trainer import Ema, Recovery, Schedule, load
from rig.jobs import listed
from rig.trainers import assert_same_bits, events, mean_square


class Lookahead:
    """As most are written: its state_dict leaves out the slow weights and the count."""

    def __init__(self, parameters, lr):
        self.inner, self.state, self.count = torch.optim.Adam(parameters, lr=lr), defaultdict(dict), 0
        self.param_groups = self.inner.param_groups

    def state_dict(self):
        return self.inner.state_dict()

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.count += 1
        for parameter in self.param_groups[0]["params"] if self.count % 3 == 0 else ():
            slow = self.state[parameter].setdefault("slow", parameter.clone())
            parameter.copy_(slow.lerp_(parameter, 0.5))


def unscheduled(_optimizer):
    return None


def nan_once(at_call):
    calls = []

    def loss(model, batch):
        calls.append(None)
        return mean_square(model, batch) * (float("nan") if len(calls) == at_call else 1)

    return loss


FEATURES = {
    "by epoch": lambda: {"schedule": lambda each: Schedule(StepLR(each, 1, 0.5), "epoch")},
    "lookahead": lambda: {"optimizer": Lookahead, "schedule": unscheduled},
    "bf16": lambda: {"precision": "bf16", "clip_norm": 0.1},
    "fp16": lambda: {"precision": "fp16", "loss": lambda model, batch: 1e3 * mean_square(model, batch)},
    "ema": lambda: {"ema": Ema(0.9, every=2, copy_at=12)},
    "all-reduce": lambda: {"exact": False},
}


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("stop", [7, 8])
def test_it_resumes_with_the_same_bits(make, feature, stop):
    def build(url):
        trainer = make(url=url, **FEATURES[feature]())
        trainer.before_step(lambda step: step == 10 and trainer.optimizer.param_groups[0].update(lr=0.003))
        return trainer

    (whole := build("whole")).fit(14)
    build("parts").fit(stop)
    (resumed := build("parts")).fit(14)
    assert_same_bits(whole, resumed)
    assert not events(whole, "fault")


def test_a_schedule_by_epoch_and_a_cap_on_steps(make):
    trainer = make(**FEATURES["by epoch"]())
    assert [step.lr for step in trainer.steps(10, epochs=3)] == [(0.01,)] * 4 + [(0.005,)] * 4 + [
        (0.0025,)
    ] * 2
    assert [step.number for step in make(url="other").steps(10, epochs=2)][-1] == 8


def test_clipping_and_the_norm_match_torchs(make):
    seen = []
    trainer = make(
        clip_norm=0.2,
        loss=lambda model, batch: seen.append(batch[2]) or mean_square(model, batch),
        schedule=unscheduled,
        optimizer=torch.optim.SGD,
    )
    plain = copy.deepcopy(trainer.model)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.01)
    for step in trainer.steps(6):
        optimizer.zero_grad()
        mean_square(plain, trainer.samples[torch.cat(seen)]).backward()
        seen.clear()
        assert step.grad_norm == pytest.approx(
            float(nn.utils.clip_grad_norm_(plain.parameters(), 0.2)), rel=1e-5
        )
        assert step.grad_norm > 0.2
        optimizer.step()
    torch.testing.assert_close(trainer.model.state_dict(), plain.state_dict())


def test_an_fp16_overflow_lowers_the_scale_and_is_neither_a_fault_nor_a_lost_step(make):
    options = FEATURES["fp16"]()
    half, full = make(**options), make(url="full", loss=options["loss"])
    half_steps, full_steps = list(half.steps(5)), list(full.steps(5))
    assert [each.grad_norm for each in half_steps] == pytest.approx(
        [each.grad_norm for each in full_steps], rel=0.02
    )
    assert half._computation.precision.scale < 2**16 and not events(half, "fault")


def test_a_before_hook_counts_once_although_its_step_is_tried_twice(make):
    def run(url, loss):
        trainer, updates = make(url=url, loss=loss, schedule=unscheduled), []

        @trainer.before_step
        def decay(step):
            trainer.optimizer.param_groups[0]["lr"] *= 0.9

        trainer.after_update(lambda step: updates.append(step) or trainer.model[0].weight.clamp_(-0.3, 0.3))
        trainer.fit(4)
        assert updates == [1, 2, 3, 4] and trainer.model[0].weight.abs().max() <= 0.3
        return trainer

    disturbed = run("disturbed", nan_once(at_call=6))
    assert len(events(disturbed, "fault")) == 1
    assert_same_bits(disturbed, run("calm", mean_square))


def test_the_ema_is_the_average_and_can_be_copied_in(make):
    trainer = make(ema=(ema := Ema(0.8, warm_up=False)))
    expected = trainer.model[0].weight.detach().clone()
    for _ in trainer.steps(6):
        expected.lerp_(trainer.model[0].weight.detach(), 0.2)
    trained = trainer.model[0].weight.detach().clone()
    with ema.applied():
        torch.testing.assert_close(trainer.model[0].weight, expected)
    assert torch.equal(trainer.model[0].weight, trained)

    (copied := make(url="copied", ema=Ema(0.8, warm_up=False, copy_at=6))).fit(6)
    load(trainer.url, trainer.model, ema=True)
    assert_same_bits(copied, trainer)


def test_a_spike_is_rolled_back_and_if_it_comes_again_its_data_is_skipped(make):
    def spiking(times):
        left = [times]

        def loss(model, batch):
            is_due = left[0] and trainer.scheduler.last_epoch == 21 and len(batch[0]) == 1
            left[0] -= bool(is_due)
            return mean_square(model, batch) * (1e4 if is_due else 1)

        return loss

    options = {"recovery": Recovery(spike_sigmas=30, spike_window=10)}
    (trainer := make(url="once", loss=spiking(1), **options)).fit(30)
    assert [event["cause"] for event in events(trainer, "fault")] == ["spike"]
    (calm := make(url="calm", **options)).fit(30)
    assert_same_bits(trainer, calm)

    (trainer := make(url="twice", loss=spiking(2), **options)).fit(30)
    assert [event["step"] for event in events(trainer, "rollback")] == [20, 20]
    assert listed("status", trainer.url)[0]["skips"] == [{"start": 250, "end": 282}]


def test_a_hook_sees_a_batch_and_its_outputs(make):
    trainer, seen = make(), []

    @trainer.on_batch(every=2)
    def record(step, batch, outputs):
        seen.append((step, batch[0].shape, outputs.shape, outputs.requires_grad))

    trainer.fit(5)
    assert seen == [(2, (5, 4), (5, 4), False), (4, (2, 4), (2, 4), False)]


def test_what_a_hook_has_unfrozen_is_rolled_back_and_resumed_with_the_weights(make):
    def run(url, targets, poison_at=None):
        for target in targets:
            trainer = make(
                url=url,
                net=lambda: nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4)),
                ema=(ema := Ema(0.9)),
            )
            trainer.before_step(lambda step, model=trainer.model: step == 8 and model.requires_grad_())
            for step in trainer.steps(target):
                if step.number == poison_at and not step.replayed:
                    trainer.model[1].weight.data.fill_(float("nan"))
        with ema.applied():
            return [each.detach().clone() for each in trainer.model.parameters()]

    calm = run("calm", [12])
    torch.testing.assert_close(run("rolled back", [12], poison_at=9), calm, rtol=0, atol=0)
    torch.testing.assert_close(run("resumed", [9, 12]), calm, rtol=0, atol=0)


def test_what_hooks_and_the_script_unfreeze_comes_back_in_each_of_two_loops(make):
    def run(url, crash_at=None):
        trainer = make(
            url=url,
            net=lambda: nn.Sequential(*(nn.Linear(4, 4).requires_grad_(n == 3) for n in range(4))),
            ema=(ema := Ema(0.9, every=4)),
        )
        layers = trainer.model
        trainer.before_step(lambda step: step in (3, 10) and layers[step // 10].requires_grad_())
        trainer.fit(5)
        layers[1].requires_grad_(False)
        layers[2].requires_grad_()
        for step in trainer.steps(15):
            if step.number == crash_at:
                raise KeyError
        with ema.applied():
            return [each.detach().clone() for each in trainer.model.parameters()]

    with pytest.raises(KeyError):
        run("crashed", crash_at=12)
    torch.testing.assert_close(run("crashed"), run("calm"), rtol=0, atol=0)


def test_the_ema_follows_a_buffer_that_starts_infinite(make):
    def net():
        return nn.Sequential(nn.Linear(4, 4), torch.ao.quantization.MinMaxObserver())

    (trainer := make(net=net, ema=Ema())).fit(6)
    assert not events(trainer, "fault")
