"""The work that a step gives the host, beside a tuned DDP loop. It uses GPUs if there are enough."""

from collections.abc import Iterator

from .figures import Figure
from .sides import Outlast

_STEPS = 40
_FIRST_TIMED_STEP = 10


def host_work(_rounds: int, ranks: int = 2, url: str = "") -> Iterator[Figure]:
    figures = [
        Figure("tensor operations in a step", "", {}),
        Figure("waits for the device in a step", "", {}),
        Figure("a step", "ms", {}),
        Figure("the step that ends with a save", "ms", {}),
    ]
    for side, has_trainer in (("a tuned DDP loop", False), ("Outlast", True)):
        options = {"model": "deep", "steps": _STEPS, "has_trainer": has_trainer}
        with Outlast("counted.py", ranks, url=url, flags=["--no-auto-preload"], **options) as job:
            steps = job.finish().stamps()
            samples = [
                *([each.value for each in job.stamps(kind)] for kind in ("operations", "reads")),
                [1000 * each.value for each in steps if _FIRST_TIMED_STEP <= each.step < _STEPS - 5],
                [1000 * each.value for each in steps if each.step == _STEPS - 5],
            ]
        for figure, values in zip(figures, samples, strict=True):
            figure.samples[side] = values
    yield from figures
