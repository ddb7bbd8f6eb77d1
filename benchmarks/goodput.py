"""Useful steps with a rank killed every ten seconds, as a share of those of torchrun with no fault."""

import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from .figures import Figure
from .jobs import Job
from .sides import OWN_TORCHRUN, Baseline, Dlrover, Outlast, Torchft, Torchrun

_PERIOD_S = 10
_CALM_TURN_S = 4
_WORK = {"model": "gpt"}
# A save to the local disk is cheap, so a plain script does well to make many.
_PLAIN = _WORK | {"save_every": 5}
_INTERVALS = (3, 6, 12, 24)


def goodput(rounds: int) -> Iterator[Figure]:
    sides: dict[str, Callable[[], Job]] = {
        "Outlast, `Trainer`": lambda: Outlast(**_WORK, save_every=100),
        "Outlast, unchanged script": lambda: Outlast("with_ddp.py", **_PLAIN),
        "torchft": lambda: Torchft(**_WORK),
        "torchrun": lambda: Torchrun(**_PLAIN),
        "DLRover": lambda: Dlrover(**_PLAIN),
    }
    yield Figure("goodput with a kill every 10 s", "%", _beside(Baseline(**_WORK), sides, rounds))


def hugging_face_goodput(rounds: int) -> Iterator[Figure]:
    script = "with_hugging_face.py"
    plain = partial(Torchrun, script, program=OWN_TORCHRUN, **_WORK)
    sides = {"Outlast, `--protect`": partial(Outlast, script, flags=["--protect"], **_WORK)}
    sides |= {f"torchrun, saving every {each}": partial(plain, save_every=each) for each in _INTERVALS}
    calm = Baseline(script, OWN_TORCHRUN, **_WORK)
    yield Figure("Hugging Face: goodput with a kill every 10 s", "%", _beside(calm, sides, rounds))


def fsdp_goodput(rounds: int) -> Iterator[Figure]:
    script = "with_fsdp_loop.py"
    sides = {"Outlast, `Guard`": partial(Outlast, script, has_guard=True, save_every=100, **_WORK)}
    for name, peer in (("torchrun", Torchrun), ("DLRover", Dlrover)):
        for each in _INTERVALS:
            sides[f"{name}, saving every {each}"] = partial(peer, script, save_every=each, **_WORK)
    yield Figure(
        "FSDP2: goodput with a kill every 10 s", "%", _beside(Baseline(script, **_WORK), sides, rounds)
    )


def _beside(calm: Job, sides: Mapping[str, Callable[[], Job]], rounds: int) -> dict[str, list[float]]:
    samples = {}
    with calm:
        calm.wait_for_steps(2)
        for side, start in sides.items():
            calm.freeze()
            with start() as job:
                job.wait_for_steps(2)
                # The machine's speed drifts, so the calm run has a turn on both sides of each kill.
                before, samples[side] = _calm_rate(calm, job), []
                for _ in range(rounds):
                    rate, after = _rate_after_a_kill(job), _calm_rate(calm, job)
                    samples[side].append(100 * rate / statistics.mean([before, after]))
                    before = after
    return samples


def _calm_rate(calm: Job, other: Job) -> float:
    other.freeze()
    calm.thaw()
    started = time.monotonic()
    time.sleep(_CALM_TURN_S)
    calm.freeze()
    other.thaw()
    if not (stamps := calm.stamps(since=started + 0.3)):
        raise RuntimeError(f"the baseline has stopped training:\n{calm.log[-5000:]}")
    first, *_, last = stamps
    return (last.step - first.step) / (last.time - first.time)


def _rate_after_a_kill(job: Job) -> float:
    """A step that was done before counts for nothing, and one on half of the data for half."""
    ranks = job.wait_for_steps(2, count=8)
    furthest = max(each.step for each in job.stamps())
    moment = job.kill_rank(random.choice(ranks).pid)
    time.sleep(_PERIOD_S)
    shares = {each.step: each.world_size / 2 for each in job.stamps(since=moment) if each.step > furthest}
    return sum(shares.values()) / (time.monotonic() - moment)
