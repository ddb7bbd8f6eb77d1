"""Seeded property tests of the pure parts."""

import collections
import math

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from outlast.daemon.control.fault_policy import Limits, decide
from outlast.ops.errors import GaveUp
from outlast.ops.ipc.messages import Fault
from outlast.ops.quantities import parse_duration, parse_size
from outlast.ops.redaction import redact
from outlast.ops.schema.stored import CheckpointRef, Span
from outlast.storage.checkpoint import codec
from outlast.storage.checkpoint.layout import Box, ShareLayout, lay_out
from outlast.storage.run.record import RunRecord
from outlast.trainer.data.order import shuffled


@pytest.mark.parametrize("length", [1, 2, 101, 2**16, 2**16 + 1, 300_007])
def test_an_epoch_is_a_permutation_however_it_is_cut(length):
    whole = shuffled(5, 0, length, 0, length)
    assert np.array_equal(np.sort(whole), np.arange(length))
    assert np.array_equal(shuffled(5, 0, length, length // 3, length // 2), whole[length // 3 : length // 2])
    if length > 1000:
        for other in (
            np.arange(length),
            shuffled(5, 1, length, 0, length),
            shuffled(6, 0, length, 0, length),
        ):
            assert abs(np.corrcoef(whole, other)[0, 1]) < 0.02


def test_a_trillion_samples_need_no_table():
    indices = shuffled(0, 0, 10**12, 10**11, 10**11 + 1000)
    assert len(set(indices)) == 1000 and 0 <= indices.min() < 10**11 < indices.max() < 10**12


keys = st.none() | st.integers() | st.text() | st.binary() | st.tuples(st.integers(), st.text())
values = st.recursive(
    keys
    | st.floats()
    | st.booleans()
    | st.sampled_from([torch.bfloat16, torch.device("cpu"), torch.Size([2])]),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.lists(inner, max_size=3).map(lambda items: collections.deque(items, 3))
        | st.dictionaries(keys, inner)
        | st.dictionaries(keys, inner).map(collections.OrderedDict)
        | st.dictionaries(keys, inner).map(lambda items: collections.defaultdict(list, items))
        | st.lists(st.integers()).map(collections.Counter)
    ),
    max_leaves=12,
)


@given(values)
def test_the_codec_keeps_values_and_types(value):
    tree, tensors = codec.encode(value)
    assert repr(codec.decode(tree, tensors.__getitem__)) == repr(value)


def test_the_codec_keeps_arrays_and_tensors_whose_paths_collide():
    state = {
        "a/b": torch.ones(2),
        "a": {"b": torch.zeros(2, dtype=torch.complex64)},
        1: [np.eye(2), np.float32(3)],
    }
    tree, tensors = codec.encode(state)
    assert repr(codec.decode(tree, tensors.__getitem__)) == repr(state)


@pytest.mark.parametrize(
    "tree", [b'{"pickle": "x"}', b'{"dtype": "load"}', b"{}", b"[" * 100_000, b'{"dict": 3}']
)
def test_the_codec_refuses_a_malformed_tree(tree):
    with pytest.raises(ValueError):
        codec.decode(tree, {}.__getitem__)


shapes = st.lists(st.sampled_from([0, 1, 3, 67, 1500]), max_size=3).filter(lambda s: math.prod(s) < 400_000)
dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool])


@given(st.lists(st.tuples(shapes, dtypes), max_size=6), st.integers(1, 5))
def test_the_shares_are_safetensors_files_that_cover_every_tensor(kinds, world_size):
    tensors = {f"t{n}": torch.randint(1, 100, shape).to(dtype) for n, (shape, dtype) in enumerate(kinds)}
    specs = {name: codec.spec_of(tensor) for name, tensor in tensors.items()}
    files = {}

    def box(offset, shape):
        return Box(offset, shape).within(Box((0,) * len(shape), shape))

    for rank in reversed(range(world_size)):
        entries = lay_out(share := ShareLayout(), specs, {}, rank, world_size)
        memory = bytearray(share.size)
        for start, header in share.headers:
            memory[start : start + len(header)] = header
        for start, cut in share.cuts:
            piece = tensors[cut.name][box(cut.offset, cut.shape)].flatten().clone()
            assert start % piece.element_size() == 0
            memory[start : start + cut.size] = piece.view(torch.uint8).numpy().tobytes()
        for name, extent in share.files.items():
            files[name] = safetensors.torch.load(bytes(memory[extent.offset : extent.offset + extent.size]))
    for name, tensor in tensors.items():
        rebuilt = torch.zeros_like(tensor)
        for piece in entries[name].pieces:
            rebuilt[box(piece.offset, piece.shape)] = files[piece.file][name]
        assert torch.equal(rebuilt, tensor)


@given(
    st.lists(st.sampled_from(["crash", "hang", "oom", "nan", "poisoned", "diverged"]), min_size=1),
    st.booleans(),
)
def test_any_faults_that_repeat_at_one_step_end_in_giving_up(kinds, splittable):
    refs = tuple(
        CheckpointRef(folder=f"{step}", step=step, cursor=8 * step, time=0, size=0, manifest_hash="")
        for step in (0, 10, 20)
    )
    record = RunRecord(run_id="", checkpoints=refs)
    with pytest.raises(GaveUp):
        for kind in kinds * 60:
            start = max([200, *(skip.end for skip in record.skips)])
            split_from = 26 if splittable else None
            fault = Fault(kind=kind, step=26, message="", batch=Span(start, start + 8), split_from=split_from)
            record = decide(record, fault, Limits(3, 8), list(record.checkpoints)).record
            assert record.checkpoints
            assert all(skip.start >= record.checkpoints[-1].cursor for skip in record.skips)


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        *(
            (parse_duration, *pair)
            for pair in [("30", 30), (" 5 min", 300), ("1h 30m", 5400), ("250MS", 0.25)]
        ),
        *(
            (parse_size, *pair)
            for pair in [("8Gi", 2**33), ("1.5 GiB", 3 * 2**29), ("8gb", 8 * 10**9), ("7", 7)]
        ),
    ],
)
def test_values_are_read_as_people_type_them(parse, text, value):
    assert parse(text) == value


@given(st.text() | st.text("0123456789.-e smhGi"), st.sampled_from([parse_duration, parse_size]))
def test_any_other_value_is_refused_or_is_positive_and_bounded(text, parse):
    try:
        assert 0 < parse(text) <= 1024**5
    except ValueError as error:
        assert repr(text) in str(error) or "at most" in str(error)


def test_secrets_are_taken_out_of_text(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0123456789")
    monkeypatch.setenv("MAX_TOKENS", "100000")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "research")
    assert redact("/research/lm-100000") == "/research/lm-100000"
    text = "key 0123456789 at https://me:pw@host/a?X-Amz-Signature=abc&part=2"
    assert redact(text) == "key *** at https://***@host/a?X-Amz-Signature=***&part=2"
