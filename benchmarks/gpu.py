"""What `make gpu-test` times. It stores runs in folders, so it needs no server."""

import itertools
import statistics
from collections.abc import Iterator
from typing import Any

from .figures import Figure
from .jobs import Job
from .recovery import kill_a_rank
from .sides import OWN_TORCHRUN, Outlast, Torchrun

# An upload is over some steps before the next save.
_CYCLE = 70
# A cycle starts this many steps before its save. They are the calm ones.
_BEFORE_SAVE = 8


def gpu_steps(rounds: int, model: str = "gpt-large") -> Iterator[Figure]:
    """One rank. The first save is not counted, since each side then pins its memory."""
    last = (rounds + 2) * _CYCLE - _BEFORE_SAVE
    work = {"ranks": 1, "model": model, "save_every": _CYCLE, "steps": last + 1}
    steps, saves = {}, {}
    for side, start in (("a plain loop, with `async_save`", _torchrun), ("Outlast", _outlast)):
        with start(saves_with="async_save", **work) as job:
            stamps = job.finish().stamps()[2 * _CYCLE - _BEFORE_SAVE - 1 : last]
            assert not (isinstance(job, Outlast) and job.events("save_delayed")), "a save was put off"
        times = [1000 * (after.time - each.time) for each, after in itertools.pairwise(stamps)]
        cycles = [times[start : start + _CYCLE] for start in range(0, len(times), _CYCLE)]
        steps[side] = [each for cycle in cycles for each in cycle[: _BEFORE_SAVE - 1]]
        saves[side] = [sum(cycle) - len(cycle) * statistics.median(steps[side]) for cycle in cycles]
    yield Figure("a calm step of a GPT", "ms", steps)
    yield Figure("all that a checkpoint of it adds", "ms", saves)


def gpu_kills(rounds: int) -> Iterator[Figure]:
    samples = {}
    for side, start in (("Outlast, `Trainer`", _outlast), ("torchrun", _torchrun)):
        with start(model="small", save_every=_CYCLE) as job:
            samples[side] = [kill_a_rank(job) for _ in range(rounds)]
    yield Figure("one rank of two killed, to the next step on both", "s", samples)


def _outlast(**options: Any) -> Job:
    return Outlast("on_gpu.py", url="run", has_trainer=True, **options)


def _torchrun(**options: Any) -> Job:
    return Torchrun("on_gpu.py", program=OWN_TORCHRUN, **options)
