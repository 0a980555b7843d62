"""Narrow wires in NumPy: how values are rounded, and how they are packed into a message.

Values are packed in *groups* of 512 bytes, counted from the start of their block. In float8, a group has one
scale, the least power of two that brings it into range. Rounding twice gives what rounding once gives, so a
value may cross any number of links.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from synth.runtime.buffers import DType
from synth.schedule.wire import GROUP_BYTES, WIRES, Wire

Array: TypeAlias = NDArray[Any]

_LARGEST_FLOAT8, _LEAST_SCALE = (
    448,
    2.0**-117,
)  # with that scale, the least float8 is the least normal float32


class Narrowing(NamedTuple):
    """How elements of one type cross a wire: in which `format`, and in how many bytes for each group."""

    format: str
    packed_bytes: int

    @classmethod
    def of(cls, wire: Wire | None, dtype: DType, op: str) -> Narrowing | None:
        """None if such a call travels as it is."""
        if wire is None or op not in ("sum", "avg"):
            return None
        asked = WIRES[wire.name].format
        kinds = (kind for kind in WIRES.values() if (kind.data, kind.format) == (dtype.name, asked))
        return next((cls(asked, kind.packed_bytes) for kind in kinds), None)

    def size(self, data_bytes: Any) -> Any:
        """The bytes that so many take in a message. What follows them is aligned."""
        return -(-(-(-data_bytes // GROUP_BYTES) * self.packed_bytes) // 16) * 16

    def pack(self, values: Array) -> Array:
        import ml_dtypes

        groups = np.pad(values, (0, -len(values) % (GROUP_BYTES // values.itemsize))).astype(np.float32)
        if self.format == "bfloat16":
            return groups.astype(ml_dtypes.bfloat16).view(np.uint8)
        groups = groups.reshape(-1, GROUP_BYTES // values.itemsize)
        largest = np.abs(groups).max(axis=1, keepdims=True).astype(np.float64)
        fraction, exponent = np.frexp(np.maximum(largest / _LARGEST_FLOAT8, _LEAST_SCALE))
        scale = np.where(np.isfinite(largest), 2.0 ** (exponent - (fraction == 0.5)), np.nan).astype(
            np.float32
        )
        codes = (groups / scale).astype(ml_dtypes.float8_e4m3fn)
        return np.hstack([codes.view(np.uint8), scale.view(np.uint8)]).ravel()

    def unpack(self, packed: Array, length: int, dtype: DType) -> Array:
        """`packed` has bytes, and may go on beyond these."""
        import ml_dtypes

        groups = packed[: -(-length * dtype.itemsize // GROUP_BYTES) * self.packed_bytes]
        if self.format == "bfloat16":
            return np.asarray(groups.view(ml_dtypes.bfloat16)[:length], dtype)
        codes, scale = np.hsplit(groups.reshape(-1, self.packed_bytes), [-4])
        values = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32) * scale.view(np.float32)
        return np.asarray(values.ravel()[:length].astype(dtype))

    def rounded(self, values: Array) -> Array:
        return self.unpack(self.pack(values), len(values), values.dtype)
