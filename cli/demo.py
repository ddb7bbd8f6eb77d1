"""`outlast demo`"""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..ops.errors import OutlastError, UsageError
from ..ops.quantities import parse_count
from ..ops.terminal import STDOUT, Terminal
from .parsing import Parser, one_line

_STEP_TIMEOUT = "3s"
_PLANNED_FAULTS = {"crash", "nan", "hang"}


@dataclass
class _Outcome:
    weights: str = ""
    sample: str = ""
    losses: dict[int, float] = field(default_factory=dict)
    causes: set[str] = field(default_factory=set)
    other_lines: list[str] = field(default_factory=list)


def main(parser: Parser, argv: list[str]) -> int:
    parser.add_argument("--steps", default="400", metavar="N", help="steps in each of the two runs")
    try:
        steps = parse_count(parser.parse_args(argv).steps, least=40)
    except ValueError as error:
        raise UsageError(f"--steps: {error}.") from None
    terminal = Terminal()

    def say(text: str = "") -> None:
        terminal.say(text, STDOUT)

    say(f"Training a byte-level GPT on Python's help text: {steps} steps on 2 ranks, twice.")
    with tempfile.TemporaryDirectory(prefix="outlast-demo-") as folder:
        say("\n1. A calm run")
        calm = _train(Path(folder, "calm"), steps, [], terminal)
        say(f"\n2. The same run, with a rank killed, a NaN, and a hang (caught after {_STEP_TIMEOUT})")
        stormy = _train(Path(folder, "stormy"), steps, ["--faults", folder], terminal)

    say(f"\nThe model writes: {one_line(stormy.sample)}")
    say(f"\nweights after the calm run:  {calm.weights}\nweights after the faults:    {stormy.weights}")
    if missing := _PLANNED_FAULTS - stormy.causes:
        raise OutlastError(
            f"the demo proves nothing, because no fault of this kind fired: {', '.join(missing)}."
        )
    if calm.weights != stormy.weights:
        raise OutlastError("the two runs ended with different weights.")
    say("Identical, bit for bit.")
    return 0


def _train(url: Path, steps: int, job_flags: list[str], terminal: Terminal) -> _Outcome:
    flags = ["--nproc-per-node=2", f"--run-url={url}", f"--step-timeout={_STEP_TIMEOUT}", "--metrics-port=0"]
    job = ["-m", f"{__package__}.demo_job", str(steps), *job_flags]
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("OUTLAST_", "PET_"))
    }
    outcome, started = _Outcome(), time.monotonic()
    with subprocess.Popen(
        [sys.executable, "-m", str(__package__), "run", *flags, *job],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        cwd=url.parent,
        # On the CPU, so that it runs anywhere and its kernels are deterministic.
        env=environment | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
    ) as agent:
        try:
            for line in agent.stdout or ():
                if shown := _follow(line.rstrip(), outcome, steps, terminal):
                    terminal.say(f"   {shown}", STDOUT)
        except BaseException:
            agent.kill()
            raise
        finally:
            terminal.hide_progress()
    if agent.returncode or not outcome.weights:
        raise OutlastError(
            "\n".join([f"the demo's run exited with {agent.returncode}.", *outcome.other_lines[-30:]])
        )
    first, last = outcome.losses[min(outcome.losses)], outcome.losses[max(outcome.losses)]
    seconds = time.monotonic() - started
    terminal.say(f"   done in {seconds:.0f} s; the loss fell from {first:.2f} to {last:.2f}", STDOUT)
    return outcome


def _follow(line: str, outcome: _Outcome, steps: int, terminal: Terminal) -> str | None:
    """Takes in one line of the run's output, and returns what to show of it."""
    word, _, rest = line.partition(" ")
    if word == "step":
        step, loss = rest.split()
        outcome.losses[int(step)] = float(loss)
        terminal.show_progress(int(step), steps, float(loss))
    elif word == "weights":
        outcome.weights = rest
    elif word == "sample":
        outcome.sample = rest
    elif line.startswith('{"'):
        return _describe(json.loads(line), outcome)
    else:
        outcome.other_lines.append(line)
    return None


def _describe(event: dict[str, Any], outcome: _Outcome) -> str | None:
    match event["event"]:
        case "fault":
            outcome.causes.add(event["cause"])
            return f"step {event['step']:<5} {event['cause']}: {event['message']}"
        case "recovered":
            redone = event["steps_redone"]
            return f"{'':<10} training again after {event['seconds']:.2f} s; {redone} finished steps lost"
    return None
