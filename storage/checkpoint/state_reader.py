"""Reads a state back into tensors, whatever world size wrote it and however it was sharded."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from ...ops.schema.stored import Piece
from . import codec
from .hashes import bits_of
from .layout import Box
from .manifest import Damaged
from .shards import box_of, is_sharded, local_of, shard_like

# Maps a saved tensor's name and shape to the live tensor whose sharding it should get.
Templates = Callable[[str, tuple[int, ...]], torch.Tensor | None]


class Wanted(NamedTuple):
    """A stored piece, and the tensor that is to get some of it."""

    name: str
    piece: Piece
    target: torch.Tensor
    box: Box

    def fill(self, bits: np.ndarray) -> None:
        source = Box(self.piece.offset, self.piece.shape)
        shared = self.box.overlap(source)
        assert shared
        bits_of(self.target).numpy()[shared.within(self.box)] = bits[shared.within(source)]

    def place(self) -> np.ndarray | None:
        """The part of the target that is the whole piece, if there is one and it has no gaps."""
        source = Box(self.piece.offset, self.piece.shape)
        if self.box.overlap(source) != source:
            return None
        part = bits_of(self.target).numpy()[(*source.within(self.box), ...)]
        return part if part.flags.c_contiguous else None


class StateReader(ABC):
    """Its methods raise Damaged."""

    @property
    @abstractmethod
    def rank_count(self) -> int:
        """The number of ranks that have state of their own."""

    def read(self, only: codec.Only = None, templates: Templates | None = None) -> Any:
        """Reads the whole state, or only some entries. Tensors are sharded like their templates."""
        return self._read(None, only, templates)

    def read_of_rank(self, rank: int, only: codec.Only = None, templates: Templates | None = None) -> Any:
        return self._read(rank, only, templates)

    def _read(self, rank: int | None, only: codec.Only, templates: Templates | None) -> Any:
        targets: dict[str, torch.Tensor] = {}
        sharded: dict[str, torch.Tensor] = {}
        wanted: dict[str, list[Wanted]] = {}

        def allocate(name: str) -> torch.Tensor:
            if name not in targets:
                dtype, shape = self._describe(name, rank)
                box, template = Box((0,) * len(shape), shape), templates(name, shape) if templates else None
                if template is not None and is_sharded(template):
                    if template.shape == shape:
                        box, sharded[name] = box_of(template), template
                    elif rank is not None and local_of(template).shape == shape:
                        sharded[name] = template  # A rank's own state has only its shard.
                pieces = self._pieces(name, box, rank)  # It checks the shape before that is allocated.
                targets[name] = target = torch.empty(box.shape, dtype=codec.DTYPES[dtype], device="cpu")
                for piece in pieces:
                    if box.overlap(Box(piece.offset, piece.shape)):
                        wanted.setdefault(piece.file, []).append(Wanted(name, piece, target, box))
            return targets[name]

        try:
            tree = self._tree(rank)
            codec.decode(tree, allocate, only)  # The first pass only finds out which tensors are needed.
            self._fill(wanted)
            targets |= {name: shard_like(template, targets[name]) for name, template in sharded.items()}
            return codec.decode(tree, targets.__getitem__, only)
        except ValueError as error:
            raise Damaged(f"{self._name()} cannot be read: {error}") from None

    @abstractmethod
    def _name(self) -> str: ...

    @abstractmethod
    def _tree(self, rank: int | None) -> bytes: ...

    @abstractmethod
    def _describe(self, name: str, rank: int | None) -> tuple[str, tuple[int, ...]]:
        """A tensor's type and shape."""

    @abstractmethod
    def _pieces(self, name: str, box: Box, rank: int | None) -> Iterable[Piece]:
        """Enough of a tensor's pieces to cover the box."""

    @abstractmethod
    def _fill(self, wanted: dict[str, list[Wanted]]) -> None:
        """`wanted` is by file."""
