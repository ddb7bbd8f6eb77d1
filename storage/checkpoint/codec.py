"""Turns state into JSON and named tensors, and back, keeping every type. Nothing is pickled.

JSON's native types are stored as they are. Any other value is an object with one key, which names its type.
"""

import base64
import collections
import datetime
import decimal
import fractions
import math
import pathlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import safetensors.torch
import torch

from ...ops.errors import UsageError
from .forms import Form, as_bits, compact, form_of, is_dense, tensor_of
from .layout import Spec
from .shards import is_sharded

MAX_DEPTH = 64
Only = str | Callable[[str], bool] | None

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
# Values that their text, or their start, stop and step, describe in full.
_TEXTS: dict[str, Any] = {"complex_number": complex, "decimal": decimal.Decimal, "path": pathlib.PosixPath}
_RANGES: dict[str, Any] = {"range": range, "slice": slice}
_OTHER_NAMES = {kind: name for name, kind in (_TEXTS | _RANGES).items()}
_TIMES: dict[str, Any] = {"date": datetime.date, "datetime": datetime.datetime}
_CONSTANTS = (torch.layout, torch.memory_format, torch.qscheme)
_SURROGATE = re.compile("[\ud800-\udfff]")
# Byte strings, strings, dates and durations, which torch has no dtype for.
_RAW_KINDS = "SUMm"
# These pack several values into a byte, and torch cannot build them from their bits.
_PACKED = (torch.quint4x2, torch.quint2x4)


@dataclass(frozen=True)
class Replaced:
    """A tensor that has taken the place of another, and so must not be loaded into that one."""

    tensor: torch.Tensor


@dataclass(frozen=True)
class Shared:
    """A tensor that the state may hold under an earlier name too. It is then stored only once."""

    tensor: torch.Tensor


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
        # Each tensor so far with its node, by address.
        self._stored: dict[int, tuple[torch.Tensor, Any]] = {}

    def encode(self, value: Any, path: str, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise UsageError(f"cannot save {path[:200]}: it is nested more than {MAX_DEPTH} deep.")

        def inner(item: Any, key: Any) -> Any:
            return self.encode(item, f"{path}/{key}" if path else str(key), depth + 1)

        def each(items: Any) -> list[Any]:
            return [inner(item, number) for number, item in enumerate(items)]

        kind = type(value)
        if value is None or kind is bool:
            return value
        if kind is str:
            return value if _is_unicode(value) else {"text": inner(value.encode(errors="surrogatepass"), 0)}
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
        if kind is Replaced:
            return {"replaced": self._tensor(value.tensor, path)}
        if kind is Shared:
            earlier, node = self._stored.get(_address(value.tensor), (None, None))
            return node if _is_same_view(earlier, value.tensor) else self._tensor(value.tensor, path)
        if kind is bytearray:
            return {"bytearray": base64.b64encode(value).decode()}
        if kind is fractions.Fraction:
            return {"fraction": each(value.as_integer_ratio())}
        if name := _OTHER_NAMES.get(kind):
            return {name: str(value) if name in _TEXTS else each((value.start, value.stop, value.step))}
        if isinstance(value, torch.dtype | torch.device):
            return {kind.__name__: str(value).removeprefix("torch.")}
        if kind in _CONSTANTS:
            return {"constant": str(value).removeprefix("torch.")}
        if kind is datetime.timedelta:
            return {"timedelta": [value.days, value.seconds, value.microseconds]}
        if kind in _TIMES.values() and type(getattr(value, "tzinfo", None)) in (
            type(None),
            datetime.timezone,
        ):
            return {kind.__name__: value.isoformat()}
        if isinstance(value, np.ma.MaskedArray):
            return {"masked": [inner(value.data, "data"), inner(np.ma.getmaskarray(value), "mask")]}
        if kind is np.matrix:
            return {"matrix": self._array(value, path)}
        if isinstance(value, np.ndarray | np.generic):
            return self._array(value, path)
        if isinstance(value, Mapping):
            pairs = [[inner(key, "key"), inner(item, key)] for key, item in value.items()]
            if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():  # type: ignore
                return {"defaultdict": [value.default_factory.__name__, pairs]}  # type: ignore
            if kind in _MAPPINGS.values():
                return {next(name for name, known in _MAPPINGS.items() if known is kind): pairs}
        raise _cannot_save(path, f"a {kind.__qualname__}")

    def _array(self, value: np.ndarray | np.generic, path: str) -> Any:
        array, is_scalar = np.array(value, order="C"), isinstance(value, np.generic)
        dtype = array.dtype
        # A long double has padding, which would differ from rank to rank.
        if dtype.kind not in f"biufc{_RAW_KINDS}" or dtype.char in "gG":
            raise _cannot_save(path, f"a numpy array of {dtype}")
        if dtype.kind in _RAW_KINDS or not dtype.isnative:
            # A scalar goes in the tree, because a reader first decodes tensors that it has yet to fill.
            bits = array.reshape(-1).view(np.uint8)
            data = bits.tolist() if is_scalar else self._tensor(torch.from_numpy(bits), path)
            return {"raw": [dtype.str, list(array.shape), data]}
        return {"scalar" if is_scalar else "array": self._tensor(torch.from_numpy(array), path)}

    def _tensor(self, tensor: torch.Tensor, path: str) -> Any:
        if id(tensor) in self._parameters:  # Tied weights are stored once.
            return self._parameters[id(tensor)]
        # Detaching a sharded tensor is slow, and only its `local_of` is ever read.
        plain = tensor if is_sharded(tensor) and not tensor.is_complex() else tensor.detach()
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        if type(plain) is not torch.Tensor and not is_sharded(plain) and not plain.is_nested:
            # A subclass with its own dispatch keeps its values elsewhere, in a form that only it knows.
            if any(
                "__torch_dispatch__" in vars(kind) for kind in type(plain).__mro__ if kind is not torch.Tensor
            ):
                raise _cannot_save(path, f"a {type(plain).__name__}")
            plain = plain.as_subclass(torch.Tensor)
        if plain.is_meta or plain.dtype in _PACKED:
            raise _cannot_save(path, f"a tensor of {plain.dtype} on {plain.device}")
        form = None if is_sharded(plain) else form_of(plain)
        # A parameter is loaded into the model's own, which has the strides already.
        if form and form.kind == "strided" and is_parameter and compact(plain) is plain:
            form = None
        node = self._form(form, path) if form else self._block(plain, path)
        if is_parameter:
            self._parameters[id(tensor)] = node
        self._stored[_address(tensor)] = (tensor, node)
        return node

    def _form(self, form: Form, path: str) -> Any:
        store = self._tensor if form.kind == "conjugate" else self._block
        parts = {name: store(part, f"{path}/{name}" if name else path) for name, part in form.parts.items()}
        return {"form": [form.kind, form.settings, list(parts.items())]}

    def _block(self, tensor: torch.Tensor, path: str) -> Any:
        plain = tensor.resolve_conj().resolve_neg() if tensor.is_neg() or tensor.is_conj() else tensor
        plain = torch.view_as_real(plain) if tensor.is_complex() else plain
        if plain.dtype not in _DTYPE_NAMES:
            return self._form(as_bits(plain), path)
        path = path if _is_unicode(path) else ascii(path)
        while path in self.tensors or path == "__metadata__":
            path += "~"
        self.tensors[path] = plain
        return {"complex" if tensor.is_complex() else "tensor": path}


def _is_unicode(text: str) -> bool:
    """False for a file's name that is not UTF-8, which Python decodes to lone surrogates. JSON has none."""
    return text.isascii() or not _SURROGATE.search(text)


def _address(tensor: torch.Tensor) -> int:
    has_memory = type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_dense(tensor)
    return (has_memory and tensor.data_ptr()) or id(tensor)


def _is_same_view(one: torch.Tensor | None, other: torch.Tensor) -> bool:
    def view_of(tensor: torch.Tensor) -> Any:
        return tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()

    return one is other or (one is not None and view_of(one) == view_of(other))


def _cannot_save(path: str, what: str) -> UsageError:
    return UsageError(
        f"cannot save {path}: it is {what}, and nothing in a checkpoint is pickled.\n"
        "Have state_dict() return tensors, arrays, numbers, strings and plain containers of them."
    )


def decode(tree: bytes, tensor_named: Callable[[str], torch.Tensor], only: Only = None) -> Any:
    """`only` is the one entry to decode, or a test of the entries' names. Raises ValueError if malformed."""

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
        if tag in _TEXTS:
            return _TEXTS[tag](body)
        if tag in _RANGES:
            return _RANGES[tag](*value_of(body))
        if tag in _TIMES:
            return _TIMES[tag].fromisoformat(body)
        match tag:
            case "tensor":
                return tensor_named(body)
            case "complex":
                return torch.view_as_complex(tensor_named(body))
            case "form":
                return tensor_of(Form(body[0], body[1], dict(value_of(body[2]))))
            case "replaced":
                return Replaced(value_of(body))
            case "fraction":
                return fractions.Fraction(*map(int, value_of(body)))
            case "bytearray":
                return bytearray(base64.b64decode(body))
            case "array":
                return value_of(body).numpy()
            case "scalar":
                return value_of(body).numpy()[()]
            case "raw" if (raw := np.dtype(str(body[0]))).kind in f"iufc{_RAW_KINDS}":
                if isinstance(body[2], list):
                    return np.frombuffer(bytes(body[2]), raw)[0]
                return value_of(body[2]).numpy().view(raw).reshape(body[1])
            case "masked":
                return np.ma.MaskedArray(value_of(body[0]), value_of(body[1]))
            case "matrix":
                return value_of(body).view(np.matrix)
            case "text":
                return value_of(body).decode(errors="surrogatepass")
            case "timedelta":
                return datetime.timedelta(*body)
            case "constant" if isinstance(constant := vars(torch).get(body), _CONSTANTS):
                return constant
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
        if callable(only):
            return {key: value_of(node) for key, node in root["dict"] if only(key)}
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
