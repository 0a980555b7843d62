"""Which of the two fused kernels a call gets, with which protocol and which tiles."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from synth.errors import InputError
from synth.runtime.lowering.compute import ALIGNMENT, Compute
from synth.runtime.lowering.program import Access, FusedProgram, Island, compile_program
from synth.runtime.lowering.tasks import ROW_BYTES, Tiling, chunk_rows
from synth.runtime.lowering.unrolled import count_cells
from synth.schedule.cost import Timing
from synth.schedule.table import Schedule
from synth.topology.kinds import LL_SECONDS

_MOST_UNROLLED_PORTS = 300  # more would take seconds to compile
SUM_WORDS = 4  # the room of a row's sum, which its team reads for their mean

# In rows of 512 bytes for each warp, since that is what the best choice follows.
_LL_ROWS = 3  # up to this much, the data carries its flag
_ROWS_IN_FLIGHT = 16
_ROUND_ROWS = 16  # more would leave the cache, and fewer would spend more time on flags
_LEAST_ROWS = 8  # of a tile, in a call of several rounds

_HOST_WARPS = 32  # they fill the bus to host memory, and each polls across it

# A beat on the network costs tens of microseconds, so its rounds are large, and few unless they must be.
_NETWORK_ROUND_ROWS, _NETWORK_TURN_BYTES, _NETWORK_TURNS = 128, 4 << 20, 16


class Room(NamedTuple):
    """What each rank has for a call."""

    warps: int
    buffer_bytes: int
    word_bytes: int


class Unrolling(NamedTuple):
    """A call on unrolled.cu. A warp moves `rows` at a time, and a `team` shares an epilogue's mean."""

    program: FusedProgram
    rows: int
    warps: int
    team: int


class Interpreting(NamedTuple):
    """A call on interpreter.cu."""

    tiling: Tiling
    rounds: int
    warps: int

    @property
    def program(self) -> FusedProgram:
        return self.tiling.program


class KernelChooser:
    """How to run one schedule. An island's ranks come to the same choice, and all islands to equal rounds.

    `least_of_all` takes a number from every rank of the job, and returns the least. With a network, all ranks
    therefore make their choosers together.
    """

    def __init__(
        self,
        schedule: Schedule,
        compute: Compute,
        island: Island,
        room: Room,
        least_of_all: Callable[[int], int],
    ) -> None:
        self._schedule, self._island, self._room = schedule, island, room
        self._program = cache(partial(compile_program, schedule, island=island, compute=compute))
        self._timing = Timing(schedule)
        self._tiling, self._largest_round = cache(Tiling.of), cache(self._find_largest_round)
        self._hosted = bool(self._program(Access()).connections.hosted.any())
        self._warps = min(room.warps, _HOST_WARPS) if self._hosted else room.warps
        self._job_round = (
            least_of_all(self._largest_round(self._program(Access())).unit_bytes) if island.has_network else 0
        )

    def choose(self, unit_bytes: int, access: Access) -> Unrolling | Interpreting:
        program = self._program(access)
        needs_flags = bool(program.remote.any()) or self._island.has_network
        if (needs_flags or self.is_tiny(unit_bytes)) and (found := self._ll(unit_bytes)):
            return found
        if not needs_flags and (found := self._unrolling(program, unit_bytes, _ROWS_IN_FLIGHT)):
            return found
        if (largest := self._largest_round(program)).unit_bytes < self._job_round:
            return self.choose(unit_bytes, Access())
        if unit_bytes > largest.unit_bytes and not self._island.has_network:
            # Rounds run all steps side by side anyway, and links that are served in turn would idle.
            largest = self._largest_round(program := self._program(access, at_once=True))
        rounds = math.ceil(unit_bytes / (self._job_round or largest.unit_bytes))
        if self._island.has_network:
            turns = min(
                unit_bytes * self._schedule.collective.size_in_units // _NETWORK_TURN_BYTES, _NETWORK_TURNS
            )
            rounds = max(rounds, math.ceil(turns / program.slices))
        at_most = min(1 << ((unit_bytes - 1) // rounds).bit_length(), largest.unit_bytes)
        warps, least_rows = self._warps, _LEAST_ROWS if rounds > 1 or self._hosted else _LEAST_ROWS // 2
        if self._hosted:
            warps = min(
                warps, math.ceil((program.works_on @ chunk_rows(program, at_most)).max() / _LEAST_ROWS)
            )
        tiling = self._tiling(program, at_most, warps, least_rows)
        tiling = tiling if self._fits(tiling) else largest
        return Interpreting(tiling, rounds, max(1, min(tiling.most_tiles, self._warps)))

    def is_tiny(self, unit_bytes: int) -> bool:
        """Whether the LL protocol beats even direct access, so that the arrays make no difference."""
        return self._ll_cells(unit_bytes) <= self._warps and self._ll(unit_bytes) is not None

    def _ll(self, unit_bytes: int) -> Unrolling | None:
        """The LL protocol, if it beats flags. It saves their fences, and sends twice the bytes."""
        if self._island.has_network or self._hosted:  # it would poll all the data across the bus
            return None
        schedule, program, cells = self._schedule, self._program(Access()), self._ll_cells(unit_bytes)
        loaded, empty = (
            self._timing.seconds(each * schedule.collective.size_in_units) for each in (unit_bytes, 0)
        )
        pays = (
            _rows(program, unit_bytes) <= self._warps // _pieces(program) * _LL_ROWS
            and cells * 2 * ROW_BYTES <= self._room.word_bytes
            and loaded - empty <= LL_SECONDS * schedule.depth
        )
        return self._unrolling(program, unit_bytes, 1) if pays else None

    def _ll_cells(self, unit_bytes: int) -> int:
        program = self._program(Access())
        return _rows(program, unit_bytes) * program.slices * count_cells(program)

    def _unrolling(self, program: FusedProgram, unit_bytes: int, in_flight: int) -> Unrolling | None:
        """Every slice of every chunk gets the same number of warps."""
        instructions, longest, pieces = program.instructions, _rows(program, unit_bytes), _pieces(program)
        ports, (wire, epilogue) = np.bincount(instructions.rank, instructions.ports), program.compute
        line, has_mean = program.compute.line_bytes, bool(epilogue and epilogue.trace.has_mean)
        if pieces > self._warps or ports.max(initial=0) > _MOST_UNROLLED_PORTS:
            return None
        if wire or line % (ROW_BYTES if has_mean else ALIGNMENT):
            return None
        warps = min(longest, self._warps // pieces)
        most_rows = in_flight // max(
            int(instructions.operands.max(initial=1)), 2 * len(epilogue.arrays if epilogue else ())
        )
        # Each number of rows is a kernel of its own, so there are few.
        rows, team = min(1 << (longest // warps).bit_length() - 1, max(1, most_rows)), 1
        if has_mean:
            rows = math.gcd(1 << rows.bit_length() - 1, line // ROW_BYTES)
            team = line // ROW_BYTES // rows
            # Their words lie in the upper half of the area.
            sums = 16 * SUM_WORDS * pieces * warps * rows
            cells = count_cells(program) * longest * program.slices * 2 * ROW_BYTES
            if team > warps or 2 * max(sums, cells) > self._room.word_bytes:
                return None
        return Unrolling(program, rows, pieces * (warps - warps % team), team)

    def _find_largest_round(self, program: FusedProgram) -> Tiling:
        rows = (
            self._room.warps * _NETWORK_ROUND_ROWS if self._island.has_network else self._warps * _ROUND_ROWS
        )
        unit_bytes = math.ceil(rows / max((program.works_on @ chunk_rows(program, 1)).mean(), 1e-9))
        while not self._fits(tiling := Tiling.of(program, unit_bytes, self._warps, _LEAST_ROWS)):
            if (unit_bytes := unit_bytes * 3 // 4) < 16:
                raise InputError(
                    f"the schedule needs {tiling.buffer_bytes:,} bytes of receive buffers, more than the "
                    "fused kernel has with so few blocks; raise max_blocks, or use the nccl backend"
                )
        return tiling

    def _fits(self, tiling: Tiling) -> bool:
        return tiling.buffer_bytes <= self._room.buffer_bytes and 8 * tiling.flags <= self._room.word_bytes


def _pieces(program: FusedProgram) -> int:
    """On the rank that has most."""
    return max(1, int(program.works_on.sum(axis=1).max())) * program.slices


def _rows(program: FusedProgram, unit_bytes: int) -> int:
    """Of the longest piece."""
    longest = int(
        np.diff(program.slots.borders(program.slices, unit_bytes, program.compute.grain), axis=0).max()
    )
    return max(1, math.ceil(longest / ROW_BYTES))
