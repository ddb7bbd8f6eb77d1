"""`outlast replay`"""

import argparse
import os
import subprocess
import sys
import tempfile

import msgspec

from ...ops.errors import ExitCode, OutlastError, UsageError
from ...ops.ipc.agent_channel import REPLAY_VARIABLE
from ...ops.quantities import parse_count
from ...storage import Journal, open_store
from ..common.parsing import Parser


def main(parser: Parser, argv: list[str]) -> int:
    parser.add_argument("--step", metavar="N", help="the step of the incident (default: the last incident)")
    parser.add_argument("url", metavar="URL", help="the run's folder or bucket URL")
    parser.add_argument("script", metavar="SCRIPT", help="the run's script, as it was or with a fix")
    parser.add_argument("arguments", metavar="ARGS", nargs=argparse.REMAINDER)
    options = parser.parse_args(argv)
    try:
        step = None if options.step is None else parse_count(options.step)
    except ValueError as error:
        raise UsageError(f"--step: {error}.") from None
    if not os.path.exists(script := os.path.expanduser(options.script)):
        raise UsageError(f"the script {script} does not exist.")
    store = open_store(options.url)
    incidents = Journal(store).read_existing().incidents
    if not (chosen := [ref for ref in incidents if step in (None, ref.step + 1)]):
        steps = ", ".join(str(ref.step + 1) for ref in incidents)
        advice = (
            f"It has those of the steps {steps}."
            if steps
            else "A Trainer saves one when it skips a batch for a NaN. A Guard saves none."
        )
        raise UsageError(f"{store.url} has no such incident.\n{advice}")

    # One rank, set up as an agent would, for a script that makes its own process group.
    alone = {
        "RANK": "0",
        "LOCAL_RANK": "0",
        "WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",
    }
    defaults = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory(prefix="outlast-replay-") as scratch:
        receipt = os.path.join(scratch, "receipt")
        incident = {REPLAY_VARIABLE: msgspec.json.encode((store.url, chosen[-1], receipt)).decode()}
        code = subprocess.call(
            [sys.executable, script, *options.arguments], env=defaults | os.environ | alone | incident
        )
        if code == ExitCode.OK and not os.path.exists(receipt):
            raise UsageError(
                f"{script} has exited without entering a Trainer's loop, so nothing was replayed."
            )
    if code not in (ExitCode.OK, ExitCode.USAGE, ExitCode.GAVE_UP):
        raise OutlastError(f"the script exited with {code} before the replay was done.")
    return code
