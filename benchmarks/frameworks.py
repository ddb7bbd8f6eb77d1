"""Hugging Face and Lightning scripts under --protect, and under torchrun with their own checkpoints."""

import random
import time
from collections.abc import Iterator

from .figures import Figure
from .jobs import Job
from .sides import OWN_TORCHRUN, Outlast, Torchrun
from .steps import in_turns

_SCRIPTS = {"Hugging Face": "with_hugging_face.py", "Lightning": "with_lightning.py"}
_SAVE_EVERY = 50
_MODELS = {"gpt": "a GPT", "small": "a small model"}


def framework_kills(rounds: int) -> Iterator[Figure]:
    for name, script in _SCRIPTS.items():
        samples = {}
        with Outlast(script, flags=["--protect"], model="small") as job:
            job.wait_for(lambda: job.events("preloaded"), "the end of preloading")
            samples["Outlast, `--protect`"] = [_kill_a_rank(job) for _ in range(rounds)]
        with Torchrun(script, program=OWN_TORCHRUN, model="small", save_every=_SAVE_EVERY) as job:
            samples["torchrun"] = [_kill_a_rank(job) for _ in range(rounds)]
        for number, (measure, unit) in enumerate((("to the next step", "s"), ("steps done again", ""))):
            by_side = {side: [each[number] for each in kills] for side, kills in samples.items()}
            yield Figure(f"{name}, a rank killed: {measure}", unit, by_side)


def framework_steps(rounds: int) -> Iterator[Figure]:
    for name, script in _SCRIPTS.items():
        for model, size in _MODELS.items():
            with (
                Torchrun(script, program=OWN_TORCHRUN, model=model) as plain,
                Outlast(script, flags=["--protect", "--save-every=1000000"], model=model) as protected,
            ):
                protected.wait_for(lambda: protected.events("preloaded"), "the end of preloading")
                samples = in_turns({"torchrun": plain, "Outlast, `--protect`": protected}, rounds)
            yield Figure(f"{name}, calm step of {size}", "ms", samples, is_paired=True)


def _kill_a_rank(job: Job) -> tuple[float, float]:
    """The seconds until the next step has ended, and how many finished steps are done again."""
    ranks = [each.pid for each in job.wait_for_steps(2, count=120)]
    time.sleep(random.random())
    moment = job.kill_rank(random.choice(ranks))
    time.sleep(1)
    first = job.wait_for(lambda: [s for s in job.stamps(since=moment) if s.pid not in ranks], "a new step")[0]
    last_step = max(each.step for each in job.stamps() if each.pid in ranks)
    return first.time - moment, max(0, last_step + 1 - first.step)
