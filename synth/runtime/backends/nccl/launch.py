"""The host's side of the kernels beside NCCL: how they are compiled, and the tables that they read."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import cupy
import numpy as np

from synth.arrays import Ints
from synth.runtime.backends.base import Call
from synth.runtime.backends.cuda import CallOrder, Stream
from synth.runtime.backends.kernels import source, with_elements
from synth.runtime.buffers import DType
from synth.runtime.lowering.compute import Compute
from synth.runtime.lowering.plan import OFFSET_BITS, Combines

THREADS = 256
_WARP_BYTES = 1024

LARGEST_REPLAYED = 1 << 20
"""Up to this size, two extra copies cost less than the host's time to enqueue the steps."""

RING_CALLS = 4096
_THREADS, _BYTES_PER_BLOCK = 256, 16 << 10


def warp_bytes(compute: Compute) -> int:
    """What a warp takes of a combine: whole grains."""
    return _WARP_BYTES + -_WARP_BYTES % compute.grain


def combine_source(dtype: DType, op: str, compute: Compute) -> str:
    sizes = {"THREADS": THREADS, "WARP_BYTES": warp_bytes(compute), "OFFSET_BITS": OFFSET_BITS}
    return with_elements(["combine.cu"], dtype, op, compute, **sizes)


@cache
def combine_kernel(dtype: DType, op: str, compute: Compute) -> Any:
    return cupy.RawKernel(combine_source(dtype, op, compute), "combine", ("--std=c++17",))


@cache
def guard_kernel() -> Any:
    kernel = cupy.RawKernel(source(["spoil.cuh", "guard.cu"]), "guard")
    kernel.compile()
    return kernel


class CombineRows(NamedTuple):
    """The kernel's rows and then its addresses, as one array; and the first tile of each row."""

    words: Ints
    addresses_at: int
    first_tile: Ints

    @classmethod
    def of(cls, combines: Combines, itemsize: int, compute: Compute) -> CombineRows:
        tile_bytes = THREADS // 32 * warp_bytes(compute)
        first_tile = np.append(0, np.cumsum(-(-combines.length * itemsize // tile_bytes)))
        rows = np.column_stack(
            [
                first_tile,
                np.append(combines.length, 0),
                np.append(combines.position, 0),
                np.append(combines.divisor, 0),
                combines.first_operand,
                combines.first_target + len(combines.operands),
            ]
        )
        operands = combines.operands | combines.halvings << OFFSET_BITS + 4
        words = np.concatenate([rows.ravel(), operands, combines.targets], dtype=np.int64)
        return cls(words, rows.size * words.itemsize, first_tile)


def staging_source() -> str:
    return source(["staging.cu"], RING_CALLS=RING_CALLS)


class Staging:
    """Fixed buffers for the graphs that the backend replays."""

    def __init__(self, order: CallOrder) -> None:
        self.memory = cupy.cuda.Memory(2 * LARGEST_REPLAYED)
        self._state = order.table(np.zeros(3, np.uint64))
        self._pinned = cupy.cuda.alloc_pinned_memory(16 * (1 + RING_CALLS))
        self._ring = np.frombuffer(self._pinned, np.uint64, 2 * (1 + RING_CALLS)).data
        self._ring[0] = self._posted = 0
        self._module = cupy.RawModule(code=staging_source())
        self._in, self._out = map(self._module.get_function, ("stage_in", "stage_out"))

    @property
    def is_full(self) -> bool:
        return self._posted - self._ring[0] >= RING_CALLS

    def post(self, call: Call) -> None:
        """Name the arrays of the next replay."""
        at = 2 * (1 + self._posted % RING_CALLS)
        self._ring[at], self._ring[at + 1] = call.input, call.output
        self._posted += 1

    def around(self, call: Call, enqueue: Callable[[Call], None]) -> None:
        """While capturing: the call on these buffers, between the copies from and to the posted arrays."""
        staged = call._replace(input=self.memory.ptr, output=self.memory.ptr + LARGEST_REPLAYED)

        def copy(kernel: cupy.RawKernel, address: int, size: int) -> None:
            arguments = self._pinned.ptr, self._state.data.ptr, address, size
            kernel((1 + size // _BYTES_PER_BLOCK,), (_THREADS,), arguments, stream=Stream(call.stream))

        copy(self._in, staged.input, call.input_bytes)
        enqueue(staged)
        copy(self._out, staged.output, call.output_bytes)
