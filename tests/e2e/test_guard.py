"""The Guard in this process, as one rank."""

import sys

import pytest
import torch
from torch import nn

from outlast.ops import OutlastError
from outlast.trainer import Batches, Guard, PerRank, init, load
from rig.jobs import listed, saved_steps


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def train(steps, url="run", spoil=lambda step, batch: False, leave_at=None, stop_at=None, lr=0.01):
        init(seed=2)
        model = nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 1))
        optimizer = torch.optim.Adam(model.parameters(), lr=lr)
        noise = torch.Generator().manual_seed(5)
        state = {"net": model, "optimizer": optimizer, "noise": PerRank(noise)}
        data = Batches(torch.arange(40.0).view(-1, 1), size=8)
        guard, done = Guard(state, data=data, save_every=4, run_url=tmp_path / url), []
        for step in guard.steps(steps):
            loss = (model(guard.batch) - torch.randn(1, generator=noise)).square().mean()
            optimizer.zero_grad()
            (loss * (float("nan") if spoil(step, guard.batch) else 1)).backward()
            optimizer.step()
            guard.check(loss=loss, gradient=model[0].weight.grad)
            done.append(step)
            if step == stop_at:
                guard.stop()
            if step == leave_at:
                break
        return model, done

    return train


def assert_same(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_it_resumes_with_its_data_its_seeds_and_its_own_state(train, tmp_path):
    whole, _ = train(13, url="whole")
    assert train(13, leave_at=6)[1][-1] == saved_steps(tmp_path / "run")[-1] == 6
    assert train(7)[1] == [7]
    resumed, done = train(13, url="whole")
    assert not done
    assert_same(resumed, whole)
    parts, done = train(14)
    assert done == list(range(8, 15))
    assert_same(parts, train(14, url="whole")[0])
    assert load(tmp_path / "run", whole).step == 14
    assert_same(parts, whole)
    with pytest.raises(OutlastError, match=r"optimizer: lr of parameter group 0: was 0.01, now 0.1"):
        train(20, lr=0.1)


def test_it_says_that_an_accepted_learning_rate_is_not_applied(train, tmp_path, monkeypatch):
    train(4)
    monkeypatch.setenv("OUTLAST_ACCEPT_CHANGES", "1")
    changed, calm = train(8, lr=0.5)[0], train(8, url="calm")[0]
    assert torch.equal(changed[0].weight, calm[0].weight)
    (warning,) = [each for each in listed("events", tmp_path / "run") if each["kind"] == "warning"]
    assert "keeps the checkpoint's settings" in warning["message"] and "now 0.5" in warning["message"]


@pytest.mark.parametrize(("size", "warnings"), [(4, 0), (5, 1)])
def test_it_warns_once_of_a_batch_that_the_ranks_cannot_share_evenly(node, size, warnings):
    (script := node.folder / "uneven.py").write_text(
        "import torch\nfrom outlast.trainer import Batches, Guard, init\ninit()\n"
        f"guard = Guard({{'model': torch.nn.Linear(1, 1)}}, data=Batches(torch.ones(21), {size}))\n"
        "for step in guard.steps(8):\n    guard.batch\n"
    )
    events = node.run(script=script).finish().events("warning")
    assert [f"--world-size-divides {size}" in each["message"] for each in events] == [True] * warnings


def test_a_nan_is_rolled_back_and_one_that_comes_again_has_its_batch_skipped(train, tmp_path):
    injected = []
    once, done = train(
        99, stop_at=7, spoil=lambda step, _: step == 7 and not injected and not injected.append(step)
    )
    assert done == [*range(1, 8), *range(5, 8)]
    assert_same(once, train(7, url="calm")[0])

    model, done = train(5, url="bad sample", spoil=lambda _, batch: 17 in batch)
    assert done[-1] == 5 and all(each.isfinite().all() for each in model.parameters())
    (status,) = listed("status", tmp_path / "bad sample")
    assert status["skips"] and status["faults"]["nan"] >= 2


def test_a_nan_that_never_goes_away_ends_the_run(train):
    with pytest.raises(OutlastError, match=r"still non-finite(.|\n)*gradient is not finite on rank 0"):
        train(9, spoil=lambda step, _: step == 6)


@pytest.mark.parametrize(
    ("state", "expected"),
    [({}, "needs a dict"), ({"step": 3}, "'step' cannot be saved"), ({"a/b": nn.ReLU()}, "the name 'a/b'")],
)
def test_what_cannot_be_saved_is_refused_by_name(tmp_path, state, expected):
    with pytest.raises(OutlastError, match=expected):
        Guard(state, run_url=tmp_path)


def test_a_break_in_a_step_that_is_rolled_back_does_not_pass_for_the_end(node):
    (script := node.folder / "leaves.py").write_text(
        "import torch\n"
        "from outlast.trainer import Guard\n"
        "guard = Guard({'model': torch.nn.Linear(1, 1)})\n"
        "for step in guard.steps(9):\n"
        "    guard.check(loss=float('nan') if step == 3 else 1.0)\n"
        "    if step == 3:\n"
        "        break\n"
        "print('after the loop')\n"
    )
    job = node.start([sys.executable, "-u", script], incubated=True)
    assert "left by break in a step that had to be rolled back" in job.error(70)
    assert not job.stdout
