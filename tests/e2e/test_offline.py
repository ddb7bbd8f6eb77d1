"""Google's and Azure's clients call their cloud's metadata address unasked, so their tests get no network."""

import subprocess
import sys

import pytest

from rig.servers import ROOT, with_only_loopback

# Collecting only these is much quicker.
FILES = sorted(path for path in ROOT.glob("tests/*/test_*.py") if "\nfrom rig.emulators" in path.read_text())


@pytest.mark.parametrize("marks", ["not soak", pytest.param("soak", marks=pytest.mark.soak)])
def test_the_offline_tests_pass(marks, tmp_path):
    flags = ["-m", f"offline and {marks}", f"--basetemp={tmp_path}/inner", "-p", "no:cacheprovider"]
    command = [*with_only_loopback(), sys.executable, "-m", "pytest", *flags, *FILES]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    if skipped := [line for line in done.stdout.splitlines() if line.startswith("SKIPPED")]:
        pytest.skip(skipped[0])
