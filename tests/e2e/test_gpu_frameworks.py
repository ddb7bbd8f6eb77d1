"""What `make gpu-test` checks of Hugging Face, TRL and Lightning under --protect, on two nodes."""

import importlib.util

import pytest

from rig.gpus import environment_of
from rig.jobs import fault
from rig.protected import torchrun_nodes

HF, LIGHTNING = {"script": "hugging_face.py"}, {"script": "lightning_fit.py"}
TWO_NODES = {"devices": 1, "num_nodes": 2}
# What each job adds on a GPU, and what takes its place on the CPU.
JOBS = {
    "hugging_face_fp16": (HF, {"arguments": {"fp16": True}}, {"scaler": True}),
    "hugging_face_fsdp2": (HF, {"arguments": {"fsdp": True, "fsdp_config": {"version": 2}}}, {"fsdp": 2}),
    "trl_lora_bf16": (HF | {"kind": "sft"}, {"arguments": {"bf16": True}}, {}),
    "lightning_fp16": (
        LIGHTNING,
        {"settings": TWO_NODES | {"precision": "16-mixed"}},
        {"settings": TWO_NODES, "scaler": True},
    ),
    "lightning_fsdp2": (LIGHTNING | {"strategy": "fsdp2", "settings": TWO_NODES}, {}, {}),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_protected_job_ends_with_the_bits_that_it_has_under_torchrun(node, device, name):
    if not all(map(importlib.util.find_spec, ("datasets", "lightning", "peft", "trl"))):
        pytest.skip("the extra `examples` is not installed")
    options, on_gpu, on_cpu = JOBS[name]
    options = options | (on_gpu | {"cuda": True} if device == "cuda" else on_cpu)
    environments = [environment_of(device, number) for number in range(2)]
    calm = torchrun_nodes(node, environments=environments, **options)
    faults = [fault("kill", 4, rank=1), fault("nan", 8, rank=1), fault("kill", 12, where="step_end")]
    flags = "--protect", "--nnodes=2", "--local-addr=127.0.0.1", "--max-restarts=6"
    jobs = [
        node.run(*flags, f"--node-rank={number}", ranks=1, env=env, faults=faults, **options)
        for number, env in enumerate(environments)
    ]
    assert len({job.finish().weights for job in (*calm, *jobs)}) == 1
    events = {(each["time"], each["cause"]) for job in jobs for each in job.events("fault")}
    assert [cause for _, cause in sorted(events)] == ["crash", "nan", "crash"]
    if "fsdp2" not in name:
        assert {each["steps_redone"] for job in jobs for each in job.events("recovered")} == {0}
