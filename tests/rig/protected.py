"""Reads what a script built on scripts/frameworks.py has trained on, and runs it under torchrun."""

import json
import sys

import pytest
import torch

from outlast.storage import open_store
from outlast.storage.run.weights import Choice, read_weights

from .jobs import SCRIPTS
from .waiting import free_port


def torchrun(node, script, ranks=2, **options):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    return node.start([*launcher, str(SCRIPTS / script), json.dumps(options)], env={"OMP_NUM_THREADS": "1"})


def torchrun_nodes(node, script, environments, **options):
    """One rank on each node."""
    flags = f"--nnodes={len(environments)}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    launcher = [sys.executable, "-m", "torch.distributed.run", *flags]
    return [
        node.start([*launcher, f"--node-rank={number}", str(SCRIPTS / script), json.dumps(options)], env=env)
        for number, env in enumerate(environments)
    ]


def rows_by_step(*jobs):
    """The rows of each step, as the last of the jobs that reached it saw them."""
    rows = {}
    for job in jobs:
        seen = {}
        for each in job.said("pass"):
            seen.setdefault(each["step"], set()).update(each["rows"])
        rows |= seen
    return rows


def steps_redone(job):
    return [event["steps_redone"] for event in job.events("recovered")]


def warnings_of(job):
    return [event["message"] for event in job.events("warning")]


def stop_at_gate(job, step):
    """Sends SIGTERM while a rank waits inside the step."""
    job.wait_for_gate()
    job.process.terminate()
    job.wait_for_event("stopping")
    job.open_gate(step)
    return job.finish(75)


def assert_close(job, other, tolerance=1e-4):
    one, two = (read_weights(open_store(each.url), Choice(), pytest.fail)[0] for each in (job, other))
    torch.testing.assert_close(one, two, rtol=0, atol=tolerance)
