"""The time of a calm step on two ranks. The sides take short turns, so that drift falls on all alike."""

import contextlib
import time
from collections.abc import Iterator, Mapping

from .figures import Figure
from .jobs import Job
from .sides import OWN_TORCHRUN, Outlast, Torchrun

_TURN_S = 1.5
_TURNS_PER_ROUND = 6
# Each model's micro-batches. Six make four subtrees, which takes the exchange that more ranks would.
_WORKS = {
    "a CNN": ("cnn", 4),
    "a GPT": ("gpt", 4),
    "a GPT, with four subtrees": ("gpt", 6),
    "a tiny model": ("tiny", 2),
}


def steps(rounds: int) -> Iterator[Figure]:
    for name, (model, micro_batches) in _WORKS.items():
        work = {"model": model, "micro_batches": micro_batches}
        with contextlib.ExitStack() as stack:
            jobs = {
                "plain DDP": stack.enter_context(Torchrun(program=OWN_TORCHRUN, **work)),
                "Outlast": stack.enter_context(Outlast(**work)),
            }
            samples = in_turns(jobs, rounds)
        yield Figure(f"calm step of {name}", "ms", samples, is_paired=True)


def in_turns(jobs: Mapping[str, Job], rounds: int) -> dict[str, list[float]]:
    for job in jobs.values():
        job.wait_for_steps(2, count=5)
        job.freeze()
    turns = [[_step_ms(job) for job in jobs.values()] for _ in range(_TURNS_PER_ROUND * rounds)]
    return dict(zip(jobs, map(list, zip(*turns, strict=True)), strict=True))


def _step_ms(job: Job) -> float:
    """The mean, so that work which comes only now and then counts too."""
    job.thaw()
    started = time.monotonic()
    time.sleep(_TURN_S)
    job.freeze()
    stamps = job.stamps(since=started)
    _, first, *_, last = (each for each in stamps if each.pid == stamps[0].pid)
    return 1000 * (last.time - first.time) / (last.step - first.step)
