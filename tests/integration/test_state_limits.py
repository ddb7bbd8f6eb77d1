"""Odd state beside other features, and what is refused or warned of."""

import collections
import copy
import datetime
import decimal
import fractions
import os
import pathlib
import threading

import numpy as np
import pytest
import safetensors.torch
import torch
from scripts.odd_parts import Layer, build, loss_of, matrices, samples, vectors
from torch import nn
from torch.optim import SGD, Adam, AdamW, Muon
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau, StepLR

from outlast.ops import OutlastError
from outlast.storage.checkpoint import codec
from outlast.trainer import Batches, Ema, Guard, Schedule, Trainer, Validation, init
from outlast.trainer.common.tensors import have_same_bits
from outlast.trainer.data.batches import micro_size_for
from rig.jobs import listed, outlast

pytestmark = [pytest.mark.usefixtures("make"), pytest.mark.filterwarnings("ignore::UserWarning")]


def trainer_of(url, model, optimizer=None, micro_size=4, **options):
    init(seed=0)
    optimizer = optimizer or SGD(model.parameters(), 0.05)
    data = Batches(samples()[:24], 8, micro_size)
    return Trainer(model, optimizer, loss_of, data, run_url=url, **options)


def model_of(*layers):
    return build(layers, "adagrad", "none")[0]


def assert_same_weights(one, other):
    torch.testing.assert_close(list(one.parameters()), list(other.parameters()), rtol=0, atol=0)


def warnings_of(url):
    return [event["message"] for event in listed("events", url) if event["kind"] == "warning"]


class Tagged(torch.Tensor):
    pass


TENSORS = {
    "csc": lambda: torch.eye(4).to_sparse_csc(),
    "bsr": lambda: torch.eye(4).to_sparse_bsr((2, 2)),
    "hybrid": lambda: torch.rand(3, 2, dtype=torch.cfloat).to_sparse(1),
    "no entries": lambda: torch.zeros(3).to_sparse(),
    "quantized": lambda: torch.quantize_per_tensor(torch.rand(3), 0.1, 2, torch.qint8),
    "by channel": lambda: torch.quantize_per_channel(
        torch.rand(2, 3), torch.tensor([0.1, 0.2]), torch.tensor([0, 1]), 0, torch.quint8
    ),
    "jagged": lambda: torch.nested.nested_tensor([torch.rand(2, 3), torch.rand(1, 3)], layout=torch.jagged),
    "nested": lambda: torch.nested.nested_tensor([torch.rand(2), torch.rand(1)]),
    "gaps": lambda: torch.rand(4, 6, dtype=torch.cfloat)[::2, 1::2].conj(),
    "expanded": lambda: torch.rand(3, 1).expand(3, 10**12),
    "channels last": lambda: torch.rand(2, 3, 2, 2).contiguous(memory_format=torch.channels_last),
    "half complex": lambda: torch.rand(3, dtype=torch.cfloat).to(torch.complex32),
    "scales": lambda: torch.rand(3).to(torch.float8_e8m0fnu),
    "subclass": lambda: torch.rand(3).as_subclass(Tagged),
}


@pytest.mark.parametrize("kind", TENSORS)
def test_a_tensor_of_any_form_comes_back_as_it_was(kind):
    tensor = TENSORS[kind]()
    back = codec.unpack(codec.pack([tensor]))[0]
    assert have_same_bits(back, tensor)
    if tensor.layout is torch.strided and not tensor.is_nested:
        assert (back.stride(), back.is_conj()) == (tensor.stride(), tensor.is_conj())


def test_further_plain_values_come_back_as_they_were():
    values = [1j, range(1, 9, 2), slice(2), bytearray(b"a"), fractions.Fraction(1, 3), decimal.Decimal("0.1")]
    values.append(pathlib.Path("a/b"))
    assert repr(codec.unpack(codec.pack(values))) == repr(values)


def test_dates_names_of_files_and_odd_arrays_are_resumed(tmp_path):
    name, day = os.fsdecode(b"caf\xe9.png"), datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC)
    values = [{name: torch.ones(1)}, day, day.date(), datetime.timedelta(1, 2, 3), torch.channels_last]
    values += [np.array([["cat"], ["lynx"]]), np.str_("cat"), np.datetime64("2020-01"), np.ones(2, ">f4")]
    values += [np.ma.array([1, 2], mask=[False, True]), np.eye(2).view(np.matrix), np.array([], "S2")]
    saved, resumed = Late(), Late()
    saved.value = values
    for late in (saved, resumed):
        collections.deque(Guard({"late": late}, run_url=tmp_path).steps(1))
    assert repr(resumed.value) == repr(values)
    with pytest.raises(OutlastError, match="cannot save wide: it is a numpy array of float128"):
        codec.encode({"wide": np.ones(1, np.longdouble)})


def test_a_sparse_tensor_that_points_outside_itself_is_not_loaded(tmp_path):
    def model_with(index):
        model = nn.Linear(4, 1)
        model.register_buffer(
            "edges", torch.sparse_coo_tensor([[index]], [1.0], (4,), check_invariants=False)
        )
        return model

    trainer_of(tmp_path, model_with(9)).fit(1)
    with pytest.raises(RuntimeError, match="inconsistent with indices"):
        trainer_of(tmp_path, model_with(1)).fit(2)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_parameter_trains_and_resumes(tmp_path, layout):
    class SparseWeight(Layer):
        def build(self):
            self.edges = nn.Parameter(torch.rand(4, 4).tril().to_sparse(layout=layout))

        def bend(self, x):
            return torch.sparse.mm(self.edges, x.t()).t()

    def run(url, steps):
        torch.manual_seed(1)
        trainer_of(tmp_path / url, model := SparseWeight(), clip_norm=1).fit(steps)
        return model.edges.to_dense()

    early = run("parts", 2)
    assert torch.equal(run("parts", 4), whole := run("whole", 4)) and not torch.equal(early, whole)


def test_odd_buffers_are_averaged_validated_and_exported(tmp_path):
    def run(url, steps, *layers):
        model = model_of("LateBuffer", "GrowingBuffer", "Strides", "LazyFlags", "Attributes", *layers)
        validation = Validation(Batches(samples()[:8], 4), every=2)
        (trainer := trainer_of(tmp_path / url, model, ema=Ema(0.5), validation=validation)).fit(steps)
        return trainer

    run("parts", 2)
    resumed, whole = run("parts", 4), run("whole", 4)
    assert resumed.last_validation == whole.last_validation and whole.model[5].calls == 4
    assert outlast("export", tmp_path / "whole", tmp_path / "w.safetensors").code == 0
    assert torch.equal(safetensors.torch.load_file(tmp_path / "w.safetensors")["3.row"], whole.model[3].row)

    edges = run("sparse", 1, "Sparse").model[6].edges
    refused = outlast("export", tmp_path / "sparse", tmp_path / "w.safetensors")
    assert "cannot hold 6.edges" in refused.err and "Export to a .pt file" in refused.err
    assert outlast("export", tmp_path / "sparse", tmp_path / "w.pt").code == 0
    assert have_same_bits(torch.load(tmp_path / "w.pt")["6.edges"], edges)


def test_each_micro_batch_starts_from_the_same_attributes_unless_the_module_saves_its_own(tmp_path):
    trainer_of(tmp_path, model := model_of("Attributes", "ExtraState"), micro_size=2).fit(3)
    assert (model[1].calls, model[2].steps) == (3, 12)
    assert model[1].alias is model[1].sums


def test_a_module_in_the_state_is_not_changed_by_a_failed_attempt(tmp_path):
    def run(url, factors):
        init(seed=0)
        model, norm = nn.Linear(4, 4), nn.BatchNorm1d(4, affine=False)

        def loss(model, x):
            return norm(model(x))[0].sum() * (factors.pop() if factors else 1)

        options = {"state": {"norm": norm}, "run_url": tmp_path / url}
        Trainer(model, SGD(model.parameters(), 0.1), loss, Batches(samples(), 8, 4), **options).fit(3)
        return norm.state_dict()

    torch.testing.assert_close(run("nan", [torch.nan, 1, 1]), run("calm", []), rtol=0, atol=0)
    assert listed("status", tmp_path / "nan")[0]["faults"] == {"nan": 1}


def test_a_second_loop_goes_on_with_buffers_that_appeared_and_groups_that_the_script_adds(tmp_path):
    def run(url, crash_at=None):
        model = model_of("LateBuffer", "GrowingBuffer")
        optimizer = Adam(model[1:].parameters(), 0.02)
        trainer = trainer_of(tmp_path / url, model, optimizer, save_every=2)
        trainer.fit(3)
        optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.1})
        for step in trainer.steps(8):
            if step.number == crash_at:
                raise KeyError
            if step.number == 4 and crash_at and not step.replayed:
                model[0].bias.data.fill_(torch.nan)
        return model

    with pytest.raises(KeyError):
        run("crashed", crash_at=7)
    assert listed("status", tmp_path / "crashed")[0]["faults"]["nan"] == 1
    assert_same_weights(run("crashed"), run("calm"))


def test_a_guard_saves_a_parameter_that_only_its_optimizer_has(tmp_path):
    def run(steps):
        init(seed=0)
        temperature = torch.zeros((), requires_grad=True)
        for _ in Guard({"optimizer": (optimizer := SGD([temperature], 1))}, run_url=tmp_path).steps(steps):
            temperature.grad = torch.ones(())
            optimizer.step()
        return temperature.item()

    assert (run(2), run(5)) == (-2, -5)


def test_each_scheduler_of_a_list_keeps_its_own_pace_and_a_changed_one_takes_effect(tmp_path, monkeypatch):
    def rates(steps, gamma=0.5):
        model = model_of()
        muon, adam = Muon(matrices(model), 1e-2), AdamW(vectors(model), 1e-3)
        schedulers = [ExponentialLR(muon, gamma), Schedule(StepLR(adam, 1, 0.1), "epoch")]
        return [
            step.lr for step in trainer_of(tmp_path, model, [muon, adam], scheduler=schedulers).steps(steps)
        ]

    assert rates(2) + rates(4) == [(0.01, 0.001), (0.005, 0.001), (0.0025, 0.001), (0.00125, 0.0001)]
    with pytest.raises(OutlastError, match=r"0\.gamma of the scheduler: was 0\.5, now 0\.1"):
        rates(5, gamma=0.1)
    monkeypatch.setenv("OUTLAST_ACCEPT_CHANGES", "1")
    assert rates(5, gamma=0.1) == [pytest.approx((1e-6, 1e-4))]


def test_a_list_of_one_optimizer_and_one_scheduler_resumes_a_run_without_lists(tmp_path):
    def run(steps, form):
        optimizer = Adam((model := model_of()).parameters())
        trainer = trainer_of(tmp_path, model, form(optimizer), scheduler=form(StepLR(optimizer, 1)))
        return [step.number for step in trainer.steps(steps)]

    assert (run(1, lambda each: each), run(2, lambda each: [each])) == ([1], [2])


class Late:
    def __init__(self):
        self.value = None

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, saved):
        self.value = saved["value"]


REFUSED = {
    "submodule": (lambda model, *_: model.add_module("head", nn.Linear(1, 1)), "model.head was added"),
    "parameter": (
        lambda _, optimizer, __: optimizer.add_param_group({"params": nn.Parameter(torch.ones(7))}),
        r"shape \[7\] was added to group 1 of optimizer",
    ),
    "function": (
        lambda *each: setattr(each[2], "value", lambda: 0),
        "late/value: it is a function that was not",
    ),
    "object": (
        lambda *each: setattr(each[2], "value", Late()),
        "late/value: it is a Late that was not there",
    ),
    "lock": (lambda *each: setattr(each[2], "value", threading.Lock()), "late/value: it is a lock"),
}


@pytest.mark.parametrize("guard", [False, True], ids=["Trainer", "Guard"])
@pytest.mark.parametrize("kind", REFUSED)
def test_what_a_restart_would_lack_is_refused_at_the_first_step_that_has_it(tmp_path, kind, guard):
    (change, message), model, late, steps = REFUSED[kind], nn.Linear(4, 1), Late(), []
    optimizer = SGD(model.parameters(), 0.1)

    def after(step):
        steps.append(step)
        if step == 3:
            change(model, optimizer, late)

    with pytest.raises(OutlastError, match=message):
        if guard:
            state = {"model": model, "optimizer": optimizer, "late": late}
            collections.deque(map(after, Guard(state, run_url=tmp_path).steps(9)))
        else:
            (trainer := trainer_of(tmp_path, model, optimizer, state={"late": late})).after_update(after)
            trainer.fit(9)
    assert steps == [1, 2, 3]


def test_wrong_lists_and_settings_are_refused(tmp_path):
    optimizer = SGD((model := nn.Linear(4, 1)).parameters())
    scheduler, data = StepLR(optimizer, 1), Batches(samples(), 8)
    for given, schedulers, message in (
        ([], None, "must name at least one"),
        ([optimizer, optimizer], None, "each only once"),
        ([optimizer, scheduler], None, "got StepLR"),
        ([optimizer, torch.optim.LBFGS(model.parameters())], None, "cannot use LBFGS.\nUse a Guard"),
        (optimizer, [scheduler, scheduler], "in the list twice"),
        (optimizer, [scheduler, ReduceLROnPlateau(optimizer)], "needs validation="),
    ):
        with pytest.raises(OutlastError, match=message):
            Trainer(model, given, loss_of, data, scheduler=schedulers, run_url=tmp_path)
    with pytest.raises(OutlastError, match=r"keep .* cannot be None"):
        Validation(data, best="loss", keep=None)


def test_flags_that_stand_for_a_helper_or_a_hook_are_left_alone(tmp_path):
    class Helped(Layer):
        def build(self):
            self.is_built = False

        def bend(self, x):
            if not self.is_built:
                self.is_built, self.noise = True, torch.distributions.Normal(0, 1)
            return x + self.noise.sample()

    class Hooked(Layer):
        def build(self):
            self.inner = nn.Identity()

        def bend(self, x):
            if not getattr(self, "is_hooked", False):
                self.is_hooked = True
                self.inner.register_forward_hook(lambda _, __, output: output * 2)
            return self.inner(x)

    def run(url, steps):
        torch.manual_seed(1)
        trainer_of(tmp_path / url, model := nn.Sequential(Helped(), Hooked(), nn.Linear(4, 1))).fit(steps)
        assert model[1].inner(1) == 2
        return model

    run("parts", 2)
    assert_same_weights(run("parts", 4), run("whole", 4))
    (warning,) = warnings_of(tmp_path / "whole")
    assert warning.startswith("0.is_built changes during training and is not saved, because 0.noise")


@pytest.mark.parametrize("queue", [[0] * 1023, [0] * 2000, collections.deque([0] * 2000, 2000)], ids=len)
def test_a_container_too_long_to_follow_is_warned_of_once_it_changes(tmp_path, queue):
    class Queued(Layer):
        def build(self):
            self.queue, self.table = queue, list(range(2000))

        def bend(self, x):
            self.queue.append(x.mean().item())
            return x

    trainer_of(tmp_path, Queued(), micro_size=8).fit(4)
    (warning,) = warnings_of(tmp_path)
    assert warning.startswith("queue changes during training and is not saved, because it has over 1024")


def test_a_tensor_too_large_to_copy_may_be_read_but_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr("outlast.trainer.state.watchers.MAX_COPIED_BYTES", 100)
    model = model_of("NonPersistent")
    constant = copy.deepcopy(model)
    constant[1].bend = lambda x: x + constant[1].wide[:4]
    trainer_of(tmp_path / "read", constant).fit(2)
    with pytest.raises(OutlastError, match=r"1\.wide was changed in place(.|\n)*persistent buffer"):
        trainer_of(tmp_path / "written", model).fit(2)


def test_the_advised_micro_size_shares_a_batch_out_and_suits_a_stream():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(samples())

    assert [micro_size_for(Batches(each, 10), 3) for each in (samples(), Stream())] == [4, 2]
