import csv
import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from outlast.trainer import Batches, Csv, Loss, TensorBoard, Validation, Wandb
from outlast.trainer.logging import history as history_module
from rig.trainers import events, mean_square


def loss(model, batch):
    return Loss(mean_square(model, batch), metrics={'=size, "in full"': 2.0})


def rolled_back_and_resumed(make, loggers):
    """The first part is rolled back from step 8 to 5, and the second starts where no log is."""
    losses, samples = {}, make(url="unused").samples
    for part, target in enumerate((9, 13, 15)):
        trainer = make(
            loss=loss, validation=Validation(Batches(samples, 25), every=4), loggers=loggers(min(part, 1))
        )
        for step in trainer.steps(target):
            losses[step.number] = step.loss
            if step.number == 7 and not step.replayed:
                trainer.model[0].weight.data.fill_(float("nan"))
    assert [event["step"] for event in events(trainer, "rollback")] == [5]
    return trainer, losses


def test_csv_and_tensorboard_keep_one_history(make, tmp_path, monkeypatch):
    monkeypatch.setattr(history_module, "_KEPT_ROWS", 3)  # So the rest must come from storage.
    trainer, losses = rolled_back_and_resumed(
        make, lambda part: [Csv(tmp_path / f"{part}/log.csv"), TensorBoard(tmp_path / f"{part}/board")]
    )
    for part, last in ((0, 9), (1, 15)):
        with (tmp_path / f"{part}/log.csv").open(newline="") as file:
            rows = list(csv.DictReader(file))
        assert [(int(row["step"]), float(row["loss"])) for row in rows] == list(losses.items())[:last]
        board = EventAccumulator(str(tmp_path / f"{part}/board")).Reload()
        assert [each.step for each in board.Scalars("loss")] == list(range(1, last + 1))
        assert [each.value for each in board.Scalars("loss")] == pytest.approx(list(losses.values())[:last])

    assert [int(row["step"]) for row in rows if row["validation/loss"]] == [4, 8, 9, 12, 13, 15]
    assert [each.step for each in board.Scalars("validation/loss")] == [4, 8, 9, 12, 13, 15]
    assert float(rows[-1]['train/=size, "in full"']) == 2 and float(rows[-1]["lr/0"]) == 0.0025
    for name in ("data", "forward", "backward", "exchange", "update"):
        assert 0 < float(rows[-1][f"seconds/{name}"]) < float(rows[-1]["total_seconds"])
    totals = [float(row["total_seconds"]) for row in rows]
    assert totals == sorted(totals) and int(rows[-1]["peak_memory_bytes"]) > 2**20
    settings = json.loads((trainer.url / "settings.json").read_text())["script"]
    assert (settings["parameters"], settings["target"], settings["batch size"]) == ("76", "15 steps", "16")


def test_wandb_logs_every_step_under_the_runs_id(make, tmp_path, monkeypatch):
    import wandb

    for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    logged, log = [], wandb.Run.log

    def spy(run, row):
        logged.append((run.id, run.offline, row))
        log(run, row)

    monkeypatch.setattr(wandb.Run, "log", spy)
    trainer, losses = rolled_back_and_resumed(make, lambda part: [Wandb("tests", dir=tmp_path)])
    wandb.teardown()
    assert not events(trainer, "warning")
    assert {(run_id, offline) for run_id, offline, _ in logged} == {(trainer.run_id, True)}
    steps = [row["step"] for *_, row in logged if "loss" in row]
    assert {row["step"]: row["loss"] for *_, row in logged if "loss" in row} == losses
    assert steps[-10:] == list(range(6, 16)), "only what was rolled back is logged twice"
    assert all(path.stat().st_size for path in tmp_path.glob(f"wandb/*/run-{trainer.run_id}.wandb"))


def test_wandb_logs_again_what_a_killed_rank_may_not_have_written(tmp_path, monkeypatch):
    import wandb

    for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    history, logged = [{"step": step, "loss": 1 / step} for step in range(1, 1031)], []
    monkeypatch.setattr(wandb.Run, "log", lambda _, row: logged.append(row["step"]))
    (killed := Wandb("tests", dir=tmp_path)).open("abc", {}, history)
    killed.flush()
    wandb.finish()
    logged.clear()
    (heir := Wandb("tests", dir=tmp_path)).open("abc", {}, history)
    heir.close()
    wandb.teardown()
    assert logged == list(range(31, 1031))


def test_a_logger_that_fails_is_named_and_training_goes_on(make, tmp_path):
    (tmp_path / "file").touch()
    trainer = make(loggers=[Csv(tmp_path / "file/log.csv"), Csv(tmp_path / "log.csv")])
    trainer.fit(3)
    assert "the logger Csv has failed" in events(trainer, "warning")[0]["message"]
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 4
