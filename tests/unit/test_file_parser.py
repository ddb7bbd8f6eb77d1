import itertools
import json

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from outlast.ops.schema.stored import Piece, TensorEntry
from outlast.storage.checkpoint.file_parser import FileParser
from outlast.storage.checkpoint.layout import Box
from outlast.storage.checkpoint.state_reader import Wanted

STORED = {
    "a": torch.arange(24.0).view(4, 6),
    "b": torch.arange(5),
    "c": torch.tensor(0.5, dtype=torch.bfloat16),
}
TYPES = {"a": "F32", "b": "I64", "c": "BF16"}
FILE = safetensors.torch.save(STORED)


def parse(chunks, boxes):
    pieces = {name: Piece("f", (0,) * tensor.ndim, tuple(tensor.shape)) for name, tensor in STORED.items()}
    entries = {name: TensorEntry(TYPES[name], piece.shape, (piece,)) for name, piece in pieces.items()}
    targets = {name: torch.full(box.shape, -1, dtype=STORED[name].dtype) for name, box in boxes.items()}
    parser = FileParser(
        "f", [Wanted(name, pieces[name], targets[name], boxes[name]) for name in boxes], entries
    )
    for chunk in chunks:
        parser.write(chunk)
    parser.finish()
    return targets


def whole(names):
    return {name: Box((0,) * STORED[name].ndim, tuple(STORED[name].shape)) for name in names}


def cut(data, places):
    edges = [0, *sorted(places), len(data)]
    return [data[start:end] for start, end in itertools.pairwise(edges)]


@given(st.lists(st.integers(0, len(FILE))), st.sets(st.sampled_from(sorted(STORED)), min_size=1))
def test_the_wanted_tensors_arrive_wherever_the_bytes_are_cut(places, names):
    for name, tensor in parse(cut(FILE, places), whole(names)).items():
        assert torch.equal(tensor, STORED[name])


@pytest.mark.parametrize("chunk_bytes", [1, 7, len(FILE)])
def test_a_piece_may_be_more_than_a_tensor_wants_or_a_part_of_it(chunk_bytes):
    chunks = cut(FILE, range(0, len(FILE), chunk_bytes))
    assert torch.equal(parse(chunks, {"a": Box((1, 2), (2, 3))})["a"], STORED["a"][1:3, 2:5])
    wider = parse(chunks, {"a": Box((0, 0), (4, 8))})["a"]
    assert torch.equal(wider[:, :6], STORED["a"])
    assert (wider[:, 6:] == -1).all()


@pytest.mark.parametrize("length", [0, 4, 20, len(FILE) - 1])
def test_a_short_file_is_refused(length):
    with pytest.raises(ValueError, match="ends before its tensors do"):
        parse([FILE[:length]], whole(STORED))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dtype": "I32"}, "does not hold its piece of a"),
        ({"shape": [6, 4]}, "does not hold its piece of a"),
        ({"data_offsets": [40, 48]}, "wrong offsets for a"),
        ({"data_offsets": [-8, 88]}, "wrong offsets for a"),
        ({"data_offsets": [8, 104]}, "wrong offsets for a"),
        ({"data_offsets": "none"}, "data_offsets"),
    ],
)
def test_a_header_that_disagrees_with_the_manifest_is_refused(change, message):
    end = 8 + int.from_bytes(FILE[:8], "little")
    index = json.loads(FILE[8:end])
    header = json.dumps(index | {"a": index["a"] | change}).encode()
    with pytest.raises(ValueError, match=message):
        parse([len(header).to_bytes(8, "little"), header, FILE[end:]], whole(STORED))
