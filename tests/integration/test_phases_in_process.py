"""Which phase a Trainer belongs to, when one process makes several for a run."""

import csv

import pytest
import torch
from torch import nn

from outlast.ops import OutlastError
from outlast.trainer import Batches, Csv, Trainer, Validation, init, load
from rig.jobs import listed, outlast
from rig.trainers import events


def loss(model, batch):
    return (model(batch) - batch[:, :1]).square().mean()


@pytest.fixture
def script(tmp_path, make):
    """Stands for one start of a script: it has a new model, and makes Trainers for it."""

    class Script:
        def __init__(self, name="run"):
            init(seed=0)
            self.url, self.model, self.samples = tmp_path / name, nn.Linear(4, 1), torch.randn(32, 4)

        def trainer(self, lr, **options):
            optimizer = torch.optim.Adam(self.model.parameters(), lr)
            data = Batches(self.samples, 8, shuffle=False)
            return Trainer(self.model, optimizer, loss, data, save_every=2, run_url=self.url, **options)

    return Script


def numbers(trainer, steps):
    return [step.number for step in trainer.steps(steps)]


def test_the_same_settings_and_a_further_target_go_on_and_anything_else_is_a_new_phase(script):
    run = script()
    assert numbers(run.trainer(0.1), 2) == [1, 2]
    assert numbers(run.trainer(0.1), 4) == [3, 4]
    assert numbers(run.trainer(0.1), 3) == [1, 2, 3]
    assert numbers(run.trainer(0.01), 4) == [1, 2, 3, 4]
    assert [event["phase"] for event in events(run, "phase_started")] == [2, 3]


def test_two_trainers_that_take_turns_each_keep_their_count_and_match_plain_pytorch(script):
    def take_turns(run, rounds):
        trainers = run.trainer(0.1), run.trainer(0.01)
        return [numbers(trainer, 2 * round) for round in range(1, rounds + 1) for trainer in trainers]

    assert take_turns(script(), 2) == [[1, 2], [1, 2], [3, 4], [3, 4]]
    resumed = script()
    assert take_turns(resumed, 3) == [[], [], [], [], [5, 6], [5, 6]]

    plain = script()
    optimizers = [torch.optim.Adam(plain.model.parameters(), lr) for lr in (0.1, 0.01)]
    for first in (0, 2, 4):
        for optimizer in optimizers:
            for step in (first, first + 1):
                optimizer.zero_grad()
                loss(plain.model, plain.samples[8 * (step % 4) :][:8]).backward()
                optimizer.step()
    torch.testing.assert_close(resumed.model.state_dict(), plain.model.state_dict())


def test_a_finished_phase_keeps_its_target_and_its_settings(script):
    run = script()
    run.trainer(0.1).fit(2)
    run.trainer(0.01).fit(2)
    with pytest.raises(OutlastError, match=r"phase 1 .* cannot change from 2 steps to 3 steps"):
        script().trainer(0.1).fit(3)
    with pytest.raises(OutlastError, match="other settings"):
        script().trainer(0.5).fit(2)


def test_load_between_phases_reads_the_phase_that_has_just_ended_also_after_a_restart(script):
    def best_of_the_first_phase(run):
        run.trainer(0.9, validation=Validation(Batches(run.samples, 8), every=1, best="loss")).fit(6)
        step = load(run.url, run.model, step="best").step
        weights = run.model.weight.detach().clone()
        run.trainer(0.01).fit(2)
        return step, weights

    torch.testing.assert_close(best_of_the_first_phase(script()), best_of_the_first_phase(script()))


def test_each_phase_has_a_history_of_its_own(script, tmp_path, monkeypatch):
    # So few that the loggers need the stored history too.
    monkeypatch.setattr("outlast.trainer.logging.history._KEPT_ROWS", 2)

    def rates_logged(run, second_target):
        for name, lr, target in (("first", 0.5, 6), ("second", 0.25, second_target)):
            run.trainer(lr, loggers=[Csv(tmp_path / f"{name}.csv")]).fit(target)
        tables = [
            csv.DictReader((tmp_path / f"{name}.csv").read_text().splitlines())
            for name in ("first", "second")
        ]
        rates = [[float(row["lr/0"]) for row in table] for table in tables]
        (tmp_path / "first.csv").unlink(), (tmp_path / "second.csv").unlink()
        return rates

    assert rates_logged(script(), 4) == [[0.5] * 6, [0.25] * 4]
    run = script()
    assert rates_logged(run, 5) == [[0.5] * 6, [0.25] * 5]
    assert listed("status", run.url)[0]["phase"] == 2
    assert outlast("report", run.url, "-o", tmp_path / "report.html").code == 0
