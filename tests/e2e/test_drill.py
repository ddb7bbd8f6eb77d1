import json
import os
import random
import re
import signal
import time

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from outlast.cli.drills.history import History, distance
from outlast.cli.drills.schedule import ADD, FAULTS, NODE_LOSSES, schedule
from outlast.ops.ipc.drill_channel import Stepped
from rig.jobs import OUTLAST, SCRIPTS, listed, outlast

COUNTS_ITS_OWN_CALLS = """
import torch
from outlast.trainer import Batches, Trainer, init

init(seed=0)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
updates = []
optimizer.register_step_post_hook(lambda *_: updates.append(1))

def loss(model, x):
    return model(x).square().mean() + len(updates) * model[1].bias.sum() / 100

Trainer(model, optimizer, loss, Batches(torch.load("../data.pt"), size=8), save_every=4).fit(20)
open("result.txt", "w").close()
"""


def drill(node, *arguments):
    return node.start([*OUTLAST, "drill", *map(str, arguments)])


def injected_faults(job):
    return re.findall(r"^ +(\d+) +([a-z-]+) .* s +[\d-]+$", job.stdout, re.M)


def test_it_names_the_first_step_and_tensor_that_differ_and_leaves_no_file(node):
    torch.save(torch.randn(64, 4), node.folder / "data.pt")
    (project := node.folder / "my project").mkdir()
    (project / "leaky.py").write_text(COUNTS_ITS_OWN_CALLS)
    job = node.start(
        ["env", "-C", project, *OUTLAST, "drill", "--nnodes=1", "--faults=kill-rank", "leaky.py"]
    )
    error = job.error(70)
    ((step, _),) = injected_faults(job)
    # The lone rank resumes from the last checkpoint, but its list is empty again.
    (first,) = map(
        int, re.findall(r"first differ at step (\d+), after the fault kill-rank, in model/1.bias\.", error)
    )
    assert first % 4 == 1 and 1 < first <= int(step) + 1
    assert "state that the Trainer does not know of" in error
    assert os.listdir(project) == ["leaky.py"]


def test_an_unchanged_script_is_drilled_at_one_size_from_its_own_checkpoints(node):
    job = drill(
        node, "--nnodes=2", "--faults=kill-rank,kill-coordinator", SCRIPTS / "ddp.py", '{"steps": 24}'
    )
    assert job.finish().stdout.endswith("Identical, bit for bit.\n")
    assert [fault for _, fault in injected_faults(job)] == ["kill-rank", "add-node", "kill-coordinator"]
    assert not (node.folder / "own.pt").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--faults=kill-everything"], "'kill-everything' is not one of kill-rank"),
        (["--seed=-1"], "--seed"),
        (["--no-python"], "--no-python cannot be drilled"),
    ],
)
def test_a_wrong_drill_is_refused_before_it_runs(arguments, message):
    result = outlast("drill", *arguments, SCRIPTS / "train.py")
    assert result.code == 2 and message in result.err and not result.out


@given(st.lists(st.sampled_from(FAULTS), min_size=1, max_size=12), st.integers(1, 3), st.integers())
def test_a_schedule_is_seeded_and_never_leaves_too_few_nodes(faults, least, seed):
    planned = schedule(faults, 100, least, least + 2, random.Random(seed))
    assert planned == schedule(faults, 100, least, least + 2, random.Random(seed))
    assert [each.fault for each in planned if each.fault != ADD] == [each for each in faults if each != ADD]
    nodes, last_step = least, 0
    for each in planned:
        nodes += (each.fault == ADD) - (each.fault in NODE_LOSSES)
        assert least <= nodes <= least + 2 and last_step < each.step <= 97
        last_step = each.step


def test_closeness_is_measured_against_how_far_training_moved_the_weights():
    def history(*norms):
        made = History()
        for step, norm in enumerate(norms, 1):
            sketches = {"model/weight": (norm, norm / 10)}
            made.add(Stepped(hashes={}, world_size=1, generation="", step=step, sketches=sketches), None, 0)
        return made

    assert distance(history(100, 100.1), history(100, 100.15)) == pytest.approx((5e-4, 0.5), rel=0.01)


@pytest.mark.soak
@pytest.mark.parametrize("layout", ["fsdp", "hsdp", "tp", "zero", "pipeline"])
def test_each_layout_passes_a_drill_of_the_fallbacks(node, layout):
    options = {"layout": layout, "steps": 30, "guard": layout in ("zero", "pipeline")}
    flags = "--nnodes=2", f"--nproc-per-node={1 + (layout == 'hsdp')}", "--start-timeout=5m"
    flags, faults = (*flags, f"--run-url={node.url}"), "kill-twice,flip-bit,kill-two-nodes,kill-node"
    job = node.start(
        [*OUTLAST, "drill", *flags, f"--faults={faults}", SCRIPTS / "meshes.py", json.dumps(options)]
    )
    assert "Identical, bit for bit." in job.finish().stdout
    assert all(name in job.stdout for name in faults.split(",")) and "no snapshot" not in job.stdout
    (url,) = node.url.glob("*/faults")
    assert "hang" not in listed("status", url)[0]["faults"], "the drill held the job while a node started"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["terminate", "ctrl-c"])
def test_it_cleans_up_however_often_it_is_told_to_end(node, number):
    (scratch := node.folder / "scratch").mkdir()
    command = [*OUTLAST, "drill", "--nnodes=1", SCRIPTS / "train.py", json.dumps({"steps": 1_000_000})]
    job = node.start(command, env={"TMPDIR": str(scratch)})
    job.wait_for(lambda: list(scratch.glob("outlast-drill-*/**/journal")), "the calm run")
    started = psutil.Process(job.process.pid).children()
    while job.process.poll() is None:
        job.process.send_signal(number)
        time.sleep(0.001)
    assert "Traceback" not in job.stderr and not list(scratch.glob("outlast-drill-*"))
    assert started and not any(each.is_running() for each in started)


def test_under_nohup_it_outlives_its_terminal(node):
    (scratch := node.folder / "scratch").mkdir()
    command = [*OUTLAST, "drill", "--nnodes=1", SCRIPTS / "train.py", json.dumps({"steps": 1_000_000})]
    job = node.start(["nohup", *command], env={"TMPDIR": str(scratch)})
    job.wait_for(lambda: list(scratch.glob("outlast-drill-*/**/journal")), "the calm run")
    job.process.send_signal(signal.SIGHUP)
    job.process.send_signal(signal.SIGINT)
    job.finish(130)
