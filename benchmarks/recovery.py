"""From a SIGKILL to the end of the next step."""

import random
import time
from collections.abc import Callable, Iterator

from .figures import Figure
from .jobs import Job
from .sides import Dlrover, Outlast, Torchft, Torchrun

_WORK = {"model": "small", "save_every": 50}
_STEPS_BETWEEN_KILLS = 120


def rank_kills(rounds: int) -> Iterator[Figure]:
    sides: dict[str, Callable[[], Job]] = {
        "Outlast, `Trainer`": lambda: Outlast(**_WORK),
        "Outlast, unchanged script": lambda: Outlast("with_ddp.py", **_WORK),
        "torchrun": lambda: Torchrun(**_WORK),
        "DLRover": lambda: Dlrover(**_WORK),
        "torchft": lambda: Torchft(**_WORK),
    }
    samples = {}
    for side, start in sides.items():
        with start() as job:
            samples[side] = [kill_a_rank(job) for _ in range(rounds)]
    yield Figure("rank killed, to the next step on all ranks", "s", samples)


def node_kills(rounds: int) -> Iterator[Figure]:
    work, samples = _WORK | {"nodes": 3, "micro_batches": 3}, {}
    with Outlast(ranks=1, **work) as job:
        samples["Outlast"] = [_kill_a_node(job) for _ in range(rounds)]
        samples["Outlast, the coordinator"] = [_kill_a_node(job, coordinator=True) for _ in range(rounds)]
    with Torchft(**work) as job:
        samples["torchft"] = [_kill_a_node(job) for _ in range(rounds)]
    with Torchrun(ranks=1, **work) as job:
        samples["torchrun"] = [_kill_a_node(job) for _ in range(rounds)]
    yield Figure("one node of three killed, to the next step", "s", samples)


def node_freezes(rounds: int) -> Iterator[Figure]:
    """As when a machine vanishes: no connection is closed. Outlast has its shortest heartbeat timeout."""
    work, samples = _WORK | {"nodes": 3, "micro_batches": 3}, {}
    with Outlast(ranks=1, flags=["--heartbeat-timeout=100ms"], **work) as job:
        samples["Outlast"] = [_kill_a_node(job, silently=True) for _ in range(rounds)]
    with Torchft(**work) as job:
        samples["torchft"] = [_kill_a_node(job, silently=True) for _ in range(rounds)]
    yield Figure("one node of three frozen, to the next step", "s", samples)


def kill_a_rank(job: Job) -> float:
    ranks = [each.pid for each in job.wait_for_steps(2, _STEPS_BETWEEN_KILLS)]
    moment = job.kill_rank(random.choice(ranks))

    def recovered() -> list[float]:
        stamps = job.stamps(since=moment)
        return [each.time for each in stamps if each.pid not in ranks and each.world_size == 2]

    time.sleep(1)
    return job.wait_for(recovered, "a step by the new rank")[0] - moment


def _kill_a_node(
    job: Outlast | Torchft | Torchrun, coordinator: bool = False, silently: bool = False
) -> float:
    if len(job.nodes) < 3:
        job.add_node()
    job.wait_for_steps(3, _STEPS_BETWEEN_KILLS)
    others = [node for node in job.nodes if node is not job.coordinator]
    victim = job.coordinator if coordinator else random.choice(others)
    moment = job.freeze(victim) if silently else job.kill(victim)
    time.sleep(1)
    steps = job.wait_for(lambda: [s for s in job.stamps(since=moment) if s.world_size == 2], "a step on two")
    job.kill(victim)
    return steps[0].time - moment
