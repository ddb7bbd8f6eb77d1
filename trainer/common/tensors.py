"""Copies, compares and overwrites tensors of any layout, stride or lazy flag."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from ...storage.checkpoint.forms import compact, form_of, is_dense, with_strides
from ...storage.checkpoint.hashes import bytes_of
from ...storage.checkpoint.shards import is_sharded, local_of


def copy_of(tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    """A detached copy with the same strides."""
    tensor, device = tensor.detach(), device or tensor.device
    if not is_dense(tensor) or is_sharded(tensor):
        return tensor.clone().to(device)
    if tensor.is_conj():
        return copy_of(tensor.conj(), device).conj()
    if tensor.is_contiguous():
        return tensor.to(device, copy=True)
    return with_strides(compact(tensor), tensor.shape, tensor.stride(), device)


def numbers_in(values: Sequence[Any]) -> list[float]:
    """Reads numbers and 0-D tensors with one wait for the device, as float() would with one each."""
    numbers: list[Any] = list(values)
    places: dict[tuple[torch.device, torch.dtype], list[int]] = collections.defaultdict(list)
    for place, value in enumerate(values):
        if isinstance(value, torch.Tensor):
            places[value.device, value.dtype].append(place)
    for device in {device for device, _ in places}:
        groups = [of for (where, _), of in places.items() if where == device]
        rows = [torch.stack([values[place] for place in group]) for group in groups]
        row = rows[0] if len(rows) == 1 else torch.cat([each.double() for each in rows])
        for place, number in zip(itertools.chain(*groups), row.tolist(), strict=True):
            numbers[place] = number
    return list(map(float, numbers))


def outline_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.layout, tensor.dtype, None if tensor.is_nested else tensor.shape


def size_of(tensor: torch.Tensor) -> int:
    """The bytes that this rank holds of it."""
    form = form_of(tensor := local_of(tensor))
    if not form or is_dense(tensor):
        return compact(tensor).nbytes
    return sum(map(size_of, form.parts.values()))


def have_same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    if outline_of(one) != outline_of(other):
        return False
    one, other = local_of(one), local_of(other)
    if is_dense(one):
        if compact(one).shape == compact(other).shape:
            one, other = compact(one), compact(other)
        return torch.equal(bytes_of(one), bytes_of(other).to(one.device))
    ours, theirs = form_of(one), form_of(other)
    assert ours and theirs
    return (ours.settings, list(ours.parts)) == (theirs.settings, list(theirs.parts)) and all(
        map(have_same_bits, ours.parts.values(), theirs.parts.values())
    )


@torch.no_grad()
def overwrite(live: torch.Tensor, value: torch.Tensor) -> None:
    """Gives `live` the value, and if need be its shape. Its memory is kept wherever the value fits."""
    if live is value:
        return
    if live.is_inference() and not torch.is_inference_mode_enabled():
        with torch.inference_mode():
            return overwrite(live, value)
    if outline_of(live) != outline_of(value) or not _fill(live, value):
        if live.is_sparse or is_dense(live):
            live.data = copy_of(value, live.device)
        else:
            # Compressed sparse tensors ignore an assignment to `.data`.
            live.resize_as_sparse_(value.to(live.device)).copy_(value)


def _fill(live: torch.Tensor, value: torch.Tensor) -> bool:
    if is_sharded(live) or live.is_quantized or live.is_mkldnn:
        live.copy_(value)
    elif is_dense(live):
        target = compact(live)
        source = value if target is live else value[tuple(map(slice, target.shape))]
        if target is not live and not have_same_bits(source.expand(value.shape), value):
            return False
        target.copy_(source)
    else:
        ours, theirs = form_of(live.detach()), form_of(value.detach())
        assert ours and theirs
        outlines = [list(map(outline_of, form.parts.values())) for form in (ours, theirs)]
        if ours.settings != theirs.settings or outlines[0] != outlines[1]:
            return False
        for part, source in zip(ours.parts.values(), theirs.parts.values(), strict=True):
            overwrite(part, source)
    return True
