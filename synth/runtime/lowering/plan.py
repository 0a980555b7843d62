"""The plan of the backends that go step by step: what one rank does in one call, down to addresses.

A *piece* is one slice of one chunk. A block is cut into slices, and each slice into the chunks' shares:

    | slice 0            | slice 1            |
    | chunk a  | chunk b | chunk a  | chunk b |

A piece is read from the input until it is first written. From then on its *home* is the output, or scratch
if it only passes through. A message whose pieces lie side by side moves straight from or to their places;
any other is packed in the send buffer or lands in the receive buffer, which every step uses afresh.

    scratch: | copy of the input (in-place alltoall) | homes | send buffer | receive buffer |

Arrays of pieces have one row per slot, value or send, and one column per slice.
"""

from __future__ import annotations

import heapq
import sys
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from synth.arrays import Bools, Ints
from synth.runtime.lowering.compute import ALIGNMENT, PLAIN, Compute
from synth.schedule.dataflow import INPUT, Dataflow, buffer_blocks, offsets, slots_of

OFFSET_BITS = 48
OFFSET_MASK = (1 << OFFSET_BITS) - 1
ROUNDED, PACKED = 4 << OFFSET_BITS, 8 << OFFSET_BITS
"""Bits of a combine's address, for a narrow value: it lies in its own type, or in a message."""


class Area(IntEnum):
    """An address is an area in the high bits and an offset, in elements, in the low `OFFSET_BITS`."""

    INPUT = 0
    OUTPUT = 1
    SCRATCH = 2

    @property
    def start(self) -> int:
        return self << OFFSET_BITS


class Message(NamedTuple):
    """All that goes to or comes from one peer in one step: `length` elements in one piece."""

    peer: int
    area: int
    offset: int
    length: int


class Combines(NamedTuple):
    """Row i reduces its operands from left to right, `length[i]` elements each, and writes every target.

    Its operands are the addresses `operands[first_operand[i]:first_operand[i + 1]]`, and likewise its
    targets. With one operand it is a copy. For an average of floats, each operand is first halved
    `halvings` times. A row that completes a sum has a `divisor`, and its `position` in the block.
    """

    length: Ints
    position: Ints
    divisor: Ints  # or 0
    first_operand: Ints
    operands: Ints
    halvings: Ints
    first_target: Ints
    targets: Ints


class PlannedStep(NamedTuple):
    """First all messages move together, then the combines run, in any order or at once.

    The combines unpack and reduce what has arrived, and pack what the next step sends. `number` is the step
    of the sliced schedule; the negative ones only prepare.
    """

    number: int
    sends: list[Message]
    receives: list[Message]
    combines: range


@dataclass(frozen=True, eq=False)
class Plan:
    """The steps in which a rank has something to do, and the elements of scratch that they need."""

    collective: str
    rank: int
    steps: list[PlannedStep]
    combines: Combines
    scratch: int


def make_plan(
    flow: Dataflow, rank: int, count: int, itemsize: int, in_place: bool, compute: Compute = PLAIN
) -> Plan:
    """The plan for units of `count` elements. Its messages do not depend on `in_place`."""
    return _Planner(flow, rank, count, itemsize, in_place, compute).plan()


class _Gathered(NamedTuple):
    """The messages of each step and, per piece, its address within its message and whether that is boxed."""

    messages: dict[int, list[Message]]
    address: Ints
    boxed: Bools


class _Planner:
    def __init__(
        self, flow: Dataflow, rank: int, count: int, itemsize: int, in_place: bool, compute: Compute
    ) -> None:
        self.flow, self.rank, self.count, self.itemsize, self.in_place = flow, rank, count, itemsize, in_place
        self.compute, self.is_narrow = compute, flow.values.is_narrow & bool(compute.wire)
        self.scratch, self.combines = 0, _CombineTable()
        self.slice = np.arange(flow.schedule.slices)
        chunks, self.slot = np.unique(flow.values.chunk, return_inverse=True)
        self.slots = slots = slots_of(flow.schedule, rank, chunks)
        self.start, end = slots.borders(len(self.slice), count, compute.grain // itemsize)
        self.length = end - self.start

    def plan(self) -> Plan:
        values, (operand, user), slot = self.flow.values, self.flow.edges, self.slot
        step, mine = values.step, values.rank == self.rank
        leaves, arrives, stays = ~mine[user], ~mine[operand], mine[user] & mine[operand]
        sent, due, made = operand[leaves], step[user[leaves]], np.flatnonzero(mine & (step != INPUT))
        fresh = (step[sent] != INPUT) & (step[sent] + 1 == due)
        # A sum that only goes into the next step's messages needs no home.
        reduces = np.bincount(user, minlength=len(step)) > 1
        kept = ~reduces | values.is_result
        kept[sent[~fresh]] = kept[operand[stays]] = True

        given = self._prepare_input() + self.slots.input_block[:, None] * self.count + self.start
        # An epilogue may read what the output held before, so then only results go there.
        touched, early = np.append(made, user[leaves]), ~values.is_result & bool(self.compute.epilogue)
        place = self._homes(made[(kept & ~early)[made]], touched, self.slots.output_block)[slot]
        if early.any():
            place[early] = self._homes(made[(kept & early)[made]], touched, np.array(-1))[slot[early]]
        place = np.where((step == INPUT)[:, None], given[slot], place) + ROUNDED * self.is_narrow[:, None]
        outgoing = self._gather(sent, due, values.rank[user[leaves]], place[sent], kept[sent])
        # A copy lands at home, unless the value that it replaces leaves in the same step.
        moment, joined = slot * self.flow.schedule.depth + step, user[arrives]
        harmless = ~reduces[joined] & ~np.isin(moment[joined], moment[user[leaves]])
        incoming = self._gather(
            operand[arrives], step[joined], values.rank[operand[arrives]], place[joined], harmless
        )

        combine = np.zeros(place.shape, np.int64)
        combine[made] = self.combines.add(
            step[made, None] + self.slice,
            self.length[slot[made]],
            values.divisor[made, None],
            self.start[slot[made]],
        )
        halvings = values.halvings[user] - values.halvings[operand]
        for edge, address in (arrives, incoming.address), (stays, place[operand[stays]]):
            self.combines.read(
                combine[user[edge]], address, np.flatnonzero(edge)[:, None], halvings[edge, None]
            )
        away = np.zeros(place.shape, bool)
        away[joined] = incoming.boxed & kept[joined, None]
        self.combines.write(combine[away], place[away])

        # The combine that makes a value also packs it for the next step. Older values need a copy.
        row, piece = np.nonzero(outgoing.boxed & fresh[:, None])
        self.combines.write(combine[sent[row], piece], outgoing.address[row, piece])
        row, piece = old = np.nonzero(outgoing.boxed & ~fresh[:, None])
        length = self.length[slot[sent[row]], piece]
        self.combines.copy(due[row] + piece - 1, length, place[sent[row], piece], outgoing.address[old])

        combines, rows = self.combines.finish()
        sends, receives = outgoing.messages, incoming.messages
        steps = [
            PlannedStep(number, sends[number], receives[number], rows.get(number, range(0)))
            for number in sorted({*sends, *receives, *rows})
        ]
        return Plan(self.flow.collective.name, self.rank, steps, combines, self.scratch)

    def _aligned(self, length: Any) -> Any:
        return length + -length % (ALIGNMENT // self.itemsize)

    def _reserve(self, length: int) -> int:
        address = Area.SCRATCH.start + self.scratch
        self.scratch += self._aligned(length)
        return address

    def _prepare_input(self) -> int:
        """Copy what the rank gives to itself, and return the address at which the input is read."""
        collective, count = self.flow.collective, self.count
        inputs, outputs = buffer_blocks(collective, self.rank)
        if self.compute.epilogue and collective.ranks == 1:
            self.combines.copy(-1, count, [Area.INPUT.start], [Area.OUTPUT.start], divisor=1)
        elif not self.in_place:
            own = np.intersect1d(inputs[collective.contributor_count(inputs) == 1], outputs)
            source, target = (offsets(collective, buffer, own) * count for buffer in (inputs, outputs))
            self.combines.copy(
                -1, collective.units(own) * count, Area.INPUT.start + source, Area.OUTPUT.start + target
            )
        if self.in_place and len(inputs) > 1 and len(outputs) > 1:
            # Only here do different blocks share a place, so that one could arrive before the other has left.
            copy = self._reserve(len(inputs) * count)
            self.combines.copy(-2, len(inputs) * count, [Area.INPUT.start], [copy])
            return copy
        return Area.INPUT.start

    def _homes(self, stored: Ints, touched: Ints, output_block: Ints) -> Ints:
        """A chunk that passes through gets a ring with a cell for each slice that is here at one time.

        It is here from the first of the values `stored` until the last of those `touched`.
        """
        step = self.flow.values.step
        home = Area.OUTPUT.start + output_block[..., None] * self.count + self.start
        first, last = np.full(len(home), np.iinfo(np.int64).max), np.full(len(home), -1)
        np.minimum.at(first, self.slot[stored], step[stored])
        np.maximum.at(last, self.slot[touched], step[touched])
        passing = (output_block < 0) & (first <= last)
        first, last = first[passing], last[passing]
        cells = np.minimum(last - first + 1, len(self.slice))
        cell = self._aligned(self.length[passing].max(axis=1))
        offset, room = place(first, last + len(self.slice) - 1, cells * cell)
        home[passing] = self._reserve(room) + offset[:, None] + self.slice % cells[:, None] * cell[:, None]
        return np.asarray(home)

    def _gather(self, value: Ints, step: Ints, peer: Ints, stored: Ints, usable: Bools) -> _Gathered:
        """Gather pieces into messages. The places `stored` can serve a message only where `usable`."""
        row, piece = np.nonzero(self.length[self.slot[value]])
        slot, step, peer = self.slot[value[row]], step[row] + piece, peer[row]
        # Both ends order a message's pieces by where they lie in the collective's data.
        wide = ~self.is_narrow[value[row]]
        order = np.lexsort((self.start[slot, piece], self.slots.block[slot], wide, peer, step))
        row, piece, step, peer, wide = row[order], piece[order], step[order], peer[order], wide[order]
        length, own = self.length[slot[order], piece], stored[row, piece]
        if self.compute.wire:
            length[~wide] = self.compute.wire.size(length[~wide] * self.itemsize) // self.itemsize

        _, head, message = np.unique(
            step * self.flow.collective.ranks + peer, return_index=True, return_inverse=True
        )
        within = _offsets(length, head[message])
        total = np.add.reduceat(length, head)
        boxed = ~np.logical_and.reduceat(usable[row] & wide & (own == own[head][message] + within), head)
        room = self._aligned(total) * boxed
        offset = _offsets(room, np.searchsorted(step[head], step[head]))
        box = self._reserve(int((offset + room).max(initial=0)))
        address = np.where(boxed, box + offset, own[head])

        gathered = _Gathered(defaultdict(list), stored.copy(), np.zeros(stored.shape, bool))
        gathered.address[row, piece] = address[message] + within + PACKED * ~wide
        gathered.boxed[row, piece] = boxed[message]
        columns = step[head], peer[head], address >> OFFSET_BITS, address & OFFSET_MASK, total
        for number, *fields in np.column_stack(columns).tolist():
            gathered.messages[number].append(Message(*fields))
        return gathered


def _offsets(length: Ints, head: Ints) -> Ints:
    """Where each item starts if items lie end to end from the `head` of their run."""
    before = np.cumsum(length) - length
    return np.asarray(before - before[head])


class _CombineTable:
    """Collects combines in any order. All arguments broadcast against each other."""

    def __init__(self) -> None:
        self.size = 0
        self.rows: list[Ints] = []
        self.operands: list[Ints] = []
        self.targets: list[Ints] = []

    def add(self, step: ArrayLike, length: ArrayLike, divisor: ArrayLike, position: ArrayLike = 0) -> Ints:
        """New combines, to run at the end of `step`; returns their numbers."""
        shape = np.broadcast(step, length, divisor).shape
        self.rows.append(_stacked(step, length, divisor, position))
        first, self.size = self.size, self.size + self.rows[-1].shape[1]
        return np.arange(first, self.size).reshape(shape)

    def read(self, combine: Ints, address: ArrayLike, order: ArrayLike, halvings: ArrayLike) -> None:
        self.operands.append(_stacked(combine, address, order, halvings))

    def write(self, combine: Ints, address: ArrayLike) -> None:
        self.targets.append(_stacked(combine, address, 0))

    def copy(
        self, step: ArrayLike, length: ArrayLike, source: ArrayLike, target: ArrayLike, divisor: int = 0
    ) -> None:
        combine = self.add(step, length, np.full(np.shape(source), divisor))
        self.read(combine, source, 0, 0)
        self.write(combine, target)

    def finish(self) -> tuple[Combines, dict[int, range]]:
        """The combines that have an effect, sorted by step, and the rows of each step."""
        step, length, divisor, position = np.hstack(self.rows)
        operands, targets = np.hstack(self.operands), np.hstack(self.targets)
        useful = np.flatnonzero((length > 0) & (np.bincount(targets[0], minlength=self.size) > 0))
        useful = useful[np.argsort(step[useful], kind="stable")]
        row_of = np.full(self.size, -1)
        row_of[useful] = np.arange(len(useful))

        def grouped(entries: Ints) -> list[Ints]:
            combine, address, order, *more = entries[:, row_of[entries[0]] >= 0]
            by_row = np.lexsort((order, row_of[combine]))
            first = np.searchsorted(row_of[combine][by_row], np.arange(len(useful) + 1))
            return [first, *(column[by_row] for column in (address, *more))]

        steps, first, number = np.unique(step[useful], return_index=True, return_counts=True)
        rows = dict(zip(steps.tolist(), map(range, first.tolist(), (first + number).tolist()), strict=True))
        return Combines(
            length[useful], position[useful], divisor[useful], *grouped(operands), *grouped(targets)
        ), rows


def _stacked(*columns: ArrayLike) -> Ints:
    return np.array([column.ravel() for column in np.broadcast_arrays(*columns)], np.int64)


def place(first: Ints, last: Ints, size: Ints) -> tuple[Ints, int]:
    """First fit for items that live from step `first` through `last`: their offsets, and the room needed."""
    offsets = np.zeros(len(size), np.int64)
    holes = [(0, sys.maxsize)]
    live: list[tuple[int, int, int]] = []
    for item in np.argsort(first, kind="stable").tolist():
        while live and live[0][0] < first[item]:
            _release(holes, *heapq.heappop(live)[1:])
        if wanted := int(size[item]):
            hole = next(index for index, (start, end) in enumerate(holes) if end - start >= wanted)
            start, end = holes[hole]
            holes[hole : hole + 1] = [(start + wanted, end)] if end - start > wanted else []
            offsets[item] = start
            heapq.heappush(live, (int(last[item]), start, start + wanted))
    return offsets, int((offsets + size).max(initial=0))


def _release(holes: list[tuple[int, int]], start: int, end: int) -> None:
    index = bisect_left(holes, (start, end))
    if holes[index][0] == end:
        end = holes.pop(index)[1]
    if index and holes[index - 1][1] == start:
        index -= 1
        start = holes.pop(index)[0]
    holes.insert(index, (start, end))
