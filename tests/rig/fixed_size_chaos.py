"""Chaos for jobs whose bits depend on their number of ranks. Two nodes train, and any others are spares."""

from .chaos import FLAGS, Chaos

_MESHES = {
    "script": "meshes.py",
    "steps": 10**6,
    "save_every": 10,
    "decay": 0.9999,
    "dropout": 0.1,
    "eager": False,
}
# The ranks of each node, the flags, and the script's options.
KINDS = {
    "ddp": (1, [], _MESHES | {"layout": "ddp", "guard": True}),
    "fsdp": (1, [], _MESHES | {"layout": "fsdp"}),
    "fsdp_guard": (1, [], _MESHES | {"layout": "fsdp", "guard": True}),
    "hsdp": (2, [], _MESHES | {"layout": "hsdp"}),
    "hugging_face": (
        1,
        ["--protect", "--save-every=10"],
        {"script": "hugging_face.py", "masks": True, "arguments": {"max_steps": 10**5, "logging_steps": 50}},
    ),
    "lightning": (
        1,
        ["--protect", "--save-every=10"],
        {"script": "lightning_fit.py", "noise": True, "settings": {"max_epochs": 10**4}},
    ),
}


class FixedSizeChaos(Chaos):
    training_nodes = 2
    spared_faults = ("poison_head",)

    def __init__(self, kind, node, *others):
        self._node, (self._ranks, self._flags, self._options) = node, KINDS[kind]
        super().__init__(*others)

    def _make_job(self, cluster):
        # A framework takes long to import on a busy machine.
        flags = [*FLAGS, *self._flags, *["--start-timeout=80s"] * bool(self._flags)]
        return cluster("2", *flags, **{"steps": None, "pace_s": 0.05} | self._options)

    def _ranks_of_a_new_node(self):
        return self._ranks

    def _end_and_compare(self):
        job = self._job
        for each in (living := job.living):
            each.process.terminate()
        for each in living:
            each.finish(75)
        url = self._node.folder / "calm"
        calm = self._node.run(*self._flags, ranks=2 * self._ranks, url=url, hashes=True, **self._options)
        for step in (*range(0, job.step, 200), job.step):  # Each wait has a time limit.
            calm.wait_for_step(step)
        calm.process.terminate()
        found, expected = _last_hashes(job), _last_hashes(calm.finish(75))
        assert calm.faults == ["preempted"]
        # A rank may be killed before it has printed a step, but never at the end.
        assert {rank for number, rank in found if number == job.step} == set(range(2 * self._ranks))
        assert sorted(place for place, digest in found.items() if digest != expected[place]) == []


def _last_hashes(job):
    """By step and rank. An earlier attempt at a step may have met a NaN."""
    steps = sorted(job.said("step"), key=lambda step: step["time"])
    return {(step["number"], step["rank"]): step["hash"] for step in steps}
