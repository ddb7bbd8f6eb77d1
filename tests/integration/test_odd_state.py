"""Odd models, optimizers and schedulers train as in plain PyTorch, and come back with the same bits."""

import itertools
import math
import random

import pytest
import torch
from scripts.odd_parts import LAYERS, OPTIMIZERS, SCHEDULERS, build, loss_of, samples

from outlast.trainer import Batches, Guard, Trainer, init
from rig.jobs import listed

pytestmark = [pytest.mark.usefixtures("make"), pytest.mark.filterwarnings("ignore::UserWarning")]
STEPS = 8


def recipes(seed):
    """Random recipes, which between them have every part."""
    draw = random.Random(seed)
    layers, optimizers, schedulers = (
        itertools.cycle(draw.sample(sorted(table), len(table))) for table in (LAYERS, OPTIMIZERS, SCHEDULERS)
    )
    return [
        pytest.param(parts, draw.randrange(1, STEPS), draw.randrange(1, STEPS + 1), id=str(parts))
        for parts in (((next(layers), next(layers)), next(optimizers), next(schedulers)) for _ in OPTIMIZERS)
    ]


def update(model, odd, schedulers, step):
    odd.before(step)
    model.zero_grad()
    loss = loss_of(model, samples()[8 * step - 8 : 8 * step])
    loss.backward()
    for each in (*odd.all, *schedulers):
        each.step()
    odd.after(step)


def plain(parts):
    model, odd, schedulers = build(*parts)
    for step in range(1, STEPS + 1):
        update(model, odd, schedulers, step)
    return model


def trained(parts, url, steps, nan_at=None, micro_size=None):
    """The NaN is in the loss of one attempt, and then in the weights, which takes a rollback."""
    init(seed=0)
    (model, odd, schedulers), pending = build(*parts), []
    trainer = Trainer(
        model,
        odd.given,
        lambda model, x: loss_of(model, x) * (pending.pop() if pending else 1),
        Batches(samples(), 8, micro_size, shuffle=False),
        scheduler=schedulers,
        save_every=3,
        run_url=url,
    )
    due = {nan_at}
    trainer.before_step(odd.before)
    trainer.before_step(lambda step: step in due and (due.clear(), pending.append(math.nan)))
    trainer.after_update(odd.after)
    for step in trainer.steps(steps):
        if step.number == nan_at and not step.replayed:
            model[0].bias.data.fill_(math.nan)
    return model


def guarded(parts, url, steps, nan_at=None):
    init(seed=0)
    (model, odd, schedulers), due = build(*parts), {nan_at}
    state = {"model": model, **{f"part {number}": each for number, each in enumerate(odd.all + schedulers)}}
    guard = Guard(state, save_every=3, run_url=url)
    for step in guard.steps(steps):
        update(model, odd, schedulers, step)
        guard.check(loss=math.nan if step in due else 0)
        due.discard(step)
    return model


def assert_same_state(one, other):
    def dense(model):
        return {
            name: value.to_dense().resolve_conj().cfloat() if isinstance(value, torch.Tensor) else repr(value)
            for name, value in model.state_dict().items()
        }

    one, other = dense(one), dense(other)
    assert one.keys() == other.keys()
    for name, value in one.items():
        assert value == other[name] if isinstance(value, str) else torch.equal(value, other[name]), name


def causes(url):
    return [event["cause"] for event in listed("events", url) if event["kind"] == "fault"]


@pytest.mark.parametrize(("run", "faults"), [(trained, 2), (guarded, 1)], ids=["Trainer", "Guard"])
@pytest.mark.parametrize(("parts", "stop", "nan_at"), recipes(seed=0))
def test_a_resumed_and_rolled_back_run_has_the_bits_of_plain_pytorch(
    tmp_path, run, faults, parts, stop, nan_at
):
    run(parts, tmp_path, stop, nan_at)
    resumed = run(parts, tmp_path, STEPS, nan_at if nan_at > stop else None)
    assert causes(tmp_path) == ["nan"] * faults
    assert_same_state(resumed, plain(parts))


@pytest.mark.parametrize(("parts", "stop", "nan_at"), recipes(seed=1)[:6])
def test_with_micro_batches_it_has_the_bits_of_a_calm_run(tmp_path, parts, stop, nan_at):
    trained(parts, tmp_path / "run", stop, nan_at, micro_size=3)
    resumed = trained(parts, tmp_path / "run", STEPS, nan_at if nan_at > stop else None, micro_size=3)
    assert causes(tmp_path / "run") == ["nan"] * 2
    assert_same_state(resumed, trained(parts, tmp_path / "calm", STEPS, micro_size=3))
