import argparse
import collections

from . import Violation, simulate

parser = argparse.ArgumentParser(description="Replays one seed with its trace, or checks a range of seeds.")
parser.add_argument("first", type=int)
parser.add_argument("last", type=int, nargs="?")
options = parser.parse_args()

failures = collections.Counter()
for seed in range(options.first, (options.last or options.first) + 1):
    try:
        simulate(seed, trace=None if options.last else print)
    except Violation as violation:
        failures[violation.invariant] += 1
        print(violation, flush=True)
print(dict(failures) or "no invariant was violated")
raise SystemExit(bool(failures))
