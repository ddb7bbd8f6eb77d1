"""Flags take their values as people type them."""

import os
import shutil

import pytest
from msgspec.structs import replace

from outlast.cli.commands.run import settings_of
from outlast.cli.common.parsing import Parser
from outlast.cli.launch.run_flags import OWN, TORCHRUN, parse_flags
from outlast.ops.errors import UsageError
from outlast.storage import Journal, open_store
from rig.jobs import outlast
from rig.servers import ROOT

BY_METAVAR = {
    "STEPS": "50",
    "": "true",
    "N": "2",
    "K": "2",
    "M": "2",
    "PORT": "29500",
    "TIME": "1m30s",
    "SIZE": "8gib",
    "WHAT": "stay",
    "CLOUD": "gcp",
    "HOW": "spawn",
    "NAMES": "sigterm,usr1",
    "STREAMS": "0:1,1:3",
    "RANKS": "0,1",
    "MIN:MAX": "2:4",
    "KEY=VALUE,...": "last_call_timeout=3s,is_host=yes",
}
BY_NAME = {"nproc-per-node": "gpu", "event-log-handler": "console", "rdzv-backend": "c10d"}
# Their case is the user's own.
NAMES = {"URL": "localhost", "DIR": "/", "FILE": "a", "MODULES": "wave", "NAME": "a", "ID": "a"}
NAMES |= dict.fromkeys(("ADDRESS", "HOST", "HOST:PORT"), "localhost")


def parsed(*flags):
    return parse_flags(Parser(), [*flags, __file__])


@pytest.mark.parametrize(
    "flag", [flag for flag in (*OWN, *TORCHRUN) if flag.metavar != "VALUE"], ids=lambda flag: flag.name
)
def test_case_and_spaces_do_not_matter_and_a_blank_variable_is_unset(flag, monkeypatch):
    word = BY_NAME.get(flag.name) or BY_METAVAR.get(flag.metavar)
    plain = word or NAMES[flag.metavar]
    expected, untidy = flag.parse(plain), f" {plain.upper() if word else plain}\t\n"
    if flag.metavar:
        assert getattr(parsed(f"--{flag.name}", untidy), flag.key) == expected
    default = getattr(parsed(), flag.key)
    for prefix in ("OUTLAST", "PET")[: 1 + (flag in TORCHRUN)]:
        for text, value in ((untidy, expected), (" ", default)):
            monkeypatch.setenv(f"{prefix}_{flag.key.upper()}", text)
            assert getattr(parsed(), flag.key) == value


@pytest.mark.parametrize("zero", ["0", "0s", " 0.0 ", "0MS", "0m0s"])
def test_no_wait_is_zero_in_any_unit(zero):
    settings = settings_of(parsed(f"--rdzv-conf= Last-Call-Timeout = {zero}", f"--open-timeout={zero}"))
    assert settings.pool.last_call_s == 0 and settings.timeouts.open_s is None


def test_spaces_inside_a_value_and_brackets_around_an_address():
    options = parsed("--tee=0: 1, 1 :2", "--nnodes=2 : 4", "--metrics-host=[::1]", "--nproc-per-node=Cpu")
    assert (options.tee, options.nnodes, options.metrics_host) == ({0: 1, 1: 2}, (2, 4), "::1")
    assert settings_of(options).ranks == len(os.sched_getaffinity(0))


@pytest.mark.parametrize(
    ("flag", "advice"),
    [
        *((f"--nnodes={text}", "MIN:MAX") for text in ("2-4", "2..4", "2,4", "2:", "1:2:3", "0:2")),
        ("--nproc-per-node=all", "auto, cpu or gpu"),
        ("--rdzv-conf=last_call_timeout=0,join_timeout=0s", "join_timeout: '0s' is out of range"),
    ],
)
def test_an_error_shows_what_to_type(flag, advice):
    with pytest.raises(UsageError, match=advice):
        parsed(flag)


def test_status_keeps_the_lines_of_a_reason_apart_and_indented(tmp_path):
    url = shutil.copytree(ROOT / "tests/stored_runs/format-1", tmp_path / "run")
    journal = Journal(open_store(url))
    journal.append(replace(journal.read_existing(), reason="gave up.\r\n\nstatus \x1b[1m finished\n"))
    assert "reason      gave up.\n            status  [1m finished\nstep " in outlast("status", url).out
