import pytest
import torch

from outlast.storage import open_store
from outlast.storage.run.weights import Choice, read_weights

_PRELOADED = "--preload=torch.distributed.fsdp,torch.distributed.tensor.parallel"


def run(node, ranks, *flags, **options):
    return node.run(_PRELOADED, "--no-auto-preload", *flags, script="meshes.py", ranks=ranks, **options)


def start_nodes(node, count, nnodes, *flags, ranks=1, **options):
    """The script knows each node by its index, which is also its place in the first round."""
    flags = f"--nnodes={nnodes}", "--local-addr=127.0.0.1", "--rdzv-conf=last_call_timeout=60", *flags
    return [
        run(node, ranks, *flags, f"--node-rank={number}", env={"NODE": str(number)}, **options)
        for number in range(count)
    ]


def assert_close(job, other, **choice):
    one, two = (read_weights(open_store(each.url), Choice(**choice), pytest.fail)[0] for each in (job, other))
    torch.testing.assert_close(one, two, rtol=1e-3, atol=1e-4)


def restores(job):
    return [(event["step"], event["source"]) for event in job.events("restored")]
