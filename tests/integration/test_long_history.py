"""A history is streamed, so memory does not grow with it."""

import contextlib
import csv
import json
import shutil
import sys
import tracemalloc
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from outlast.storage import Journal, open_store
from outlast.storage.run import history
from outlast.trainer import Csv, TensorBoard, Wandb
from outlast.trainer.logging import publisher
from rig.jobs import outlast
from rig.servers import ROOT

ROWS = 1500


def row_of(step):
    return {"step": step, "loss": 1 / step, **{f"train/{name}": step / 7 for name in "abcdefgh"}}


def stored_run(url, rows):
    shutil.copytree(ROOT / "tests/stored_runs/format-1", url, ignore=shutil.ignore_patterns("history"))
    journal = Journal(open_store(url))
    journal.append(replace(journal.read_existing(), status="running"))
    # In many small files, so that the few that are read at once do not count as growth.
    for term, first in enumerate(range(1, rows + 1, 25), 1):
        log = history.HistoryLog(open_store(url), term)
        log.add([row_of(step) for step in range(first, min(first + 25, rows + 1))])
        log.flush(now=True)
    return url


def publish(url, loggers, recent, later=()):
    """Returns the warnings."""
    sent = []
    link = SimpleNamespace(url=str(url), phase=0, run_id="abc", send=sent.append)
    running = publisher.Publisher(loggers, link, {}, recent)
    for row in later:
        running.add(row)
    running.close(timeout_s=300)
    return [(event.step, event.details["message"]) for event in sent]


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return {rows: stored_run(tmp_path_factory.mktemp("runs") / "run", rows) for rows in (1, ROWS // 3, ROWS)}


@pytest.mark.parametrize("reader", ["report", "csv", "tensorboard", "wandb"])
def test_a_further_row_takes_under_200_bytes(runs, tmp_path, monkeypatch, reader):
    monkeypatch.setattr(history, "_BLOCK_VALUES", 1000)
    monkeypatch.setattr(history, "_IN_MEMORY_BYTES", 1000)
    monkeypatch.setattr("outlast.trainer.logging.loggers._WANDB_BUFFERED_ROWS", 10)
    newest = {}

    def read(rows):
        url, folder = runs[rows], tmp_path / str(rows)
        if reader == "report":
            assert outlast("report", url, "-o", folder / "report.html").code == 0
            return
        run = mock.Mock(dir=folder / "wandb/run/files", resumed=False, log=newest.update)
        kinds = {"csv": lambda: Csv(folder / "log.csv"), "tensorboard": lambda: TensorBoard(folder)}
        logger = kinds.get(reader, Wandb)()
        if reader == "wandb":
            monkeypatch.setattr("wandb.init", lambda **_: run)
        # The last row has a new column, for which a CSV is written again.
        assert publish(url, [logger], [row_of(rows + 1)], [{"step": rows + 1, "validation/loss": 2.0}]) == []

    read(1)  # Imports what it needs.
    shorter, longer = peak_bytes(lambda: read(ROWS // 3)), peak_bytes(lambda: read(ROWS))
    assert longer - shorter < 200 * (ROWS - ROWS // 3)
    if reader == "csv":
        with (tmp_path / f"{ROWS}/log.csv").open(newline="") as file:
            lines = list(csv.DictReader(file))
        assert [float(line["loss"]) for line in lines] == [1 / step for step in range(1, ROWS + 2)]
        assert [line["validation/loss"] for line in lines] == [""] * ROWS + ["2.0"]


@given(st.lists(st.just(1) | st.just(1) | st.integers(-12, 3), max_size=80))
def test_a_row_undoes_later_ones_wherever_they_are_kept(moves):
    expected, step = [], 0
    small = mock.patch.multiple(history, _BLOCK_VALUES=6, _IN_MEMORY_BYTES=100)
    with small, contextlib.closing(history.RowSpool()) as spool:
        for number, move in enumerate(moves):
            step = max(0, step + move)
            spool.add(row := {"step": step, "loss": number / 3})
            expected = [*(each for each in expected if each["step"] < step), row]
            assert list(spool) == expected and spool.last == row


class Own:
    def __init__(self, fail=lambda row: None):
        self.write, self.is_closed = fail, False

    def open(self, run_id, settings, history):
        self.history = history

    def flush(self):
        pass

    def close(self):
        self.is_closed = True


def test_a_users_logger_gets_a_list_even_if_it_extends_one_of_ours(runs, tmp_path):
    class Extended(Csv):
        def open(self, run_id, settings, history):
            super().open(run_id, settings, history[-2:])

    own, rows = Own(), ROWS // 3
    assert publish(runs[rows], [own, Extended(tmp_path / "log.csv")], [row_of(rows - 5)]) == []
    assert json.dumps(own.history) == json.dumps([row_of(step) for step in range(1, rows - 4)])
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 3


def test_a_warning_has_the_step_at_which_the_logger_failed(tmp_path):
    raising = Own(lambda row: 1 / (row["step"] - 3))
    exiting, sound = Own(lambda row: row["step"] == 5 and sys.exit(1)), Own()
    warnings = publish(tmp_path, [raising, exiting, sound], [], map(row_of, range(1, 8)))
    assert [(step, message.rpartition(": ")[2]) for step, message in warnings] == [
        (3, "ZeroDivisionError('division by zero')"),
        (5, "SystemExit(1)"),
    ]
    assert sound.is_closed


def test_an_unexpected_error_of_the_publisher_is_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(publisher, "read_history", mock.Mock(side_effect=MemoryError))
    ((step, message),) = publish(tmp_path, [Own()], [row_of(9)])
    assert step == 9 and "all loggers are switched off" in message and "MemoryError" in message
