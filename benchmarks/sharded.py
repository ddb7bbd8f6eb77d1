"""What snapshots in memory cost a sharded model, and how many steps a fault then costs it."""

import random
import time
from collections.abc import Iterator
from typing import Any

from .figures import Figure
from .jobs import Job
from .sides import Outlast

_SMALL = {"model": "ten", "pace_s": 0.08, "is_hybrid": False}
_LARGE = {"model": "wide", "gib": 1, "pace_s": 0, "is_hybrid": False}
_FLAGS = ["--preload=torch.distributed.fsdp", "--no-auto-preload"]


def snapshot_costs(rounds: int) -> Iterator[Figure]:
    for name, work, nodes, steps in (
        ("10 MiB on one node", _SMALL, 1, 60),
        ("10 MiB on two nodes", _SMALL, 2, 60),
        ("1 GiB on one node", _LARGE, 1, 6),
    ):
        samples = {}
        for side, flags in (("without snapshots", ["--snapshot-memory=0"]), ("with them", [])):
            with _start(work, nodes, 2 // nodes, flags) as job:
                job.wait_for_steps(2, count=steps + 4)
                samples[side] = [_shares(job, steps) for _ in range(rounds)]
        for number, measure in enumerate(("a rank's time between steps", "the agents' time, for each rank")):
            by_side = {side: [each[number] for each in shares] for side, shares in samples.items()}
            yield Figure(f"{name}: {measure}", "%", by_side)


def sharded_kills(rounds: int) -> Iterator[Figure]:
    for name, work, ranks in (("FSDP2", _SMALL, 1), ("HSDP", _SMALL | {"is_hybrid": True}, 2)):
        with _start(work, 2, ranks, []) as job:
            samples = {"a rank killed": [_redone(job, 2 * ranks, False) for _ in range(rounds)]}
            samples["a node lost"] = [_redone(job, 2 * ranks, True) for _ in range(rounds)]
        for number, (measure, unit) in enumerate(
            (("to the next step", "s"), ("finished steps done again", ""))
        ):
            by_side = {side: [each[number] for each in kills] for side, kills in samples.items()}
            yield Figure(f"{name}: {measure}", unit, by_side)


def _start(work: dict[str, Any], nodes: int, ranks: int, flags: list[str]) -> Outlast:
    return Outlast("with_fsdp.py", ranks=ranks, nodes=nodes, flags=[*_FLAGS, *flags], **work)


def _shares(job: Job, steps: int) -> tuple[float, float]:
    """A step's own time drifts by more than 2%, so this measures all the rest."""

    def agents_s() -> float:
        return sum(sum(node.cpu_times()[:2]) for node in job.nodes)

    since, before_s = time.monotonic(), agents_s()
    job.wait_for_steps(2, count=steps + 1)
    agents_share = (agents_s() - before_s) / 2 / (time.monotonic() - since)
    stamps = job.stamps(since=since)
    first, *later = (each for each in stamps if each.pid == stamps[0].pid)
    between = 1 - sum(each.value for each in later) / (later[-1].time - first.time)
    return 100 * between, 100 * agents_share


def _redone(job: Outlast, world_size: int, is_node: bool) -> tuple[float, float]:
    if len(job.nodes) < 2:
        job.add_node()
    ranks = [each.pid for each in job.wait_for_steps(world_size, count=35)]
    time.sleep(random.random())
    moment = job.kill(random.choice(job.nodes)) if is_node else job.kill_rank(random.choice(ranks))
    first = job.wait_for(lambda: [s for s in job.stamps(since=moment) if s.pid not in ranks], "a new step")[0]
    last_step = max(each.step for each in job.stamps() if each.pid in ranks)
    return first.time - moment, max(0, last_step + 1 - first.step)
