"""The docs' commands and examples, run as they are written."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rig.jobs import listed
from rig.manual import blocks, page, sections

EXAMPLES = [
    pytest.param(blocks(page(name), "python")[0] + "\n\n" + code, id=f"{heading}-{number}")
    for name, level in (("api.md", 3), ("guides/recipes.md", 2))
    for heading, text in sections(page(name), level).items()
    for number, code in enumerate(blocks(text, "python"))
]


@pytest.fixture
def shell(node, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("OUTLAST_METRICS_PORT", "0")

    def run(commands):
        result = subprocess.run(["bash", "-ec", commands], cwd=node.folder, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs_and_prints_what_it_says(node, code):
    (script := node.folder / "example.py").write_text(code)
    job = node.start([sys.executable, "-u", script], incubated=True).finish()
    assert job.events("fault", "warning") == []
    assert all(said in job.stdout.splitlines() for said in re.findall(r"^print\(.*\)  # (.*)", code, re.M))


def test_the_tutorial(node, shell):
    tutorial, url = page("tutorial.md"), node.folder / "outlast-runs/train"
    (node.folder / "train.py").write_text(*blocks(tutorial, "python"))
    start, kill, status, add_node, export, drill = blocks(tutorial, "bash")

    first = node.start(shlex.split(start, comments=True))
    first.wait_for(lambda: "step 500 " in first.stdout, "the first loss")
    shell(kill)
    assert first.wait_for_event("recovered")["steps_redone"] == 0
    first.wait_for(lambda: "1 crash" in shell(status), "the fault in the status")
    shown = {line.split()[0] for line in shell(status).splitlines()}
    assert shown == {line.split()[0] for line in blocks(tutorial, "text")[1].splitlines()}

    second = node.start(shlex.split(add_node, comments=True))
    second.wait_for(lambda: listed("status", url)[0]["world_size"] == 4, "four ranks")
    shell(export)
    assert (first.finish().faults, second.finish().events("stopped") != []) == (["crash"], True)
    assert list(torch.load(node.folder / "weights.pt")) == ["0.weight", "0.bias", "3.weight", "3.bias"]

    calm, struck = re.findall(r"^weights after .* (\w{32})$", shell(drill), re.M)
    assert calm == struck


def test_a_copy_of_a_run_branches_with_another_learning_rate(node, shell):
    recipes = page("guides/recipes.md")
    (node.folder / "train.py").write_text(
        blocks(recipes, "python")[0].replace("lr=0.01", "lr=float(__import__('sys').argv[-1])")
        + "for step in Trainer(model, optimizer, loss, data).steps(202):\n"
        + "    print([step.number, *step.lr])"
    )
    shell("outlast run --run-url runs/first train.py --lr 0.01")
    before = listed("checkpoints", node.folder / "runs/first")
    output = shell(*blocks(sections(recipes, 2)["Branching from a checkpoint"], "bash"))
    assert [json.loads(line) for line in output.splitlines() if line[0] == "["] == [
        [201, 0.001],
        [202, 0.001],
    ]
    assert listed("checkpoints", node.folder / "runs/first") == before


def test_a_guards_new_rate_is_set_once_however_often_it_restarts(node):
    recipes = page("guides/recipes.md")
    loop = blocks(sections(recipes, 2)["Branching from a checkpoint"], "python")[1]
    kill = "    if step == int(os.environ['KILL_AT']):\n        os.kill(os.getpid(), 9)\n"
    ending = "print(optimizer.param_groups[0]['lr'], model.module[0].bias.tolist())"
    (script := node.folder / "train.py").write_text(
        f"import os\n{blocks(recipes, 'python')[0]}\n{loop.rstrip()}\n{kill}{ending}"
    )

    def run(url, kill_at=0):
        env = {"OUTLAST_RUN_URL": url, "KILL_AT": str(kill_at)}
        return node.start([sys.executable, "-u", script], env=env, incubated=True).finish(-9 * bool(kill_at))

    run("struck", kill_at=399)
    resumed = run("struck")
    assert resumed.events("restored")[0]["step"] > 201
    assert resumed.stdout == run("calm").stdout != ""
