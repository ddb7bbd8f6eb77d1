"""What `make gpu-test` checks on one rank."""

import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from outlast.storage.checkpoint.layout import ShareLayout, Spec, lay_out
from outlast.storage.checkpoint.slot import new_slot
from outlast.trainer import Ema
from outlast.trainer.checkpoint.staging import Staging
from rig.gpus import needs_gpu
from rig.jobs import fault, saved_steps
from rig.trainers import events, make_trainer


def net(device="cuda"):
    return nn.Linear(4, 4).to(device)


def test_faults_change_no_bit_with_overlapped_snapshots(node, undisturbed, device):
    out_of_memory = "fill_device" if device == "cuda" else "allocate"
    faults = [fault("kill", 14), fault("nan", 22), fault(out_of_memory, 33)]
    faults += [fault("device_assert", 36)] * (device == "cuda")
    large = {"cuda": device == "cuda", "ballast": 9 * 2**20}
    job = node.run(ranks=1, workers=1, faults=faults, **large).finish()
    assert job.faults == ["crash", "nan", "oom", "crash"][: len(faults)]
    assert saved_steps(job.url) == [20, 30, 40]
    assert job.weights == undisturbed(**large).weights


def test_bf16_an_ema_and_custom_state_resume_with_the_same_bits(tmp_path, device):
    def train(url, steps):
        ema, state = Ema(0.9), {}
        trainer = make_trainer(
            tmp_path, url=url, net=lambda: net(device), precision="bf16", ema=ema, state={"s": state}
        )
        trainer.after_update(lambda _: state.update(sum=state.get("sum", 0) + trainer.model.weight))
        trainer.fit(steps)
        return [*trainer.model.parameters(), *ema._averages.values(), state["sum"]]

    train("resumed", 6)
    torch.testing.assert_close(train("resumed", 12), train("calm", 12), rtol=0, atol=0)


def test_cuda_graphs_change_no_loss(tmp_path, device):
    how = {"mode": "reduce-overhead"} if device == "cuda" else {"backend": "aot_eager"}
    compiled = torch.compile(lambda model, x, y: F.mse_loss(model(x), y), **how)
    options = {"net": lambda: net(device), "data": {"micro_size": 4, "drop_last": True}}
    expected = [step.loss for step in make_trainer(tmp_path, url="eager", **options).steps(8)]
    trainer = make_trainer(tmp_path, loss=lambda model, batch: compiled(model, *batch[:2]), **options)
    assert [step.loss for step in trainer.steps(8)] == pytest.approx(expected, rel=1e-3)


@needs_gpu
def test_a_run_moves_from_a_gpu_to_the_cpu_and_back(node, undisturbed):
    for steps, cuda in ((10, True), (20, False), (30, True)):
        job = node.run(ranks=1, steps=steps, cuda=cuda, smooth=True).finish()
    assert [step["number"] for step in job.said("step")] == list(range(21, 31))
    calm = undisturbed(steps=30, cuda=True, smooth=True)
    assert job.said("end")[0]["head"] == pytest.approx(calm.said("end")[0]["head"], abs=1e-4)


@needs_gpu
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


@needs_gpu
def test_an_overflow_lowers_the_loss_scale_and_is_no_fault(tmp_path):
    def loss(model, batch):
        output = model(batch[0])
        assert output.dtype is torch.float16
        return 1000 * F.mse_loss(output, batch[1])

    (trainer := make_trainer(tmp_path, net=net, loss=loss, precision="fp16")).fit(10)
    assert trainer._computation.precision.scale < 2**16 and not events(trainer, "fault")
    assert all(parameter.isfinite().all() for parameter in trainer.model.parameters())


@needs_gpu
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
