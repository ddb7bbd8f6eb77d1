"""The code for GPUs, with stubs in the place of CUDA."""

import os
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

from outlast.cli.checks import transport
from outlast.daemon.settings import Command, Pool
from outlast.daemon.workers.launcher import _server_environment
from outlast.ops.errors import DeviceLost
from outlast.ops.ipc.agent_channel import GPUS_VARIABLE
from outlast.ops.ipc.messages import Plan, Position
from outlast.storage.checkpoint.slot import new_slot
from outlast.trainer import Loss, init
from outlast.trainer.checkpoint import frozen
from outlast.trainer.checkpoint.staging import Staging
from outlast.trainer.common import devices
from outlast.trainer.distributed import nccl
from outlast.trainer.runtime.startup import require_gpus
from rig.trainers import mean_square


class OnDevice(torch.Tensor):
    """Stands for a tensor on a GPU. Like one, it comes out of a checkpoint as a plain tensor."""


@pytest.fixture(autouse=True)
def no_nccl_variables():
    with mock.patch.dict(os.environ, {k: v for k, v in os.environ.items() if "NCCL_" not in k}, clear=True):
        yield


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(
        devices, "accelerator_of", lambda each: "cuda" if isinstance(each, OnDevice) else None
    )
    monkeypatch.setattr(devices, "moved_to", lambda each, _kind: each.as_subclass(OnDevice))


def test_custom_state_comes_back_on_its_device_even_if_the_script_makes_it_late(make, accelerator):
    def train(steps):
        state = {"early": torch.zeros(2).as_subclass(OnDevice), "on the host": torch.zeros(2)}
        trainer = make(state={"state": state})
        if steps:
            made = torch.ones(2).as_subclass(OnDevice)
            trainer.after_update(lambda _: state.update(early=state["early"] + 1, late=made))
        trainer.fit(5)
        return {name: (type(each), each.tolist()) for name, each in state.items()}

    expected = {
        "early": (OnDevice, [5, 5]),
        "on the host": (torch.Tensor, [0, 0]),
        "late": (OnDevice, [1, 1]),
    }
    assert train(steps=5) == train(steps=0) == expected


def test_a_frozen_weight_is_copied_to_the_host_only_after_a_change(accelerator, monkeypatch):
    weight, hashes, copies = torch.randn(37, 28).as_subclass(OnDevice), frozen.FrozenHashes(), []
    hash_of = frozen.hash_of
    monkeypatch.setattr(frozen, "hash_of", lambda each: (copies.append(each is weight), hash_of(each))[1])
    changes = [lambda: weight.add_(1), weight.data.neg_, lambda: weight.data.copy_(weight.flip(0))]
    for number, change in enumerate([lambda: None, *changes], 1):
        change()
        assert hashes.of("weight", weight) == hashes.of("weight", weight) == hash_of(weight)
        assert sum(copies) == number


def test_a_loss_that_reuses_its_output_is_read_as_it_was(make):
    """So does a model compiled with mode="reduce-overhead"."""
    output = torch.zeros(())

    class IntoOutput(torch.autograd.Function):
        forward = staticmethod(lambda _, value: output.copy_(value).detach())
        backward = staticmethod(lambda _, gradient: gradient)

    def reusing(model, batch):
        value = IntoOutput.apply(mean_square(model, batch))
        return Loss(value, metrics={"again": value})

    expected = [step.loss for step in make(url="plain").steps(3)]
    steps = list(make(loss=reusing).steps(3))
    assert [step.loss for step in steps] == [step.metrics["again"] for step in steps] == expected


def test_no_thread_touches_the_first_gpu_to_pin_or_unpin(monkeypatch):
    current, calls = threading.local(), []

    def call(name):
        return lambda *_: calls.append((name, getattr(current, "index", 0))) or 0

    monkeypatch.setattr(torch.cuda, "Stream", lambda device, **_: SimpleNamespace(device=device))
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: setattr(current, "index", device.index))
    runtime = SimpleNamespace(cudaHostRegister=call("pin"), cudaHostUnregister=call("unpin"))
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    staging = Staging(new_slot(), torch.device("cuda", 3))
    for size in (4096, 8192):
        (thread := threading.Thread(target=staging.grow, args=[size])).start()
        thread.join()
    assert calls == [("pin", 3), ("unpin", 3), ("pin", 3)]


def test_each_group_is_made_in_an_environment_that_spares_the_survivors(make, monkeypatch):
    seen = {}

    class Recorder:
        Options = staticmethod(lambda: SimpleNamespace(config=SimpleNamespace()))

        def __init__(self, *arguments):
            seen.update(os.environ, blocking=arguments[-1].config.blocking)

    monkeypatch.setattr(nccl, "process_group_class", lambda _: Recorder)
    monkeypatch.setattr(nccl, "_WARM_UP_BYTES", ())
    init()
    make(exact=False, net=lambda: nn.Linear(4, 4))
    assert "NCCL_NVLS_ENABLE" not in os.environ
    make()
    plan = Plan(run_id="", term=1, generation=1, world_size=2, position=Position(0, 0, 0), action="train")
    nccl.Nccl(None, plan, torch.device("cpu"))
    names = ("DUMP_ON_TIMEOUT", "ENABLE_MONITORING", "ASYNC_ERROR_HANDLING")
    assert {seen[f"TORCH_NCCL_{name}"] for name in names} | {seen["NCCL_NVLS_ENABLE"]} == {"0"}
    assert seen["blocking"] == 0 and "TORCH_NCCL_ASYNC_ERROR_HANDLING" not in os.environ


@pytest.mark.parametrize(("local_addr", "expected"), [("10.0.0.7", "=eth1"), (None, None)])
def test_nccl_is_given_the_interface_that_the_user_has_named(local_addr, expected):
    settings = SimpleNamespace(ranks=1, pool=Pool(local_addr=local_addr), command=Command("script", "", ()))
    environment = _server_environment(settings, "eth1")
    assert environment.get("NCCL_SOCKET_IFNAME") == expected
    assert environment["TORCH_NCCL_ENABLE_MONITORING"] == "0"


@pytest.mark.parametrize(
    ("driver", "libraries", "verdict", "words"),
    [
        (None, ["libibverbs.so.1"], "ok", "TCP"),
        ("mlx5_core", ["libibverbs.so.1"], "ok", "InfiniBand or RoCE between nodes, on adapter_0"),
        ("mlx5_core", [], "warning", "libibverbs is missing"),
        ("efa", ["libibverbs.so.1"], "warning", "no plug-in for EFA"),
        ("efa", ["libnccl-net.so"], "ok", "the plug-in libnccl-net.so"),
    ],
)
def test_doctor_names_the_transport(tmp_path, monkeypatch, driver, libraries, verdict, words):
    (port := tmp_path / "adapter_0/ports/1").mkdir(parents=True)
    (port / "state").write_text("4: ACTIVE" if driver else "1: DOWN")
    (tmp_path / "adapter_0/device").mkdir()
    (tmp_path / "adapter_0/device/driver").symlink_to(f"/drivers/{driver}")
    monkeypatch.setattr(transport, "_ADAPTERS", tmp_path)
    monkeypatch.setattr(transport, "_loads", libraries.__contains__)
    finding = transport.nccl_transport()
    assert finding.verdict == verdict and words in finding.found


def test_a_gpu_that_is_listed_but_cannot_start_counts_as_lost(monkeypatch):
    monkeypatch.setenv(GPUS_VARIABLE, "1")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(DeviceLost, match="torch sees 0, and saw 1"):
        require_gpus()
