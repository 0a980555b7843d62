"""Epilogues: work on an allreduce's sum, by the rank that finishes each piece, before the result spreads."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from synth.arrays import Ints
from synth.errors import InputError
from synth.runtime.backends.base import CACHED_PLANS, Arguments, Shape
from synth.runtime.buffers import Buffer
from synth.runtime.lowering.epilogue import EpilogueCode, Extent, trace
from synth.schedule.dataflow import slots_of

_TYPES = "float16", "bfloat16", "float32"


class Shard(NamedTuple):
    """An epilogue's array that holds only the ranges of `Communicator.owned`, end to end."""

    array: Any


class Epilogue:
    """`function(total, **arguments)` gives the result of an allreduce from its sum, in float32.

    It is written with NumPy's elementwise operations, and may take one mean over the last axis. The host runs
    it, and for a GPU it is translated once, so pass whatever changes as an argument. An argument is a number;
    an array like the sum; an array like one of its rows; or a `Shard`. An array that the function changes in
    place is changed only where this rank finishes the sum.

        def bias_and_relu(total, bias):
            return np.maximum(total + bias, 0)

        communicator.allreduce(hidden, epilogue=Epilogue(bias_and_relu, bias=bias))
    """

    def __init__(self, function: Callable[..., Any], /, **arguments: Any) -> None:
        if not (callable(function) and isinstance(function, Hashable)):
            raise InputError(f"an epilogue starts from a function, not from a {type(function).__name__}")
        self.function = function
        self.numbers = {name: float(each) for name, each in arguments.items() if isinstance(each, Real)}
        self.arrays = {name: each for name, each in arguments.items() if name not in self.numbers}


def add_rms_norm(residual: Any, weight: Any, eps: float = 1e-6) -> Epilogue:
    """Adds the sum to `residual`, and gives the RMSNorm of each row of that, times `weight`.

    A rank updates only the rows of `residual` that it finishes. Those are the same in every call of that
    shape, so one residual serves all layers of a model.
    """
    return Epilogue(_add_rms_norm, residual=residual, weight=weight, eps=eps)


def _add_rms_norm(total: Any, residual: Any, weight: Any, eps: float) -> Any:
    residual += total
    return residual * weight * (np.mean(residual**2, axis=-1, keepdims=True) + eps) ** -0.5


class Described(NamedTuple):
    """An epilogue with its arrays reduced to buffers, so that it can be a key. `row` is in elements."""

    function: Callable[..., Any]
    arrays: tuple[tuple[str, Buffer, bool], ...]  # and whether it is a shard
    numbers: tuple[tuple[str, float], ...]
    row: int

    @classmethod
    def of(cls, epilogue: Epilogue, send: Any, buffer: Callable[[str, Any], Buffer]) -> Described:
        if not isinstance(epilogue, Epilogue):
            raise InputError(f"the epilogue is a {type(epilogue).__name__}; pass Epilogue(function, ...)")
        arrays = tuple(
            (name, buffer(name, each.array), True)
            if type(each) is Shard
            else (name, buffer(name, each), False)
            for name, each in epilogue.arrays.items()
        )
        row = (1, *getattr(send, "shape", (0,)))[-1]
        for name, each in epilogue.arrays.items():
            # Among as many rows as columns, its length alone would pass for that of a row.
            if row > 1 and getattr(each, "shape", ())[-2:] == (row, 1):
                raise InputError(f"{name} is a column; give it the shape of the sum, or of one of its rows")
        return cls(epilogue.function, arrays, tuple(epilogue.numbers.items()), row)

    def code(self, source: Buffer) -> EpilogueCode:
        if source.dtype.name not in _TYPES:
            raise InputError(f"an epilogue works on {', '.join(_TYPES)}, not on {source.dtype}")
        traced = trace(self.function, tuple(each[0] for each in self.arrays), tuple(dict(self.numbers)))
        arrays = []
        for name, buffer, is_shard in self.arrays:
            if buffer.dtype.name not in (source.dtype.name, "float32"):
                raise InputError(
                    f"{name} has elements of {buffer.dtype}; give it those of the sum, or float32"
                )
            if (is_written := name in traced.written) and not buffer.writable:
                raise InputError(f"the epilogue changes {name}, which is read-only; pass a writable array")
            extent = Extent.SHARD if is_shard else self._extent(name, buffer, source.length, is_written)
            arrays.append((name, extent, buffer.dtype.name == "float32"))
        by_rows = traced.has_mean or any(extent is Extent.COLUMNS for _, extent, _ in arrays)
        if by_rows and not self.row:
            raise InputError("the epilogue works on rows, so send needs a shape whose last axis is not empty")
        return EpilogueCode(traced, tuple(arrays), by_rows * self.row * source.dtype.itemsize)

    def _extent(self, name: str, buffer: Buffer, length: int, is_written: bool) -> Extent:
        if buffer.length == length:
            return Extent.WHOLE
        if buffer.length == self.row and not is_written:
            return Extent.COLUMNS
        row = "" if is_written else f", or the {self.row} of a row"
        raise InputError(f"{name} has {buffer.length} elements; give it the {length} of the sum{row}")

    def arguments(
        self, shape: Shape, source: Buffer, target: Buffer, upload: Callable[[Ints], Buffer]
    ) -> Arguments:
        ranges, table, code = owned_ranges(shape), None, shape.compute.epilogue
        assert code
        lengths = np.diff(ranges).ravel()
        for name, buffer, is_shard in self.arrays:
            # What `recv` held can be read, except where the sums wait in it for their mean.
            is_recv = buffer == target and not (is_shard or code.trace.has_mean or name in code.trace.written)
            if buffer.overlaps(source) or (buffer.overlaps(target) and not is_recv):
                raise InputError(f"{name} overlaps send or recv; give the epilogue an array of its own")
            for other, theirs, _ in self.arrays if name in code.trace.written else ():
                if other != name and buffer.overlaps(theirs):
                    raise InputError(f"the epilogue changes {name}, which overlaps {other}; pass a copy")
            if is_shard and buffer.length != lengths.sum():
                raise InputError(
                    f"the shard {name} has {buffer.length} elements, but this rank owns {lengths.sum()}; "
                    "ask the communicator's `owned`"
                )
        if any(is_shard for _, _, is_shard in self.arrays):
            skipped = ranges[:, 1] - np.cumsum(lengths)
            table = upload(np.column_stack([ranges[:, 0], skipped]) * shape.dtype.itemsize)
        return Arguments(
            self.function, tuple(buffer for _, buffer, _ in self.arrays), dict(self.numbers), table
        )


@lru_cache(CACHED_PLANS)
def owned_ranges(shape: Shape) -> Ints:
    """Shape (ranges, 2): the elements whose sum the rank finishes, in ascending order."""
    values, schedule = shape.flow.values, shape.flow.schedule
    finishes = (values.divisor > 0) & (values.rank == shape.rank)
    if not values.is_result[finishes].all():
        raise InputError("the schedule overwrites a finished sum, so it cannot carry an epilogue; solve anew")
    grain = shape.compute.grain // shape.dtype.itemsize
    slots = slots_of(schedule, shape.rank, values.chunk[finishes])
    borders, times = np.unique(slots.borders(schedule.slices, shape.block_length, grain), return_counts=True)
    return np.asarray(borders[times % 2 == 1].reshape(-1, 2))  # neighbours and empty pieces cancel out
