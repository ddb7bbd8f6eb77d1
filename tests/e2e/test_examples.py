"""The examples, at a small size."""

import difflib
import re
from pathlib import Path

import pytest
import torch

from rig.jobs import OUTLAST, outlast
from rig.servers import ROOT, lacking

EXAMPLES = ROOT / "examples"
SMALL_LM = ["--layers=1", "--context=16", "--batch=2"]
PRELOAD = "--preload=transformers.models.gpt2.modeling_gpt2,torch.distributed.fsdp"


@pytest.fixture
def distilgpt2():
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    except Exception as error:
        lacking(f"distilgpt2 cannot be downloaded: {error}")


def drill(node, script, *arguments, flags):
    job = node.start([*OUTLAST, "drill", *flags, EXAMPLES / script, *arguments]).finish()
    assert job.stdout.endswith("Identical, bit for bit.\n"), job.stdout
    return re.findall(r"^ +\d+ +([a-z-]+) .* s +[\d-]+$", job.stdout, re.M)


def test_the_cnn_passes_a_drill(node):
    if not Path("/usr/share/datasets/fashion-mnist").is_dir():
        lacking("Debian's dataset-fashion-mnist is not installed")
    flags = ["--nnodes=1:2", "--faults=nan,add-node,kill-rank,kill-coordinator"]
    assert len(drill(node, "fashion_mnist.py", "--fraction=0.02", "--epochs=3", flags=flags)) == 4


def test_the_gan_passes_a_drill(node):
    flags = ["--nnodes=1", "--nproc-per-node=2", "--faults=nan,kill-rank,hang"]
    assert len(drill(node, "gan.py", "--steps=90", flags=flags)) == 3


@pytest.mark.soak
@pytest.mark.parametrize(
    ("script", "arguments"),
    [
        ("lightning_classifier.py", []),
        ("accelerate_loop.py", []),
        ("hugging_face.py", ["--layers=1", "--context=16", "--steps=18"]),
        ("trl_lora.py", ["--context=16", "--steps=18"]),
    ],
)
def test_a_frameworks_example_passes_a_drill(node, distilgpt2, script, arguments):
    flags = ["--protect", "--save-every=500", "--nnodes=2", "--faults=nan,kill-rank,kill-node"]
    assert drill(node, script, *arguments, flags=flags) == ["nan", "kill-rank", "add-node", "kill-node"]


@pytest.mark.soak
def test_the_language_model_passes_a_drill_with_lora(node, distilgpt2):
    flags = ["--nnodes=1", "--nproc-per-node=2", "--faults=kill-rank", f"{PRELOAD},peft"]
    assert drill(node, "causal_lm.py", *SMALL_LM, "--lora", "--steps=7", flags=flags) == ["kill-rank"]


@pytest.mark.soak
def test_the_language_model_goes_from_two_ranks_to_three_to_one_and_its_export_loads(node, distilgpt2):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    losses, tuned = [], node.folder / "tuned"
    for ranks, steps in ((2, 1), (3, 2), (1, 3)):
        run = [*OUTLAST, "run", "--metrics-port=0", "--keep-last=1", PRELOAD, f"--nproc-per-node={ranks}"]
        job = node.start([*run, EXAMPLES / "causal_lm.py", *SMALL_LM, f"--steps={steps}", f"--out={tuned}"])
        losses += re.findall(r"step (\d) loss \S+ on (\d) ranks", job.finish().stdout)
    assert losses == [("1", "2"), ("2", "3"), ("3", "1")]

    assert outlast("export", node.folder / "outlast-runs/causal_lm", tuned / "model.safetensors").code == 0
    model, report = AutoModelForCausalLM.from_pretrained(tuned, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    original = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", n_layer=1)
    for ours, theirs in zip(model.parameters(), original.parameters(), strict=True):
        assert 0 < (ours - theirs).abs().max() < 1e-3, "three steps of AdamW away from the pretrained weights"
    tokens = AutoTokenizer.from_pretrained(tuned)("The for statement", return_tensors="pt").input_ids
    assert torch.isfinite(model(tokens, labels=tokens).loss)


def test_the_unchanged_script_passes_a_drill(node):
    flags = ["--nnodes=1", "--nproc-per-node=2", "--faults=kill-rank,kill-rank"]
    assert drill(node, "moving/plain.py", flags=flags) == ["kill-rank"] * 2


@pytest.mark.parametrize(("before", "after"), [("plain", "guarded"), ("guarded", "trained")])
def test_each_diff_in_the_docs_leads_to_a_script_that_learns(node, before, after):
    old, new = ((EXAMPLES / f"moving/{name}.py").read_text().splitlines() for name in (before, after))
    diff = list(difflib.unified_diff(old, new, lineterm="", n=99))[3:]
    assert "\n".join(line.rstrip() for line in diff) in (ROOT / "docs/guides/moving.md").read_text()
    job = node.start(
        [*OUTLAST, "run", "--nproc-per-node=2", "--metrics-port=0", EXAMPLES / f"moving/{after}.py"]
    )
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", job.finish().stdout)]
    assert len(losses) == 10 and losses[-1] < losses[0] / 2
