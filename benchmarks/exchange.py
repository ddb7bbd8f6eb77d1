"""The exchange of gradients: its time on a slow link, and its traffic on many nodes."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import psutil

from rig.schedules import traffic
from rig.waiting import wait_until

from .figures import Figure
from .jobs import Job
from .sides import OWN_TORCHRUN, Outlast, Torchrun

_SLOW_LINK = "ip link set lo up && tc qdisc add dev lo root tbf rate 2gbit burst 256kb latency 400ms"
_STEPS_PER_ROUND = 3


class _OnSlowLink(Job):
    """In a network namespace of its own, where all traffic shares one link. It needs root."""

    @functools.cached_property
    def _namespace(self) -> str:
        holder = super().spawn(["unshare", "--net", "sh", "-c", f"{_SLOW_LINK} && exec sleep infinity"])
        wait_until(lambda: holder.poll() is not None or holder.name() == "sleep", "the slow link")
        if holder.returncode is not None:
            raise RuntimeError(f"cannot make the slow link:\n{self.log}")
        return f"/proc/{holder.pid}/ns/net"

    def spawn(self, command: Iterable[Any], stdin: int | None = None, **more: str) -> psutil.Popen:
        return super().spawn(["nsenter", f"--net={self._namespace}", *command], stdin, **more)


class _Outlast(_OnSlowLink, Outlast):
    pass


class _Torchrun(_OnSlowLink, Torchrun):
    pass


def slow_link(rounds: int) -> Iterator[Figure]:
    for ranks, micro_batches in ((4, 4), (3, 6)):
        work, samples = {"model": "waiting", "micro_batches": micro_batches}, {}
        tuned = []
        for bucket_mib in (1, 2):
            with _Torchrun(program=OWN_TORCHRUN, ranks=ranks, bucket_mib=bucket_mib, **work) as job:
                tuned.append(_step_times(job, ranks, rounds))
        samples["DDP, with the better of 1 and 2 MiB buckets"] = min(tuned, key=sum)
        for side, exact in (("Outlast", True), ("Outlast, `exact=False`", False)):
            flags = ["--no-auto-preload", f"--nnodes={ranks}"]
            with _Outlast(url="run", ranks=1, nodes=ranks, flags=flags, exact=exact, **work) as job:
                samples[side] = _step_times(job, ranks, rounds)
        yield Figure(f"a step on {ranks} ranks with {micro_batches} micro-batches", "s", samples)


def exchange_traffic(_rounds: int) -> Iterator[Figure]:
    for ranks in (16, 64, 512):
        counts = {f"{each} on each rank": traffic((8,) * (ranks // 8), ranks * each) for each in (1, 3, 5, 7)}
        for number, measure in enumerate(("rounds", "bytes between nodes, in a ring's")):
            yield Figure(f"{ranks} ranks: {measure}", "", {side: [of[number]] for side, of in counts.items()})


def _step_times(job: Job, ranks: int, rounds: int) -> list[float]:
    count = _STEPS_PER_ROUND * rounds
    pid = job.wait_for_steps(ranks, count + 4)[0].pid
    times = [each.time for each in job.stamps() if each.pid == pid][-count - 1 :]
    return [end - start for start, end in itertools.pairwise(times)]
