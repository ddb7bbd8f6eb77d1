"""Takes a tensor that is not a plain dense block apart into some that are, and puts it together again."""

import warnings
from typing import Any, NamedTuple

import torch

_ROW_MAJOR = (torch.sparse_csr, torch.sparse_bsr)
_SPARSE = {str(each): each for each in (torch.sparse_coo, *_ROW_MAJOR, torch.sparse_csc, torch.sparse_bsc)}
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Form(NamedTuple):
    kind: str
    # JSON values.
    settings: list[Any]
    # By name. The part named "" is stored under the tensor's own name.
    parts: dict[str, torch.Tensor]


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_quantized and not tensor.is_nested


def compact(tensor: torch.Tensor) -> torch.Tensor:
    """A view of a dense tensor without the repeats that expand() makes, so that it can be written to."""
    if 0 in (strides := tensor.stride()):
        for dim, (length, stride) in enumerate(zip(tensor.shape, strides, strict=True)):
            tensor = tensor.narrow(dim, 0, 1) if length > 1 and not stride else tensor
    return tensor


def with_strides(values: torch.Tensor, shape: Any, strides: Any, device: torch.device) -> torch.Tensor:
    """Copies compact values into a new tensor. Strides are kept, because kernels round by them."""
    tensor = torch.empty_strided(shape, strides, dtype=values.dtype, device=device)
    compact(tensor).copy_(values)
    return tensor


def form_of(tensor: torch.Tensor) -> Form | None:
    """None for a contiguous tensor. The parts are views wherever torch has them."""
    if tensor.is_nested:
        return _nested(tensor)
    if tensor.is_mkldnn:
        return Form("mkldnn", [], {"": tensor.to_dense()})
    if tensor.layout is not torch.strided:
        return _sparse(tensor)
    if tensor.is_quantized:
        return _quantized(tensor)
    if tensor.is_conj():
        return Form("conjugate", [], {"": tensor.conj()})
    if not tensor.is_contiguous():
        return Form("strided", [list(tensor.shape), list(tensor.stride())], {"": compact(tensor)})
    return None


def as_bits(tensor: torch.Tensor) -> Form:
    """For a dtype that safetensors has no name for."""
    name = str(tensor.dtype).removeprefix("torch.")
    return Form("bits", [name], {"": tensor.view(_INTEGERS[tensor.element_size()])})


def tensor_of(form: Form) -> torch.Tensor:
    """Does not look at the parts' values, because a reader first calls it before they are filled in."""
    settings, parts = form.settings, form.parts
    match form.kind:
        case "strided":
            return with_strides(parts[""], settings[0], settings[1], parts[""].device)
        case "conjugate":
            return parts[""].conj()
        case "bits" if isinstance(dtype := vars(torch).get(settings[0]), torch.dtype):
            return parts[""].view(dtype)
        case "mkldnn":
            return parts[""].to_mkldnn()
        case "sparse":
            return _sparse_of(form, check=False)
        case "nested" if "offsets" in parts:
            return torch.nested.nested_tensor_from_jagged(**parts, jagged_dim=settings[0])  # type: ignore
        case "nested":
            return torch.nested.nested_tensor(list(parts.values()))
        case "quantized" if "scales" in parts:
            return torch._make_per_channel_quantized_tensor(*parts.values(), *settings)  # type: ignore
        case "quantized":
            return torch._make_per_tensor_quantized_tensor(parts[""], *settings)
    raise ValueError(f"unknown form of tensor {form.kind!r}")


def check_indices(tensor: torch.Tensor) -> None:
    """Raises RuntimeError if a sparse tensor points outside itself, which torch's kernels do not check."""
    if str(tensor.layout) in _SPARSE:
        _sparse_of(_sparse(tensor), check=True)


def _sparse(tensor: torch.Tensor) -> Form:
    settings: list[Any] = [str(tensor.layout), list(tensor.shape)]
    if tensor.layout is torch.sparse_coo:
        # The public accessors need coalesce(), which would change the order of later additions.
        parts = {"indices": tensor._indices(), "values": tensor._values()}
        return Form("sparse", [*settings, tensor.is_coalesced()], parts)
    by_row = tensor.layout in _ROW_MAJOR
    starts = tensor.crow_indices() if by_row else tensor.ccol_indices()
    indices = tensor.col_indices() if by_row else tensor.row_indices()
    return Form("sparse", settings, {"starts": starts, "indices": indices, "values": tensor.values()})


def _sparse_of(form: Form, check: bool) -> torch.Tensor:
    (name, shape, *more), parts = form.settings, form.parts
    indices, values = parts["indices"], parts["values"]
    with warnings.catch_warnings(action="ignore"):
        if (layout := _SPARSE[name]) is torch.sparse_coo:
            return torch.sparse_coo_tensor(
                indices, values, shape, device=values.device, is_coalesced=more[0], check_invariants=check
            )
        return torch.sparse_compressed_tensor(
            parts["starts"],
            indices,
            values,
            shape,
            layout=layout,
            device=values.device,
            check_invariants=check,
        )


def _nested(tensor: Any) -> Form:
    if tensor.layout is not torch.jagged:
        return Form("nested", [], {str(number): part for number, part in enumerate(tensor.unbind())})
    parts = {"values": tensor.values(), "offsets": tensor.offsets(), "lengths": tensor.lengths()}
    ragged = next(dim for dim, length in enumerate(tensor.shape) if not isinstance(length, int))
    return Form("nested", [ragged], {name: part for name, part in parts.items() if part is not None})


def _quantized(tensor: torch.Tensor) -> Form:
    if tensor.qscheme() == torch.per_tensor_affine:
        return Form("quantized", [tensor.q_scale(), tensor.q_zero_point()], {"": tensor.int_repr()})
    scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    parts = {"": tensor.int_repr(), "scales": scales, "zero_points": zeros}
    return Form("quantized", [tensor.q_per_channel_axis()], parts)
