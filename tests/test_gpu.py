import pytest
import torch

from rig.jobs import fault

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]


@pytest.mark.parametrize("ranks", [1, 2])
def test_faults_change_no_bit_on_cuda(node, undisturbed, ranks):
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"NCCL needs {ranks} devices")
    faults = [fault("kill", 14, rank=ranks - 1), fault("nan", 22), fault("fill_device", 33)]
    job = node.run(ranks=ranks, cuda=True, workers=1, faults=faults).finish()
    assert job.faults == ["crash", "nan", "oom"]
    assert job.weights == undisturbed(cuda=True).weights
