"""The CUDA sources, which NVRTC compiles when a kernel is first used."""

from __future__ import annotations

from importlib import resources
from typing import Any

import numpy as np
from numpy.typing import NDArray

from synth.runtime.backends.base import Call
from synth.runtime.buffers import DType
from synth.runtime.lowering.compute import Compute
from synth.runtime.lowering.epilogue import MOST_ARRAYS, MOST_NUMBERS

_FORMATS = {
    "float16": "Half",
    "bfloat16": "BFloat",
    "float32": "Plain<float>",
    "float64": "Plain<double>",
    "int8": "Plain<signed char>",
    "uint8": "Plain<unsigned char>",
    "int32": "Plain<int>",
    "int64": "Plain<long long>",
}
_WIRES = None, "bfloat16", "float8"

ARGUMENTS = np.dtype(
    [("array", "u8", MOST_ARRAYS), ("number", "f4", MOST_NUMBERS), ("owned", "u8"), ("owned_ranges", "i8")]
)
SPOILING = np.dtype([(name, "i8") for name in ("bytes", "kept_from", "kept_to")])


def source(files: list[str], **constants: int | str) -> str:
    """These files one after the other, behind a definition of each constant."""
    defines = (f"#define {name} {value}\n" for name, value in constants.items())
    return "".join([*defines, *(resources.files(__name__).joinpath(name).read_text() for name in files)])


def with_elements(files: list[str], dtype: DType, op: str, compute: Compute, **constants: int | str) -> str:
    """The same behind all that moves and combines data, for one element type and operator."""
    wire, epilogue = compute.wire, compute.epilogue
    optional = ["wire.cuh"] * bool(wire) + ["epilogue.cuh"] * bool(epilogue)
    common = ["elements.cuh", "clock.cuh", "system.cuh", "spoil.cuh", "vectors.cuh", *optional, "move.cuh"]
    constants |= {"ELEMENT": _FORMATS[dtype.name], "OP": op.upper(), "GRAIN": compute.grain}
    constants |= {
        "WIRE": _WIRES.index(wire and wire.format),
        "PACKED_BYTES": wire.packed_bytes if wire else 0,
    }
    constants |= {"EPILOGUE": int(bool(epilogue)), "MOST_ARRAYS": MOST_ARRAYS, "MOST_NUMBERS": MOST_NUMBERS}
    if epilogue:
        return source([*common, *files], **constants, **epilogue.constants) + epilogue.functions
    return source([*common, *files], **constants)


def epilogue_arguments(call: Call) -> NDArray[Any]:
    packed = np.zeros(1, ARGUMENTS)
    if given := call.arguments:
        packed["array"][0, : len(given.arrays)] = [array.address for array in given.arrays]
        packed["number"][0, : len(given.numbers)] = list(given.numbers.values())
        if given.owned:
            packed["owned"], packed["owned_ranges"] = given.owned.address, given.owned.length // 2
    return packed
