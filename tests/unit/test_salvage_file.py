import os

import pytest
import torch

from outlast.ops.ipc.messages import Position, Salvaged
from outlast.storage.checkpoint.manifest import Damaged
from outlast.storage.checkpoint.salvage import SalvageFile

LABEL = Salvaged(position=Position(0, 7, 70), phase=0, skips=(), splits=())
TENSORS = {"weight": torch.arange(1000.0), "empty": torch.empty(0, 3)}


@pytest.fixture
def fd():
    fd = os.memfd_create("salvage")
    yield fd
    os.close(fd)


def written(fd, is_unchanged=True):
    file = SalvageFile(fd, lambda: None)
    file.write(LABEL, b"tree", TENSORS, lambda: is_unchanged)
    return file


def test_a_copy_is_read_back_whole_and_a_changed_byte_is_caught(fd):
    file = written(fd)
    assert file.label() == LABEL
    torch.testing.assert_close(file.read()[1], TENSORS)
    os.pwrite(fd, b"x", 500)
    with pytest.raises(Damaged, match="checksum"):
        file.read()


def test_a_copy_that_was_cut_short_or_overtaken_by_an_update_has_no_label(fd):
    assert written(fd, is_unchanged=False).label() is None
    file = written(fd)
    os.ftruncate(fd, os.fstat(fd).st_size - 1)
    assert file.label() is None


def test_a_copy_that_would_not_fit_is_not_begun(fd, monkeypatch):
    monkeypatch.setattr("outlast.storage.checkpoint.salvage.available_bytes", lambda: 10**6)
    with pytest.raises(MemoryError, match="is free"):
        written(fd)
    assert os.fstat(fd).st_size == 0
