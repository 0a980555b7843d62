"""From a caller's arrays to a checked `Call`, or to a refusal that says what is wrong with them."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from synth.errors import InputError
from synth.runtime.backends.base import CACHED_PLANS, Call, Shape, title
from synth.runtime.buffers import DTYPES, HOST, SOME_GPU, Buffer, check_op, describe
from synth.runtime.lowering.compute import Compute
from synth.runtime.lowering.epilogue import EpilogueCode
from synth.runtime.lowering.wires import Narrowing
from synth.runtime.startup.tuning import Choice
from synth.schedule.cost import Timing
from synth.schedule.dataflow import Dataflow, buffer_blocks, slots_of
from synth.schedule.sets import ScheduleSet

TIMED_TYPE = DTYPES["float32"]
_LINES_PER_PIECE = 8  # from here on, whole lines hardly change the shares


class Role:
    """One rank's part in one collective: the units in its two buffers, and its dataflow in each schedule."""

    def __init__(self, schedules: ScheduleSet, rank: int) -> None:
        self.schedules, self.rank, self.name = schedules, rank, title(schedules.collective)
        self.flows = [Dataflow.of(schedule, rank) for schedule in schedules.schedules]
        self.starts = schedules.starts
        self.choices: tuple[Choice, ...] = ()  # one for each start; the communicator sets them
        collective = schedules.collective
        inputs, outputs = buffer_blocks(collective, rank)
        self.inputs, self.outputs = (int(collective.units(buffer).sum()) for buffer in (inputs, outputs))
        # A rank that at most relays must still learn the length and the type of a unit.
        self.passed_inputs = self.inputs or int(not self.outputs)
        self.most_units = max(self.passed_inputs, self.outputs)
        self.blocks_in_size = collective.size_in_units
        self.allows_in_place = not collective.custom
        self.one_array_serves = self.allows_in_place and (
            collective.blocks == 1 or collective.name == "alltoall"
        )
        # In place, a block that is in both buffers has one address: the output starts this many blocks on.
        both, source, target = np.intersect1d(inputs, outputs, return_indices=True)
        self.in_place_shift = int((source - target).sum())
        own = target[collective.contributor_count(both) == 1].tolist() if self.allows_in_place else []
        self.own_block = (own[0], own[0] + 1) if own else (0, 0)

    def timed_sizes(self, sizes: Iterable[int]) -> list[int]:
        """The sizes, rounded up so that each unit has whole elements."""
        unit = self.blocks_in_size * TIMED_TYPE.itemsize
        return sorted({-(-size // unit) * unit for size in sizes})


def checked_call(
    role: Role, source: Buffer | None, target: Buffer | None, op: str, stream: int, choice: Choice | None
) -> tuple[str, Call]:
    """The call, and the name of the backend that is to run it: that of `choice`, or the best for its size."""
    check_op(op)
    known, blocks = (source, role.passed_inputs) if source else (target, role.outputs)
    assert known, "every rank passes an input or an output"
    length, dtype = known.length // blocks, known.dtype
    if known.length % blocks:
        parts = "units" if role.schedules.collective.custom else "ranks"
        raise InputError(f"{known.length} elements do not divide among {blocks} {parts}; pad them")
    block_bytes = length * dtype.itemsize
    input_at, input_bytes = (source.address if source else 0), role.inputs * block_bytes
    output_at, output_bytes, in_place = 0, role.outputs * block_bytes, False
    if target:
        if target.length != role.outputs * length or target.dtype != dtype:
            raise InputError(
                f"recv has {target.length} elements of {target.dtype}, "
                f"but send calls for {role.outputs * length} of {dtype}"
            )
        if not target.writable:
            raise InputError("the array for the result is read-only; pass a writable one as recv")
        output_at = target.address
        in_place = input_at < output_at + output_bytes and output_at < input_at + input_bytes
        if in_place and not role.allows_in_place:
            raise InputError("send and recv overlap; a custom collective needs two separate arrays")
        if in_place and output_at != input_at + role.in_place_shift * block_bytes:
            raise InputError(
                "send and recv overlap; in place, the smaller is this rank's block of the larger"
            )
    size = role.blocks_in_size * block_bytes
    backend, schedule = choice or role.choices[bisect_right(role.starts, size) - 1]
    flow = role.flows[schedule]
    shape = Shape(
        flow, role.rank, length, dtype, in_place, Compute(Narrowing.of(flow.schedule.wire, dtype, op))
    )
    busy_on = tuple(buffer.busy_on for buffer in (source, target) if buffer and buffer.busy_on)
    own = role.own_block[0] * block_bytes, role.own_block[1] * block_bytes
    return backend, Call(
        shape, op, size, input_at, input_bytes, output_at, output_bytes, stream, busy_on, own
    )


def with_epilogue(role: Role, shape: Shape, code: EpilogueCode) -> Shape:
    """The schedule follows from the size alone, never from tuning, since it decides who owns what."""
    size = shape.block_length * shape.dtype.itemsize
    number = bisect_right(role.schedules.starts, size) - 1
    if code.line_bytes:
        number = _best_for_lines(role.schedules, number, size, size // code.line_bytes)
    return shape._replace(flow=role.flows[number], compute=Compute(epilogue=code))


@lru_cache(CACHED_PLANS)
def _best_for_lines(schedules: ScheduleSet, usual: int, size: int, lines: int) -> int:
    """Few lines cannot be cut into many pieces, so a schedule for smaller calls may be the faster."""

    def seconds(number: int) -> float:
        schedule = replace(schedules.schedules[number].expanded(), wire=None)
        borders = slots_of(schedule, 0, np.arange(schedule.chunks)).borders(schedule.slices, lines, 1)
        share = np.diff(borders, axis=0)[0].max(axis=1) * schedule.slices / lines
        # Rounded, so that all ranks agree whatever their processors.
        return float(f"{Timing(replace(schedule, share=share)).seconds(size):.3g}")

    schedule = schedules.schedules[usual]
    if not usual or lines >= _LINES_PER_PIECE * schedule.chunks * schedule.slices:
        return usual
    return min(range(usual, -1, -1), key=seconds)


def stand_in(role: Role, call: Call, spare: int) -> Call:
    """For a call of no elements, one of an element per unit, on `spare` memory. Its `size` stays 0.

    If it did nothing, a rank that has elements would take this rank's next call for its partner.
    """
    itemsize = call.shape.dtype.itemsize
    return call._replace(
        shape=call.shape._replace(block_length=1, in_place=False),
        input=spare,
        input_bytes=role.inputs * itemsize,
        output=spare + role.most_units * itemsize,
        output_bytes=role.outputs * itemsize,
    )


def buffer_on(device: int, name: str, array: Any, stream: int) -> Buffer:
    """The caller's argument `name`, which must lie on `device`."""
    try:
        buffer = describe(array, stream)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    # An empty array has no memory, and so no device that could be trusted.
    if buffer.device != device and buffer.length and not (buffer.device == SOME_GPU and device != HOST):
        here, there = (
            {HOST: "the host", SOME_GPU: "a GPU"}.get(at, f"GPU {at}") for at in (buffer.device, device)
        )
        raise InputError(f"{name} is on {here}; move it to {there}, where this communicator runs")
    return buffer
