"""The marks and the nodes of the tests that `make gpu-test` runs, and of their rehearsals on the CPU."""

import pytest
import torch

_HAS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
DEVICES = [
    pytest.param("cuda", marks=[pytest.mark.gpu, _HAS_GPU]),
    pytest.param("cpu", marks=[pytest.mark.rehearsal, pytest.mark.soak]),
]


def needs_gpu(test):
    return pytest.mark.gpu(_HAS_GPU(test))


def environment_of(device, node_number):
    """For an agent with one rank."""
    if device != "cuda":
        return {"STAND_IN_NCCL": "error"}
    count = torch.cuda.device_count()
    # NCCL lets ranks share a GPU if it takes them for different hosts.
    shared = {"NCCL_HOSTID": f"node-{node_number}", "NCCL_NET": "Socket"} if count < 3 else {}
    return shared | {
        "CUDA_VISIBLE_DEVICES": str(node_number % count),
        "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "10",
    }
