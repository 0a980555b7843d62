"""The caller's arrays, reduced to what a backend needs: an address, a count and an element type."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from synth.errors import InputError

DType: TypeAlias = np.dtype[Any]

HOST = -1
SOME_GPU = -2
"""In place of a GPU's number. The CUDA array interface does not say which one it is."""

LEGACY_STREAM = 1
"""What both protocols call the default stream, whose handle is 0."""


class _Types(Mapping[str, DType]):
    """Types by name, made on first use, since the library behind bfloat16 takes half a second to import."""

    def __init__(self, *names: str) -> None:
        self._names = names

    def __getitem__(self, name: str) -> DType:
        if name not in self._names:
            raise KeyError(name)
        return np.dtype(import_module("ml_dtypes").bfloat16 if name == "bfloat16" else name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


DTYPES = _Types("float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "int64")
OPS = ("sum", "prod", "min", "max", "avg")

_NCCL_TESTS_NAMES = {"half": "float16", "float": "float32", "double": "float64"}


@cache
def dtype_named(name: str) -> DType:
    """The type that NumPy or nccl-tests calls `name`."""
    if (dtype := DTYPES.get(_NCCL_TESTS_NAMES.get(name, name))) is None:
        raise InputError(f"element type {name} is not supported; use one of {', '.join(DTYPES)}")
    return dtype


def check_op(op: str) -> None:
    if op not in OPS:
        raise InputError(f"unknown operator {op!r}; use one of {', '.join(OPS)}")


class Buffer(NamedTuple):
    address: int
    length: int
    dtype: DType
    device: int
    writable: bool = True
    busy_on: int | None = None  # a stream whose work on the array must finish first

    def overlaps(self, other: Buffer) -> bool:
        ends = (each.address + each.length * each.dtype.itemsize for each in (self, other))
        return max(self.address, other.address) < min(ends)


def describe(array: Any, stream: int) -> Buffer:
    """Look at a contiguous array that will be used on `stream`, without copying it."""
    library = type(array).__module__
    if library == "cupy":
        _require_contiguous(array.flags.c_contiguous)
        return Buffer(array.data.ptr, array.size, _checked(array.dtype), array.data.device_id)
    if library in ("torch", "torch.nn.parameter") and (array.is_cuda or array.is_cpu):
        _require_contiguous(array.is_contiguous())
        if array.is_neg():
            raise InputError("the tensor's memory holds the negatives of its values; pass its resolve_neg()")
        return Buffer(array.data_ptr(), array.numel(), _checked(array.dtype), array.get_device())
    if isinstance(array, np.ndarray):
        _require_contiguous(array.flags.c_contiguous)
        return Buffer(array.ctypes.data, array.size, _checked(array.dtype), HOST, array.flags.writeable)
    if hasattr(array, "__dlpack__"):
        return _from_dlpack(array, stream)
    if hasattr(array, "__cuda_array_interface__"):
        return _from_interface(array.__cuda_array_interface__)
    raise InputError(
        f"a {type(array).__name__} is not an array; pass one that has DLPack or the CUDA array interface"
    )


def stream_handle(stream: Any, array: Any) -> int:
    """The CUDA handle of `stream`. None stands for the current stream of PyTorch or CuPy, as `array` asks."""
    if stream is None:
        if hasattr(array, "is_cuda") and "torch" in sys.modules:
            # The public `current_stream()` builds an object, which would double the cost of a call.
            torch = sys.modules["torch"]._C
            return int(torch._cuda_getCurrentRawStream(torch._cuda_getDevice()))
        return int(sys.modules["cupy"].cuda.get_current_stream().ptr)
    if isinstance(stream, int):
        return stream
    for attribute in ("ptr", "cuda_stream"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    raise InputError(f"a {type(stream).__name__} is not a stream; pass CuPy's, PyTorch's or a CUDA handle")


@cache
def _checked(dtype: object) -> DType:
    return dtype_named(str(dtype).removeprefix("torch."))


def _require_contiguous(contiguous: bool) -> None:
    if not contiguous:
        raise InputError("the array is not contiguous in row-major order; pass a contiguous copy")


def _length(shape: Sequence[int], strides: Sequence[int] | None, element_stride: int) -> int:
    length = math.prod(shape)
    if strides is not None and length:
        dense = [element_stride * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        _require_contiguous(all(n == 1 or a == b for n, a, b in zip(shape, strides, dense, strict=True)))
    return length


def _from_interface(interface: dict[str, Any]) -> Buffer:
    # The interface has no name for bfloat16; libraries export it as two raw bytes.
    name = interface["typestr"]
    dtype = DTYPES["bfloat16"] if name[1:] == "V2" else _checked(np.dtype(name))
    length = _length(interface["shape"], interface.get("strides"), dtype.itemsize)
    address, read_only = interface["data"]
    return Buffer(address, length, dtype, SOME_GPU, not read_only, interface.get("stream"))


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_DL_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_DL_HOST_DEVICES, _DL_CUDA_DEVICES = (1, 3), (2, 13)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _from_dlpack(array: Any, stream: int) -> Buffer:
    """Read the capsule here, since NumPy's importer lacks bfloat16 and CuPy's picks the stream itself."""
    kind, device = array.__dlpack_device__()
    if kind not in _DL_HOST_DEVICES + _DL_CUDA_DEVICES:
        raise InputError(f"the array is on DLPack device type {kind}; move it to the host or a CUDA GPU")
    on_host = kind in _DL_HOST_DEVICES
    capsule = array.__dlpack__() if on_host else array.__dlpack__(stream=stream or LEGACY_STREAM)
    tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    dtype = dtype_named(f"{_DL_KINDS.get(tensor.code, 'unknown')}{tensor.bits * tensor.lanes}")
    strides = tensor.strides[: tensor.ndim] if tensor.strides else None
    length = _length(tensor.shape[: tensor.ndim], strides, 1)
    return Buffer(tensor.data + tensor.byte_offset, length, dtype, HOST if on_host else device)
