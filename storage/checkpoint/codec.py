"""Turns state into JSON and named tensors, and back, keeping every type. Nothing is pickled.

JSON's native types are stored as they are. Any other value is an object with one key, which names its type.
"""

import base64
import collections
import math
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np
import safetensors.torch
import torch

from ...ops.errors import UsageError
from .layout import Spec
from .shards import is_sharded

MAX_DEPTH = 64

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_SEQUENCE_NAMES = {kind: name for name, kind in _SEQUENCES.items()}
_MAPPINGS: dict[str, Any] = {"ordered": collections.OrderedDict, "counter": collections.Counter, "dict": dict}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}


def spec_of(tensor: torch.Tensor) -> Spec:
    return Spec(_DTYPE_NAMES[tensor.dtype], tensor.element_size(), tuple(tensor.shape))


def encode(state: Any, root: str = "") -> tuple[bytes, dict[str, torch.Tensor]]:
    """Returns the JSON tree and the tensors by name. The tensors are not copied."""
    encoder = _Encoder()
    return msgspec.json.encode(encoder.encode(state, root, 0)), encoder.tensors


class _Encoder:
    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._parameters: dict[int, Any] = {}

    def encode(self, value: Any, path: str, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise UsageError(f"cannot save {path[:200]}: it is nested more than {MAX_DEPTH} deep.")

        def inner(item: Any, key: Any) -> Any:
            return self.encode(item, f"{path}/{key}" if path else str(key), depth + 1)

        def each(items: Any) -> list[Any]:
            return [inner(item, number) for number, item in enumerate(items)]

        kind = type(value)
        if value is None or kind in (bool, str):
            return value
        if kind is int:
            return value if abs(value) < 2**63 else {"int": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind is list:
            return each(value)
        if kind in _SEQUENCE_NAMES:
            return {_SEQUENCE_NAMES[kind]: each(value)}
        if kind is bytes:
            return {"bytes": base64.b64encode(value).decode()}
        if kind is collections.deque:
            return {"deque": [each(value), value.maxlen]}
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if isinstance(value, torch.dtype | torch.device):
            return {kind.__name__: str(value).removeprefix("torch.")}
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            array = self._tensor(torch.from_numpy(np.array(value, order="C")), path)
            return {"array" if isinstance(value, np.ndarray) else "scalar": array}
        if isinstance(value, Mapping):
            pairs = [[inner(key, "key"), inner(item, key)] for key, item in value.items()]
            if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():  # type: ignore
                return {"defaultdict": [value.default_factory.__name__, pairs]}  # type: ignore
            if kind in _MAPPINGS.values():
                return {next(name for name, known in _MAPPINGS.items() if known is kind): pairs}
        raise _cannot_save(path, f"a {kind.__qualname__}")

    def _tensor(self, tensor: torch.Tensor, path: str) -> Any:
        if id(tensor) in self._parameters:  # Tied weights are stored once.
            return self._parameters[id(tensor)]
        plain = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
        if type(plain) is not torch.Tensor and not is_sharded(plain):
            raise _cannot_save(path, f"a {type(plain).__name__}")
        if plain.layout is not torch.strided or plain.dtype not in _DTYPE_NAMES or plain.is_meta:
            raise _cannot_save(path, f"a {plain.layout} tensor of {plain.dtype} on {plain.device}")
        while path in self.tensors or path == "__metadata__":
            path += "~"
        self.tensors[path] = plain
        node = {"complex" if tensor.is_complex() else "tensor": path}
        if isinstance(tensor, torch.nn.Parameter):
            self._parameters[id(tensor)] = node
        return node


def _cannot_save(path: str, what: str) -> UsageError:
    return UsageError(
        f"cannot save {path}: it is {what}, and nothing in a checkpoint is pickled.\n"
        "Have state_dict() return dense tensors, arrays, numbers, strings and plain containers of them."
    )


def decode(tree: bytes, tensor_named: Callable[[str], torch.Tensor], only: str | None = None) -> Any:
    """With `only`, decodes that one entry of the state. Raises ValueError for a malformed tree."""

    def value_of(node: Any) -> Any:
        if isinstance(node, list):
            return [value_of(item) for item in node]
        if not isinstance(node, dict):
            return node
        ((tag, body),) = node.items()
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](value_of(body))
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(value_of(body)))
        match tag:
            case "tensor":
                return tensor_named(body)
            case "complex":
                return torch.view_as_complex(tensor_named(body))
            case "array":
                return value_of(body).numpy()
            case "scalar":
                return value_of(body).numpy()[()]
            case "int":
                return int(body, 16)
            case "float":
                return float(body)
            case "bytes":
                return base64.b64decode(body)
            case "deque":
                return collections.deque(value_of(body[0]), body[1])
            case "defaultdict":
                return collections.defaultdict(_FACTORIES[body[0]], value_of(body[1]))
            case "dtype" if isinstance(dtype := vars(torch).get(body), torch.dtype):
                return dtype
            case "device":
                return torch.device(body)
        raise ValueError(f"unknown type {tag!r}")

    try:
        root = msgspec.json.decode(tree)
        return value_of(root if only is None else dict(root["dict"])[only])
    except (TypeError, LookupError, AttributeError, RuntimeError, ArithmeticError) as error:
        raise ValueError(f"malformed state: {error!r}") from None


def pack(value: Any) -> bytes:
    """Serializes a small value to bytes, with the same types allowed as in a checkpoint."""
    tree, tensors = encode(value)
    stored = (
        safetensors.torch.save({name: each.contiguous().clone() for name, each in tensors.items()})
        if tensors
        else b""
    )
    return msgspec.msgpack.encode((tree, stored))


def unpack(data: bytes) -> Any:
    tree, stored = msgspec.msgpack.decode(data, type=tuple[bytes, bytes])
    return decode(tree, (safetensors.torch.load(stored) if stored else {}).__getitem__)
