"""What Outlast reads from the optimizers of a script that has no Trainer or Guard."""

import copy
import gc
import importlib.util
import math
import os
import pickle
import sys
import weakref

import pytest
import torch
from torch.optim import SGD, Adam
from torch.optim.optimizer import register_optimizer_step_post_hook

from outlast.daemon.settings import Command
from outlast.daemon.workers import forkserver, optimizers
from outlast.daemon.workers.after_import import after_import
from outlast.daemon.workers.optimizer_probe import Probed, probe
from outlast.ops.ipc.rank_progress import Phase, RankProgress, ScriptState


@pytest.fixture
def watched():
    progress = RankProgress()
    watcher = optimizers.ScriptWatcher(progress)
    with register_optimizer_step_post_hook(watcher.on_step):
        yield progress, watcher


def new(kind=Adam, **options):
    return kind([torch.nn.Parameter(torch.ones(3))], lr=0.1, **options)


def weight_of(optimizer):
    return optimizer.param_groups[0]["params"][0]


def step(optimizer, times=1, gradient=1.0):
    for _ in range(times):
        weight_of(optimizer).grad = torch.full((3,), gradient)
        optimizer.step()
    return optimizer


def state_after(steps):
    state = step(new()).state_dict()
    state["state"][0]["step"] = torch.tensor(float(steps))
    return state


@pytest.fixture
def restored_state():
    """List it before `watched`, which would count its step."""
    return state_after(30)


@pytest.mark.parametrize("steps_before_loading", [0, 1, 50])
def test_a_restored_count_gives_the_true_step(restored_state, watched, steps_before_loading):
    optimizer = step(new(), steps_before_loading)
    optimizer.load_state_dict(restored_state)
    step(optimizer, 10)
    assert watched[0].script == ScriptState(40)
    assert watched[0].step == steps_before_loading + 11, "crash loops are judged by the steps since the start"


def test_optimizers_in_one_iteration_count_once_and_those_in_turn_add_up(watched):
    progress, generator, critic = watched[0], new(SGD), new()
    for _ in range(30):
        step(generator)
        step(critic, 5)
    assert progress.script.step == 30
    second = step(new(), 25)
    assert progress.script.step == 55
    del second
    gc.collect()
    step(new(SGD), 2)
    assert progress.script.step == 57


def test_clearing_the_state_does_not_set_the_step_back(watched):
    optimizer = step(new(), 9)
    optimizer.state.clear()
    step(optimizer)
    watched[1].probe_all()
    assert watched[0].script.step == 10


def test_nan_is_shown_until_it_is_gone(watched, monkeypatch):
    monkeypatch.setattr(optimizers, "_PAUSE_IN_PROBES", 0)
    counted, other = new(), new(SGD)
    for number in range(1, 8):
        step(counted)
        step(other, gradient=math.nan if number == 4 else 1.0)
    assert watched[0].script == ScriptState(7, nan_step=4)
    weight_of(other).data.zero_()
    step(other)
    assert watched[0].script == ScriptState(7)


@pytest.mark.parametrize("ending", ["exit", "freed", "collected"])
def test_nan_after_the_last_probe_is_found_and_no_weight_is_kept_alive(watched, monkeypatch, ending):
    monkeypatch.setattr(optimizers, "_PAUSE_IN_PROBES", 1e12)
    (progress, watcher), optimizer = watched, step(step(new(), 4), gradient=math.nan)
    weight = weakref.ref(weight_of(optimizer))
    assert progress.script == ScriptState(5)
    if ending == "exit":
        watcher.probe_all()
    else:
        weight().owner = optimizer if ending == "collected" else None
        del optimizer
        gc.collect()
        assert weight() is None
    assert progress.script == ScriptState(5, nan_step=5)


def test_a_new_model_after_one_that_went_nan_is_clean(watched):
    step(new(), gradient=math.nan)
    gc.collect()
    assert watched[0].script.nan_step == 1
    step(new())
    assert watched[0].script == ScriptState(2)


def test_a_gpu_is_probed_at_every_tenth_step_at_most(watched, monkeypatch):
    probed_after, progress = [], watched[0]
    monkeypatch.setattr(optimizers, "_PAUSE_IN_PROBES", 0)
    monkeypatch.setattr(
        optimizers, "probe", lambda *_: probed_after.append(progress.script.step) or Probed(False, 0, True)
    )
    step(new(), 30)
    assert probed_after == [0, 9, 19, 29]


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_under_a_scaler_and_a_mask_are_no_alarm(watched, monkeypatch, fused):
    monkeypatch.setattr(optimizers, "_PAUSE_IN_PROBES", 0)
    optimizer, scaler = new(fused=fused), torch.amp.GradScaler("cpu")
    optimizer.add_param_group({"params": [torch.nn.Parameter(torch.tensor([-math.inf, math.inf]))]})
    for factor in (1, math.inf, math.nan, 1):
        optimizer.zero_grad()
        scaler.scale(weight_of(optimizer).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        assert watched[0].script.step and not watched[0].script.nan_step


def test_a_trainers_optimizer_is_left_alone(watched):
    watched[0].show(Phase.UPDATING, 7)
    step(new(), gradient=math.nan)
    assert (watched[0].script, watched[0].step) == (ScriptState(), 7)


def test_an_optimizer_that_pickles_its_hooks_needs_no_outlast(watched):
    class Whole(SGD):
        def __getstate__(self):
            return vars(self)

    optimizer = step(new(Whole))
    assert b"outlast" not in pickle.dumps(vars(optimizer))
    assert weight_of(step(copy.deepcopy(optimizer))).tolist() == pytest.approx([0.8] * 3)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "form",
    [
        torch.Tensor.bfloat16,
        torch.Tensor.t,
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        lambda tensor: torch.complex(torch.ones(2, 2), tensor).conj(),
    ],
)
def test_nan_is_found_in_any_layout_beside_tensors_that_cannot_be_read(form):
    freed = torch.ones(2**20)
    freed.untyped_storage().resize_(0)
    others = [torch.ones(0), torch.ones(2, device="meta"), torch.ones(2).to(torch.float8_e5m2), freed]
    for value in (math.inf, math.nan):
        weights = [*others, form(torch.tensor([[1, value], [-math.inf, 0]])), torch.arange(3)]
        assert probe([{"params": weights}], {}).has_nan == math.isnan(value)


def test_a_call_waits_for_the_import_and_not_for_a_search(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("value = 7")
    monkeypatch.syspath_prepend(tmp_path)
    seen, finders = [], list(sys.meta_path)
    after_import("imported_late", lambda module: seen.append(module.value))
    assert importlib.util.find_spec("imported_late") and seen == []
    module = importlib.import_module("imported_late")
    assert (seen, sys.meta_path) == ([7], finders) and module.__loader__.get_source("imported_late")


@pytest.mark.parametrize("own", [None, "0", ""])
def test_preloading_leaves_the_users_nvml_setting(monkeypatch, own):
    name = "PYTORCH_NVML_BASED_CUDA_CHECK"
    monkeypatch.delenv(name, raising=False) if own is None else monkeypatch.setenv(name, own)
    assert not forkserver._preload(forkserver.Setup(Command("script", "a.py", ()), [], "")).error
    assert os.environ.get(name) == own
