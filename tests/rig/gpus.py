"""The marks of the tests that `make gpu-test` runs, and of their rehearsals on the CPU."""

import pytest
import torch

_HAS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
DEVICES = [
    pytest.param("cuda", marks=[pytest.mark.gpu, _HAS_GPU]),
    pytest.param("cpu", marks=[pytest.mark.rehearsal, pytest.mark.soak]),
]


def needs_gpu(test):
    return pytest.mark.gpu(_HAS_GPU(test))
