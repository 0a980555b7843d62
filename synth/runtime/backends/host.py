"""Executing plans on host memory with NumPy. A subclass only has to move a step's messages."""

from __future__ import annotations

import ctypes
from abc import abstractmethod
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from synth.errors import InputError
from synth.runtime.backends.base import CACHED_PLANS, Backend, Call, Shape
from synth.runtime.bootstrap.group import CommunicationError, Group
from synth.runtime.bootstrap.threads import ThreadGroup
from synth.runtime.buffers import HOST, DType
from synth.runtime.lowering.epilogue import Extent
from synth.runtime.lowering.plan import OFFSET_BITS, OFFSET_MASK, PACKED, ROUNDED, Combines, Message

Array: TypeAlias = NDArray[Any]
Parcels: TypeAlias = list[tuple[int, Array]]
"""Pairs of a peer and the memory to send to it, or to receive into."""

_UFUNCS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum, "avg": np.add}


class HostBackend(Backend):
    on_gpu = False
    device = HOST

    def __init__(self, group: Group, peers: set[int], timeout: float, max_blocks: int | None = None) -> None:
        self.rank, self.ranks, self.timeout = group.rank, group.size, timeout
        self._plan = lru_cache(CACHED_PLANS)(Shape.plan)

    @abstractmethod
    def transfer(self, sends: Parcels, receives: Parcels, call: Call, step: int) -> None:
        """Move the messages of one step. On return, all of that memory may be used again."""

    def run(self, call: Call) -> None:
        plan, dtype = self._plan(call.shape), call.shape.dtype
        areas = (
            view(call.input, call.input_bytes, dtype),
            view(call.output, call.output_bytes, dtype),
            np.empty(plan.scratch, dtype),
        )

        def parcels(messages: list[Message]) -> Parcels:
            return [(peer, areas[area][offset : offset + length]) for peer, area, offset, length in messages]

        with np.errstate(all="ignore"):
            for step in plan.steps:
                self.transfer(parcels(step.sends), parcels(step.receives), call, step.number)
                for row in step.combines:
                    self._combine(plan.combines, row, areas, call)

    def _combine(self, combines: Combines, row: int, areas: tuple[Array, ...], call: Call) -> None:
        length, op, dtype, wire = (
            int(combines.length[row]),
            call.op,
            call.shape.dtype,
            call.shape.compute.wire,
        )

        def places(first: Array, addresses: Array) -> list[tuple[int, Array]]:
            return [
                (address, areas[address >> OFFSET_BITS & 3][address & OFFSET_MASK :])
                for address in addresses[first[row] : first[row + 1]].tolist()
            ]

        def read(address: int, memory: Array) -> Array:
            if wire and address & PACKED:
                return wire.unpack(memory.view(np.uint8), length, dtype)
            return wire.rounded(memory[:length]) if wire and address & ROUNDED else memory[:length]

        operands = [read(*place) for place in places(combines.first_operand, combines.operands)]
        result = operands[0]
        if len(operands) > 1:
            # As on the GPU, the two half types are combined in float32 and rounded once.
            wide = np.dtype(np.float32 if result.itemsize == 2 else result.dtype)
            if op == "avg" and wide.kind == "f":
                halvings = combines.halvings[combines.first_operand[row] :][: len(operands)].tolist()
                operands = [
                    np.multiply(each, 0.5**times, dtype=wide)
                    for each, times in zip(operands, halvings, strict=True)
                ]
            result = operands[0].astype(wide)
            for operand in operands[1:]:
                _UFUNCS[op](result, operand.astype(wide, copy=False), out=result)
            if op == "avg" and (count := int(combines.divisor[row])):
                result = average(result, count)
        result = result.astype(dtype, copy=False)
        if call.arguments and combines.divisor[row]:
            result = _finished(result, int(combines.position[row]), call)
        for address, memory in places(combines.first_target, combines.targets):
            if wire and address & PACKED:
                packed = wire.pack(result)
                memory.view(np.uint8)[: len(packed)] = packed
            else:
                memory[:length] = wire.rounded(result) if wire and address & ROUNDED else result

    def synchronize(self) -> None:
        """Calls on the host are done when they return."""

    def close(self, *, abort: bool) -> None:
        self._plan.cache_clear()

    def upload(self, array: Array) -> Array:
        return array.copy()

    def download(self, array: Any) -> Array:
        return np.asarray(array)

    def versions(self) -> dict[str, str]:
        return {"NumPy": np.__version__}


class NumpyBackend(HostBackend):
    """All ranks are threads of one process, and a message is a copy."""

    def __init__(self, group: Group, peers: set[int], timeout: float, max_blocks: int | None = None) -> None:
        if not isinstance(group, ThreadGroup):
            raise InputError("the numpy backend runs all ranks in one process; start them with run_threads")
        super().__init__(group, peers, timeout)
        self._group = group
        self._channel = group.exchange(id(self), "open a channel", timeout)[0]

    def transfer(self, sends: Parcels, receives: Parcels, call: Call, step: int) -> None:
        name = call.shape.flow.collective.name
        label = name, call.size, call.shape.dtype, call.work, step
        for peer, data in sends:
            self._group.post(peer, self._channel, (label, data.copy()))
        for peer, memory in receives:
            theirs, data = self._group.collect(
                peer, self._channel, f"send step {step} of {name}", self.timeout
            )
            if theirs != label:
                mine, other = (
                    "step {4} of {0} ({1} bytes of {2}, {3})".format(*at) for at in (label, theirs)
                )
                raise CommunicationError(
                    f"rank {self.rank} is in {mine}, but rank {peer} in {other}; all must make the same calls"
                )
            memory[:] = data


def _finished(total: Array, position: int, call: Call) -> Array:
    """The epilogue of the sums from element `position` on."""
    given, code, itemsize = call.arguments, call.shape.compute.epilogue, total.itemsize
    assert given
    assert code
    shape, starts = (-1, code.line_bytes // itemsize or len(total)), {Extent.WHOLE: position}
    if given.owned:
        start, skipped = view(given.owned.address, 8 * given.owned.length, given.owned.dtype).reshape(-1, 2).T
        starts[Extent.SHARD] = position - skipped[start <= position * itemsize][-1] // itemsize
    parts = {}
    for (name, extent, _), array in zip(code.arrays, given.arrays, strict=True):
        whole = view(array.address, array.length * array.dtype.itemsize, array.dtype)
        if extent is Extent.COLUMNS:  # in full, as what is made from it may be changed in place
            parts[name] = np.broadcast_to(whole, total.reshape(shape).shape)
        else:
            parts[name] = whole[starts[extent] :][: len(total)].reshape(shape)
    wide = {name: part.astype(np.float32) for name, part in parts.items()}
    numbers = {name: np.float32(number) for name, number in given.numbers.items()}
    result = total.astype(np.float32).reshape(shape)
    result[...] = given.function(result, **wide, **numbers)
    for name in code.trace.written:
        parts[name][...] = wide[name]
    return result.ravel()


def view(address: int, size: int, dtype: DType) -> Array:
    memory = memoryview((ctypes.c_char * size).from_address(address))
    return np.frombuffer(memory, dtype) if size else np.empty(0, dtype)


def halving(count: int) -> float:
    """The power of two that keeps the sum of `count` floats in range, for an average."""
    return 0.5 ** (count - 1).bit_length()


def average(total: Array, count: int) -> Array:
    if total.dtype.kind == "f":
        return total / (count * halving(count))
    wide = total.astype(np.int64)
    return np.asarray((wide - np.fmod(wide, count)) // count)  # toward zero, as in C and NCCL
