"""Checkpoints of 1 GiB on two ranks, against torch.distributed.checkpoint."""

import itertools
import re
import statistics
import urllib.request
from collections.abc import Iterator

from outlast.storage import open_store

from .figures import Figure
from .jobs import Job
from .plain_transfers import plain_times
from .sides import Outlast, Torchrun, new_url

_WORK = {"model": "wide", "gib": 1}
# An upload is over some steps before the next save.
_CYCLE = 14
_CALM_STEPS = 3


def stalls(rounds: int) -> Iterator[Figure]:
    work = _WORK | {"save_every": _CYCLE, "steps": (rounds + 1) * _CYCLE - 1}
    with Outlast(**work) as job:
        blocked = {"Outlast": [_stall_of_save(job, number) for number in range(1, rounds + 1)]}
        job.wait_for(lambda: job.stamps()[-1].step == work["steps"], "its last step")
        assert not job.events("save_delayed"), "an upload has outlasted its cycle"
        costs = {"Outlast": _costs(job, rounds)}
    discard(job.url)
    for side, overlaps in (("`async_save`, blocking stager", False), ("`async_save`, async stager", True)):
        with Torchrun(
            "with_dcp.py", task="background", url=(url := new_url()), overlaps=overlaps, **work
        ) as job:
            blocked[side] = list({each.step: each.value for each in job.finish().stamps("stall")}.values())
            costs[side] = _costs(job, rounds)
        discard(url)
    yield Figure("training is blocked by a checkpoint", "s", blocked)
    yield Figure("all that it adds, upload included", "s", costs)


def transfers(rounds: int) -> Iterator[Figure]:
    ours, theirs, work = new_url(), new_url(), _WORK | {"touches_memory": True}
    saves: dict[str, list[float]] = {}
    restores: dict[str, list[float]] = {"Outlast": [], "DCP": []}
    alone: dict[str, list[float]] = {"Outlast": []}
    # The first save of each side touches new memory.
    with Outlast(url=ours, steps=1, loops=rounds + 1, **work) as job:
        saves["Outlast"] = save_times(job.finish())[1:]
    with Torchrun("with_dcp.py", task="save", url=theirs, loops=rounds + 1, **work) as job:
        saves["DCP"] = save_times(job.finish())[1:]
    for _ in range(rounds):
        with Outlast(url=ours, steps=rounds + 1, **work) as job:
            restores["Outlast"].append(restore_time(job.finish()))
        with Torchrun("with_dcp.py", task="restore", url=theirs, steps=rounds + 1, **work) as job:
            restores["DCP"].append(restore_time(job.finish()))
        with Outlast(url=ours, ranks=1, steps=rounds + 1, **work) as job:
            alone["Outlast"].append(restore_time(job.finish()))
        for times, seconds in zip((alone, saves), plain_times(ours), strict=True):
            times.setdefault("the same bytes by bare HTTP", []).append(seconds)
    discard(ours, theirs)
    yield Figure("save, to its commit", "s", saves)
    yield Figure("cold restore, on two ranks", "s", restores)
    yield Figure("cold restore, on one rank", "s", alone)


def save_times(job: Job) -> list[float]:
    updated, stored = ({each.step: each.time for each in job.stamps(kind)} for kind in ("step", "stored"))
    return [stored[step] - updated[step] for step in stored]


def restore_time(job: Job) -> float:
    assert not job.stamps("step"), "it has trained instead of restoring"
    return job.stamps("stored")[-1].time - job.stamps("built")[-1].time


def discard(*urls: str) -> None:
    for url in urls:
        bucket, _, folder = url.rpartition("/")
        open_store(bucket).delete_folder(folder)


def _stall_of_save(job: Outlast, number: int) -> float:
    job.wait_for(lambda: job.events("checkpoint")[number:], "a checkpoint")
    with urllib.request.urlopen(job.events("started")[0]["metrics_url"]) as response:
        (stall,) = re.findall(r"^outlast_checkpoint_stall_seconds (.*)", response.read().decode(), re.M)
    return float(stall)


def _costs(job: Job, rounds: int) -> list[float]:
    """How much longer a cycle of steps takes than it would at the pace of those just before a save."""
    ends = {each.step: each.time for each in job.stamps()}
    saves = range(_CYCLE, (rounds + 1) * _CYCLE, _CYCLE)
    calm = itertools.chain.from_iterable(range(save, save - _CALM_STEPS, -1) for save in saves)
    step_s = statistics.median(ends[step] - ends[step - 1] for step in calm)
    return [ends[save + _CYCLE - 1] - ends[save] - (_CYCLE - 1) * step_s for save in saves]
