"""Dealing a rank's instructions to the warps of interpreter.cu.

A large call cuts each slice into *rounds*, so that its buffers stay small. Every round runs the table a step
behind the last, just as slices do, which never adds to the time on a link. A chunk's part of a round is cut
into *tiles*, more for a larger chunk. One warp does all that its rank does with one tile:

    | round 0                          | round 1                          |
    | tile 0 | tile 1 | tile 2 | tile 3 | tile 0 | tile 1 | tile 2 | tile 3 |       one slice of one chunk

A *task* is one instruction on one tile. Each tile of a connection has its own flags and its own ring of cells
in the receive buffer, so no warp waits for more than its own data, and no barrier separates the steps.

The kernel fits the tiles to the call, so one table serves all sizes up to the one that it was made for.
"""

from __future__ import annotations

import heapq
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from synth.arrays import Floats, Ints
from synth.runtime.lowering.network import MessageRing
from synth.runtime.lowering.program import UNCONNECTED, FusedProgram, Storage

ROW_BYTES = 512  # what a warp moves in one access
FIRST_FLAG = 256 * 32  # those before it end a call, one for each block and rank
NO_STEP = 0xFFFF
_ROWS_PER_WAIT = 16  # a task's flags take about as long as moving this many rows

TASK = np.dtype(
    [(name, "f8") for name in ("start", "end")]
    + [("units_and_divisor", "u8"), ("per_tile", "f8")]
    + [(name, "u2") for name in ("tile", "tiles", "step", "next_step")]
    + [("next", "u4"), ("cell_rows", "u2"), ("operands", "u1"), ("ports", "u1")]
)
PORT = np.dtype([("place", "u8"), ("awaits", "u4"), ("signals", "u4")])
_PLACE_SHIFTS = 0, 37, 38, 51, 52, 54, 59  # offset, is_narrow, cells, reused, memory, owner, peer
_HALVINGS_SHIFT = 27
_HOST_FLAG_SPACING = 16  # a line each, since accesses to one line of host memory take turns
_MOST_UNFAIR = 1.5
_NOBODY = 31  # the owner of a port that only sets a flag


class Tasks(NamedTuple):
    """Task w is the first of warp w, and each names the next. All have room for `width` ports."""

    table: NDArray[Any]
    warps: int
    width: int


@dataclass(frozen=True, eq=False)
class Tiling:
    """How all ranks cut a round of up to `unit_bytes` per unit, and where its cells and flags lie."""

    program: FusedProgram
    unit_bytes: int
    tiles: Ints  # per chunk
    cell_rows: Ints
    cells: Ints  # per connection, for each tile
    offset: Ints
    data_flag: Ints  # at the receiver, or 0
    room_flag: Ints  # at the sender, or 0
    buffer_bytes: int  # on the rank that needs most
    flags: int
    most_tiles: int

    @classmethod
    def of(cls, program: FusedProgram, unit_bytes: int, warps: int, least_rows: int) -> Tiling:
        instructions, (source, user, buffered, _, holder) = program.instructions, program.connections
        rows = chunk_rows(program, unit_bytes)
        tiles = _count_tiles(program, rows, warps, least_rows)
        if line := program.compute.line_bytes / ROW_BYTES:
            # A round may gain a line and a half by rounding, and a tile one more.
            tiles = np.minimum(tiles, np.ceil(rows / line).astype(np.int64))
            lines = np.where(tiles == 1, np.floor(rows / line + 1.501), np.ceil((rows / line + 3) / tiles))
            cell_rows = np.ceil(lines * line).astype(np.int64)
        else:
            # A piece may gain a grain by rounding, and begins and ends inside rows.
            cell_rows = np.ceil((rows + 3 + bool(program.compute.wire)) / tiles).astype(np.int64)

        chunk, sender, receiver = (
            instructions.chunk[source],
            instructions.rank[source],
            instructions.rank[user],
        )
        remote = program.remote
        waiting = instructions.step[user] - instructions.step[source]
        cells = np.zeros(len(source), np.int64)
        np.maximum.at(cells, holder, np.where(buffered, waiting + 1, 0))
        offset, buffer_bytes = _packed(cells * (tiles * cell_rows)[chunk] * ROW_BYTES, program.holding_memory)
        wanted = np.append(remote, remote & buffered) * np.tile(tiles[chunk] * _spacing(program), 2)
        first, flags = _packed(wanted.astype(np.int64), np.append(receiver, sender))
        data_flag, room_flag = np.where(wanted, FIRST_FLAG + first, 0).reshape(2, -1)
        places = cells[holder], offset[holder], data_flag, room_flag
        most = int((program.works_on @ tiles).max())
        return cls(program, unit_bytes, tiles, cell_rows, *places, buffer_bytes, FIRST_FLAG + flags, most)

    def tasks(self, rank: int, warps: int, messages: MessageRing) -> Tasks:
        instructions, slots = self.program.instructions, self.program.slots
        mine = np.flatnonzero(instructions.rank == rank)
        instruction, tile = _repeated(mine, self.tiles[instructions.chunk[mine]])
        chunk, step = instructions.chunk[instruction], instructions.step[instruction]
        rows = (chunk_rows(self.program, self.unit_bytes) / self.tiles)[chunk]
        _, whose = np.unique(chunk * (1 << 16) + tile, return_inverse=True)
        warp = _dealt(np.bincount(whose, rows * instructions.ports[instruction] + _ROWS_PER_WAIT), warps)[
            whose
        ]

        # Within a step, each warp starts at another chunk, and so on another link.
        order = np.lexsort((instruction, (chunk - warp) % len(self.tiles), step, warp))
        is_first = np.diff(warp[order], prepend=-1) != 0
        number = np.argsort(np.argsort(~is_first, kind="stable"))
        is_last = np.append(is_first[1:], True)[: len(order)]
        instruction, tile, chunk, step = instruction[order], tile[order], chunk[order], step[order]

        width = int(instructions.ports[mine].max(initial=1))
        table = np.zeros(max(len(order), 1), [("task", TASK), ("ports", PORT, (width,))])
        fields = {
            "start": slots.start[chunk],
            "end": slots.end[chunk],
            "units_and_divisor": slots.units[chunk] | instructions.divisor[instruction] << 48,
            "per_tile": 1 / self.tiles[chunk],
            "tile": tile,
            "tiles": self.tiles[chunk],
            "step": step,
            "next_step": np.where(is_last, NO_STEP, np.roll(step, -1)),
            "next": np.roll(number, -1),
            "cell_rows": self.cell_rows[chunk],
            "operands": instructions.operands[instruction],
            "ports": instructions.ports[instruction],
        }
        for name, column in fields.items():
            table["task"][name][number] = column
        task, position = _repeated(np.arange(len(order)), instructions.ports[instruction])
        table["ports"][number[task], position] = self._ports(
            instruction[task], tile[task], position, messages
        )
        return Tasks(table, int(is_first.sum()), width)

    def _ports(self, instruction: Ints, tile: Ints, position: Ints, messages: MessageRing) -> NDArray[Any]:
        instructions, connections = self.program.instructions, self.program.connections
        first = np.cumsum(instructions.ports) - instructions.ports
        memory, owner, offset, connection, halvings, is_narrow = (
            column[first[instruction] + position] for column in self.program.ports
        )
        reads, connected = position < instructions.operands[instruction], connection != UNCONNECTED

        def of_connection(column: Ints) -> Ints:
            return np.append(column, 0)[connection]

        cells = of_connection(self.cells)
        ring_bytes = cells * self.cell_rows[instructions.chunk[instruction]] * ROW_BYTES
        hosted, in_message = memory == Storage.HOST, memory == Storage.MESSAGE
        memory = np.where(hosted, Storage.BUFFER, memory)
        offset = np.where(memory == Storage.BUFFER, of_connection(self.offset) + tile * ring_bytes, offset)
        cells[in_message] = self.program.transfers.step[offset[in_message]] % messages.cells
        offset[in_message] = messages.offset[offset[in_message]]
        ends = (of_connection(instructions.rank[end]) for end in connections[:2])
        peer = np.where(connected, np.where(reads, *ends), owner)
        # The kernel lists a rank's own host memory after its peers.
        writer = np.where(of_connection(connections.holder) == connection, self.program.ranks, _NOBODY)
        owner = np.where(hosted & ~reads, writer, owner)
        data, room = (
            flag + tile * (flag > 0) * of_connection(_spacing(self.program))
            for flag in map(of_connection, (self.data_flag, self.room_flag))
        )
        reused = (memory == Storage.BUFFER) | in_message | (connected & ~reads)

        ports = np.zeros(len(position), PORT)
        for column, shift in zip(
            (offset, is_narrow, cells, reused, memory, owner, peer), _PLACE_SHIFTS, strict=True
        ):
            ports["place"] |= column.astype(np.uint64) << np.uint64(shift)
        ports["awaits"] = np.where(reads, data, room)
        ports["signals"] = np.where(reads, room, data) | halvings << _HALVINGS_SHIFT
        return ports


def chunk_rows(program: FusedProgram, unit_bytes: int) -> Floats:
    """The rows in one slice of each chunk, which are never none."""
    slots = program.slots
    return np.maximum(
        (slots.end - slots.start) * slots.units * (unit_bytes / program.slices / ROW_BYTES), 1e-30
    )


def _count_tiles(program: FusedProgram, rows: Floats, warps: int, least_rows: int) -> Ints:
    """Per chunk. One for each warp of the busiest rank, and more where one would be too much work."""
    instructions, works_on = program.instructions, program.works_on
    tile_rows = max(1.0, (works_on @ rows).max() / warps) * (1 + 1e-9)
    while (works_on @ (tiles := np.ceil(rows / tile_rows))).max() > warps and tiles.max() > 1:
        tile_rows *= 1.02
    if program.on_a_mesh:  # a warp with several tiles would serve their links in turn, and let each idle
        return np.asarray(tiles, np.int64)
    work = np.zeros(works_on.shape)
    np.add.at(work, (instructions.rank, instructions.chunk), instructions.ports * rows[instructions.chunk])
    fair = np.ceil(work.max(axis=0) / work.sum(axis=1).max() * warps - 1e-9)
    fair = np.where(fair > _MOST_UNFAIR * tiles, np.minimum(fair, rows // least_rows), 0)
    return np.asarray(np.maximum(tiles, fair), np.int64)


def _spacing(program: FusedProgram) -> Ints:
    """Per connection, the words from one of its flags to the next."""
    return np.where(program.connections.hosted, _HOST_FLAG_SPACING, 1)


def _packed(size: Ints, rank: Ints) -> tuple[Ints, int]:
    """Where each item starts if those of a rank lie end to end, and the most that any rank holds."""
    offset = np.zeros(len(size), np.int64)
    for each in np.unique(rank):
        offset[rank == each] = np.cumsum(size[rank == each]) - size[rank == each]
    return offset, int((offset + size).max(initial=0))


def _repeated(items: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """Each item `counts` times, and beside it the numbers from 0."""
    return items.repeat(counts), np.arange(counts.sum()) - (np.cumsum(counts) - counts).repeat(counts)


def _dealt(work: NDArray[Any], warps: int) -> Ints:
    """The warp of each item: the largest first, each to the warp that has least so far."""
    loads, warp = [(0.0, number) for number in range(warps)], np.zeros(len(work), np.int64)
    for item in np.argsort(-work, kind="stable").tolist():
        load, warp[item] = loads[0]
        heapq.heapreplace(loads, (load + work[item], loads[0][1]))
    return warp
