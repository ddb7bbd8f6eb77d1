"""What the console shows, and that losing it loses no training."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from rig.jobs import OUTLAST, SCRIPTS, fault, listed, outlast, saved_steps
from rig.waiting import wait_until

ENDLESS = {"steps": 10**6, "save_every": 10**5}


@contextlib.contextmanager
def started(command, options, folder, **streams):
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120", "OUTLAST_METRICS_PORT": "0"}
    # If the tests run under nohup, the agent would inherit that and ignore SIGHUP.
    command = ["env", "--default-signal=HUP", *command, SCRIPTS / "train.py", json.dumps(options)]
    with subprocess.Popen(command, cwd=folder, env=environment, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_terminal_gets_a_progress_bar_and_closing_it_saves(tmp_path):
    ours, theirs = pty.openpty()
    with started([*OUTLAST, "run"], ENDLESS, tmp_path, stdout=theirs, stderr=theirs) as agent:
        os.close(theirs)
        shown = b""
        with open(ours, "rb", 0) as terminal:
            while not (b"ETA" in shown and b'step {"number": 1,' in shown):
                shown += terminal.read(4096)
        agent.send_signal(signal.SIGHUP)
        assert agent.wait() == 75
    assert b"/1000000" in shown and b"checkpoint" in shown and b'step {"number": 1,' in shown
    assert b'"kind":' not in shown
    url = tmp_path / "outlast-runs/train"
    assert saved_steps(url)[-1] == listed("events", url)[-1]["step"] > 0


@pytest.mark.parametrize(
    "command", [[*OUTLAST, "run"], [sys.executable, "-u"]], ids=["agent", "plain python"]
)
def test_ctrl_c_saves_although_it_also_ends_the_reader_of_a_pipe(tmp_path, command):
    options = ENDLESS | {"faults": [fault("gate", 13)]}
    with started(command, options, tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        assert any(line.startswith(b"gate") for line in process.stdout)
        process.stdout.close()
        process.send_signal(signal.SIGINT)
        (tmp_path / "open-13").touch()
        assert process.wait() == 130
    assert saved_steps(tmp_path / "outlast-runs/train")[-1] >= 13


@pytest.mark.parametrize("redirection", ["2>&1 | cat >log", "2>log", ">>log 2>&1"])
def test_a_log_line_does_not_share_a_line_with_a_ranks_unfinished_one(tmp_path, redirection):
    command = [*OUTLAST, "run", "--metrics-port=0", "--no-python", "sh", "-c", "printf '50%% done' >&2"]
    subprocess.run(["sh", "-c", f'"$@" {redirection}', "sh", *command], cwd=tmp_path, check=True)
    lines = (tmp_path / "log").read_text().splitlines()
    lines.remove("50% done")
    assert [json.loads(line)["kind"] for line in lines][-1] == "finished"


def test_sigterm_saves_although_nobody_reads_the_output(tmp_path):
    options = ENDLESS | {"faults": [fault("flood", 13, where="body")]}
    with started(
        [*OUTLAST, "run"], options, tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as agent:
        assert any(line.startswith(b"flood") for line in agent.stdout)
        agent.terminate()
        assert agent.wait() == 75
    assert saved_steps(tmp_path / "outlast-runs/train")[-1] == 13


def test_a_reader_that_starts_late_gets_every_line_whole(tmp_path):
    program = "import os\nfor n in range(5000): os.write(1, b'%d %s\\n' % (n, b'x' * 80))"
    flags = ["--metrics-port=0", "--nproc-per-node=2", "--no-python"]
    command = [*OUTLAST, "run", *flags, sys.executable, "-c", program]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as agent:
        url = tmp_path / "outlast-runs" / os.path.basename(sys.executable)
        wait_until(
            lambda: '"status": "finished"' in outlast("status", url, "--json").out, "the run to finish"
        )
        lines = agent.stdout.read().splitlines()
    assert sorted(lines) == sorted([f"{n} {'x' * 80}" for n in range(5000)] * 2)
