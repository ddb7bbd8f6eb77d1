import contextlib
import signal

import psutil

from outlast.storage import Journal, open_store

from .waiting import wait_until


def processes_of(job):
    with contextlib.suppress(psutil.NoSuchProcess):
        if job.process.poll() is None:
            return [agent := psutil.Process(job.process.pid), *agent.children(recursive=True)]
    return []


def signal_node(job, number):
    """The agent first, so that it cannot see its ranks go."""
    for process in processes_of(job):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class Cluster:
    """The agents of one job. Unless `steps` is given, it trains slowly until `finish` is called."""

    def __init__(self, node, url, reference, nnodes, *flags, **options):
        self.url, self.folder, self.jobs = url, node.folder, []
        self._node, self._reference = node, reference
        self._flags = [f"--nnodes={nnodes}", *flags]
        self._options = options if "steps" in options else {"endless": True, "pace_s": 0.05, **options}
        self.frozen = set()

    def add(self, *flags, ranks=1, address="127.0.0.1", env=None, prefix=(), cold=False, **options):
        """The script knows this node by its index among all that were added."""
        job = self._node.run(
            *self._flags,
            *([f"--local-addr={address}"] if address else []),
            *flags,
            ranks=ranks,
            url=self.url,
            prefix=prefix,
            cold=cold,
            env={"NODE": str(len(self.jobs)), **(env or {})},
            **self._options | options,
        )
        self.jobs.append(job)
        return job

    def start(self, count, **how):
        return [self.add(**how) for _ in range(count)]

    @property
    def living(self):
        return [job for job in self.jobs if job.process.poll() is None and job not in self.frozen]

    @property
    def coordinator(self):
        name = max(self.events("elected"), key=lambda event: event["term"])["node"]
        return next(job for job in self.jobs if job.name == name)

    @property
    def followers(self):
        coordinator = self.coordinator
        return [job for job in self.living if job is not coordinator]

    def events(self, *kinds):
        """From the logs of all nodes, each once."""
        fields = [sorted(event.items()) for job in self.jobs for event in job.events(*kinds)]
        unique = {str([item for item in items if item[0] != "timestamp"]): dict(items) for items in fields}
        return sorted(unique.values(), key=lambda event: event["time"])

    def said(self, word):
        return [said for job in self.jobs for said in job.said(word)]

    @property
    def faults(self):
        """A coordinator that dies before it has stored a loss leaves its successor to log that again."""
        causes, lost = [], set()
        for event in self.events("fault", "node_joined"):
            if event["kind"] == "node_joined":
                lost.discard(event["node"])
            elif event["cause"] != "node_lost":
                causes.append(event["cause"])
            elif event["node"] not in lost:
                lost.add(event["node"])
                causes.append("node_lost")
        return causes

    @property
    def step(self):
        return max((step["number"] for step in self.said("step")), default=0)

    def wait_for(self, condition, what):
        def check():
            has_ended = not self.living
            result = condition()
            assert result or not has_ended, f"every node exited before {what}"
            return result

        try:
            return wait_until(check, what, every_s=0.1)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.logs()}") from None

    def wait_for_training(self, world_size, on=None):
        """Until a new step is done on that many ranks, by each of the nodes `on`, or else by any."""
        seen = {job: len(job.said("step")) for job in self.jobs}

        def has_trained(job):
            return sum(step["world_size"] == world_size for step in job.said("step")[seen[job] :]) > 2

        enough = all if on else any
        self.wait_for(lambda: enough(map(has_trained, on or self.jobs)), f"training on {world_size} ranks")

    def wait_for_event(self, kind, count=1):
        return self.wait_for(lambda: self.events(kind)[count - 1 :], f"the event {kind}")[0]

    def wait_for_placement(self):
        """A node that the journal does not name yet is not missed by the next coordinator."""

        def active():
            return {peer.name for peer in Journal(open_store(self.url)).read().nodes}

        self.wait_for(lambda: active() == {job.name for job in self.living}, "the journal")

    def wait_for_metric(self, name, value):
        """Summed over the nodes."""
        self.wait_for(lambda: sum(job.metric(name) or 0 for job in self.living) == value, f"{name} {value}")

    def wait_for_checkpoint(self):
        step = self.step
        self.wait_for(lambda: any(each["step"] > step for each in self.events("checkpoint")), "a checkpoint")

    def kill(self, *jobs):
        for job in jobs:
            job.process.send_signal(signal.SIGSTOP)  # So that they go at the same moment.
        for job in jobs:
            signal_node(job, signal.SIGKILL)
            job.process.wait()
            self.frozen.discard(job)

    def freeze(self, job):
        self.frozen.add(job)
        signal_node(job, signal.SIGSTOP)

    def wake(self, job):
        self.frozen.remove(job)
        signal_node(job, signal.SIGCONT)

    def finish(self):
        """Ends the job, and checks every step that any rank did against an undisturbed run on one rank."""
        living = self.living
        (self.folder / "stop").touch()
        self.wait_for(lambda: all(job.process.poll() is not None for job in living), "the end")
        assert [job.process.returncode for job in living] == [0] * len(living), self.logs()
        ((last, weights),) = {(end["step"], end["hash"]) for end in self.said("end")}
        expected = self._reference(self.step)
        assert weights == expected[last]
        assert [
            step["number"] for step in self.said("step") if step["hash"] != expected[step["number"]]
        ] == []

    def close(self):
        for job in list(self.frozen):
            self.kill(job)

    def logs(self):
        return "\n".join(
            f"== node {n}, {job.name} ==\n{job.stderr[-6000:]}" for n, job in enumerate(self.jobs)
        )
