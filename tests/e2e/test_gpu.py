import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from outlast.storage.checkpoint.layout import ShareLayout, Spec, lay_out
from outlast.storage.checkpoint.slot import new_slot
from outlast.trainer.checkpoint.staging import Staging
from rig.jobs import fault, saved_steps
from rig.trainers import events, make_trainer

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]


def net():
    return nn.Linear(4, 4).cuda()


@pytest.mark.parametrize("ranks", [1, 2])
def test_faults_change_no_bit_with_overlapped_snapshots(node, undisturbed, ranks):
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"NCCL needs {ranks} devices")
    faults = [fault("kill", 14, rank=ranks - 1), fault("nan", 22), fault("fill_device", 33)]
    large = {"cuda": True, "ballast": 9 * 2**20}
    job = node.run(ranks=ranks, workers=1, faults=faults, **large).finish()
    assert job.faults == ["crash", "nan", "oom"]
    assert saved_steps(job.url) == [20, 30, 40]
    assert job.weights == undisturbed(**large).weights


def test_a_micro_batch_that_does_not_fit_the_device_is_split(tmp_path):
    bytes_per_sample = torch.cuda.mem_get_info()[0] // 6

    def loss(model, batch):
        torch.empty(len(batch[0]) * bytes_per_sample, dtype=torch.uint8, device="cuda")
        torch.cuda.empty_cache()  # Or cuBLAS would take its workspace out of that block.
        return F.mse_loss(model(batch[0]), batch[1])

    (trainer := make_trainer(tmp_path, net=net, loss=loss, data={"micro_size": 8})).fit(5)
    torch.cuda.empty_cache()
    assert [event["cause"] for event in events(trainer, "fault")] == ["oom", "oom"]
    assert [event["micro_size"] for event in events(trainer, "split")] == [4]


def test_an_overflow_lowers_the_loss_scale_and_is_no_fault(tmp_path):
    def loss(model, batch):
        output = model(batch[0])
        assert output.dtype is torch.float16
        return 1000 * F.mse_loss(output, batch[1])

    (trainer := make_trainer(tmp_path, net=net, loss=loss, precision="fp16")).fit(10)
    assert trainer._computation.precision.scale < 2**16 and not events(trainer, "fault")
    assert all(parameter.isfinite().all() for parameter in trainer.model.parameters())


def test_a_snapshot_is_pinned_and_does_not_wait_for_the_next_steps_kernels():
    tensor, share = torch.arange(2**22, device="cuda"), ShareLayout()
    lay_out(share, {"t": Spec("I64", 8, (2**22,))}, {}, rank=0, world_size=1)
    staging = Staging(slot := new_slot(), tensor.device)
    staging.grow(share.size)
    assert torch.frombuffer(staging.memory, dtype=torch.uint8).is_pinned()

    beside_training = staging.beside_training()
    torch.cuda._sleep(10**10)  # Some seconds of work on the training stream.
    with beside_training:
        staging.fill(share, {"t": tensor})
    assert not torch.cuda.current_stream().query()
    for start, cut in share.cuts:
        piece = tensor[cut.offset[0] :][: cut.shape[0]]
        assert os.pread(slot, cut.size, start) == piece.cpu().numpy().tobytes()
