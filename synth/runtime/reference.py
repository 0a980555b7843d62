"""Random inputs, and the results that they must give, worked out without any schedule."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from synth.collective import Collective
from synth.runtime.buffers import DType
from synth.runtime.lowering.wires import Narrowing
from synth.schedule.dataflow import buffer_blocks
from synth.schedule.sets import ScheduleSet
from synth.schedule.wire import WIRES

Array: TypeAlias = NDArray[Any]

PERIOD = 16381
"""A block's data repeats after this many elements, so that a rank need not make all ranks' whole inputs.
It is prime, so that a piece in the wrong place does not match by its alignment."""

_PERIODS_AT_ONCE = 256


class ReferenceData:
    """One rank's input for units up to `longest` elements, and the range in which each output must lie.

    The range is a single value, except where floats are summed or multiplied: then it allows what rounding
    in any order can do, and the narrow wires of `schedules`.
    """

    def __init__(
        self,
        collective: Collective,
        rank: int,
        dtype: DType,
        op: str,
        longest: int,
        schedules: ScheduleSet | None = None,
    ) -> None:
        self._rounding = _wire_error(schedules, dtype, op) if schedules else 0.0
        self.collective, self.dtype, self.op = collective, dtype, op
        self._period = min(
            PERIOD, max(longest, 1) * int(collective.units(np.arange(collective.blocks)).max(initial=1))
        )
        inputs, outputs = buffer_blocks(collective, rank)
        self._input_units, self._output_units = collective.units(inputs), collective.units(outputs)
        self._patterns = [self._pattern(rank, block) for block in inputs.tolist()]
        self._ranges = [self._range(block) for block in outputs.tolist()]

    def input(self, length: int) -> Array:
        return np.concatenate(
            [np.empty(0, self.dtype), *map(np.resize, self._patterns, self._input_units * length)]
        )

    def poison(self, length: int) -> Array:
        """An output that nothing has written: NaN, or all bits set."""
        return np.full(self._output_units.sum() * length * self.dtype.itemsize, 0xFF, np.uint8).view(
            self.dtype
        )

    def wrong(self, output: Array) -> int:
        """The number of elements out of range."""
        right = 0
        ends = np.cumsum(self._output_units)
        blocks = np.split(output, ends[:-1] * (len(output) // ends[-1])) if self._ranges else []
        for block, (low, high) in zip(blocks, self._ranges, strict=True):
            for periods in _periods(block):
                values, width = periods.astype(low.dtype), periods.shape[1]
                right += int(np.count_nonzero((low[:width] <= values) & (values <= high[:width])))
        return len(output) - right

    def _pattern(self, rank: int, block: int) -> Array:
        random = np.random.default_rng([rank, block])
        if self.dtype.kind in "iu":
            bits = np.frombuffer(random.bytes(self._period * self.dtype.itemsize), self.dtype)
            return bits | 1 if self.op == "prod" else bits  # even factors would soon leave only zeros
        # Near 1 in size, so that no contribution drowns in the others' rounding and no product overflows.
        spread = min(1.0, 2 / self.collective.ranks**0.5)
        values = random.choice([-1, 1], self._period) * 2 ** random.uniform(-spread, spread, self._period)
        return np.asarray(values.astype(self.dtype))

    def _range(self, block: int) -> tuple[Array, Array]:
        everyone = np.arange(self.collective.ranks)
        ranks = everyone[self.collective.contributes(np.array(block), everyone)].tolist()
        parts = np.array([self._pattern(rank, block) for rank in ranks])
        if self.dtype.kind in "iu":
            exact = _REDUCTIONS[self.op].reduce(parts, dtype=self.dtype)
            if self.op == "avg":
                exact = np.array(
                    [abs(x) // len(ranks) * (1 if x > 0 else -1) for x in exact.tolist()], self.dtype
                )
            return exact, exact
        parts = parts.astype(np.float64)
        if self.op == "avg":
            parts /= len(ranks)
        result = _REDUCTIONS[self.op].reduce(parts)
        if len(ranks) == 1 or self.op in ("min", "max"):
            return result, result
        scale = np.abs(result) if self.op == "prod" else np.abs(parts).sum(axis=0)
        error = scale * ((1 + float(np.spacing(self.dtype.type(1)))) ** len(ranks) * (1 + self._rounding) - 1)
        return result - error, result + error


_REDUCTIONS = {"sum": np.add, "avg": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}


def _wire_error(schedules: ScheduleSet, dtype: DType, op: str) -> float:
    """Relative to the sum of the inputs' sizes. Each is rounded at most once a step, and once a rank."""
    errors = [
        (1 + WIRES[each.wire.name].error) ** min(each.depth, each.collective.ranks) - 1
        for each in schedules.schedules
        if each.wire and Narrowing.of(each.wire, dtype, op)
    ]
    return max(errors, default=0.0)


def _periods(block: Array) -> Iterator[Array]:
    """The block as matrices of bounded size whose rows each begin a period."""
    whole = len(block) // PERIOD * PERIOD
    for start in range(0, whole, PERIOD * _PERIODS_AT_ONCE):
        yield block[start : min(start + PERIOD * _PERIODS_AT_ONCE, whole)].reshape(-1, PERIOD)
    yield block[None, whole:]
