"""`outlast demo`"""

import os

from ...daemon.settings import Pool
from ...ops.errors import UsageError
from ...ops.quantities import parse_count
from ..common.parsing import Parser, one_line
from ..drills import Drill
from ..drills.job import Recipe

_FAULTS = ("add-node", "kill-rank", "nan", "add-node", "kill-coordinator", "hang", "preempt")


def main(parser: Parser, argv: list[str]) -> int:
    parser.add_argument("--steps", default="400", metavar="N", help="steps in each of the two runs")
    try:
        steps = parse_count(parser.parse_args(argv).steps, least=40)
    except ValueError as error:
        raise UsageError(f"--steps: {error}.") from None
    for name in [name for name in os.environ if name.startswith(("OUTLAST_", "PET_"))]:
        del os.environ[name]
    # On the CPU, so that it runs anywhere and its kernels are deterministic.
    recipe = Recipe(
        flags={"module": ""},
        command=[f"{__package__}.demo_job", str(steps)],
        pool=Pool(min_nodes=1, max_nodes=3),
        ranks=1,
        gpus=[],
    )
    drill = Drill(recipe, _FAULTS, seed=0)
    drill.say(f"Training a byte-level GPT on Python's help text for {steps} steps, twice.")
    outcome = drill.run()
    for line in outcome.output:
        if line.startswith("The model writes"):
            drill.say(f"\n{one_line(line)}")
    drill.conclude(outcome)
    return 0
