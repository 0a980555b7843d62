"""A schedule as a graph of values: what each slot holds, which values make it, and in which order.

Everything that executes or exports a schedule reads this graph, so that all of them give the same bits.

       rank 0      rank 1      rank 2
       input       input       input        step -1
         |  ,--------'           |
         | |  ,------------------'          edges, in the order of their lowest contributors
         sum                                step 0
         '---------> copy                   step 1

An edge between two ranks is a send. Both ranks list their common edges in the same order, so each pair can
lay out its transfers by itself, on whichever transport joins the two.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from synth.arrays import Bools, Floats, Ints
from synth.collective import Collective
from synth.schedule.table import Op, Schedule

INPUT = -1
"""The step of the value that a rank's input gives a slot."""


class Values(NamedTuple):
    """What a slot holds after a step, sorted by chunk, and within a slot by step."""

    chunk: Ints
    rank: Ints
    step: Ints
    divisor: Ints  # of an average: the number of contributors if this sum completes it, else 0
    halvings: Ints  # an average of floats carries its sum halved so often, which keeps it in range
    is_result: Bools  # the last in its slot, on a rank that needs the block
    is_narrow: Bools  # rounded to the schedule's wire, since some send of this sum is narrow


class Edges(NamedTuple):
    """Value `operand` goes into value `user`. Sorted by user, and then in the order of combining."""

    operand: Ints
    user: Ints


class Slots(NamedTuple):
    """Chunks as one rank sees them. Each is the fractions `start` to `end` of its block."""

    block: Ints
    start: Floats
    end: Floats
    input_block: Ints  # the block's offset, in units, in the rank's input, or -1
    output_block: Ints
    units: Ints  # the block's length

    def borders(self, slices: int, unit: int, grain: int) -> Ints:
        """Shape (2, chunks, slices): where each piece starts and ends, if a unit is `unit` long.

        Borders are multiples of `grain`, except at the end of the block.
        """
        length = self.units[:, None] * unit
        fractions = (np.stack([self.start, self.end])[:, :, None] + np.arange(slices)) / slices
        return np.asarray(
            np.minimum(np.rint(fractions * -(-length // grain)).astype(np.int64) * grain, length)
        )


@dataclass(frozen=True, eq=False)
class Dataflow:
    """The graph of one slice of a verified schedule, with the symmetry expanded."""

    schedule: Schedule
    values: Values
    edges: Edges

    @classmethod
    def of(cls, schedule: Schedule, ranks: int | Sequence[int] | None = None) -> Dataflow:
        """The whole graph, or just the values of `ranks`, their edges, and the values at the other ends.

        The graph is found for the stored table. Only the images that are asked for are expanded.
        """
        stored, edges = _stored_graph(schedule)
        elements, count = schedule.symmetry.elements, len(stored.step)
        lowest, number = _contributors(schedule, stored, edges)
        everyone = schedule.collective.contributor_count(schedule.block[stored.chunk])
        # On one rank, the input is the finished sum.
        sums = (np.bincount(edges.user, minlength=count) > 1) | (
            schedule.collective.ranks == 1 and schedule.collective.reduces
        )
        divisor, halvings = (
            np.where(sums & (number == everyone), number, 0),
            np.ceil(np.log2(number)).astype(int),
        )
        is_narrow = _narrow(schedule, stored, edges, lowest[:, 0], number)
        wanted = np.isin(elements, elements[0] if ranks is None else ranks)[:, stored.rank]
        element, edge = np.nonzero(wanted[:, edges.operand] | wanted[:, edges.user])
        operand, user = (element * count + end[edge] for end in edges)
        order = np.lexsort((lowest[edges.operand[edge], element], user))

        kept = np.unique(np.concatenate([np.flatnonzero(wanted), operand, user]))
        element, value = np.divmod(kept, count)
        chunk, rank = (
            element * len(schedule.block) + stored.chunk[value],
            elements[element, stored.rank[value]],
        )
        values = Values(
            chunk,
            rank,
            stored.step[value],
            divisor[value],
            halvings[value],
            stored.is_result[value],
            is_narrow[value],
        )
        return cls(schedule, values, Edges(*(np.searchsorted(kept, end[order]) for end in (operand, user))))

    @property
    def collective(self) -> Collective:
        return self.schedule.collective

    def peers(self, rank: int) -> set[int]:
        """The ranks that `rank` sends to or receives from."""
        source, target = (self.values.rank[end] for end in self.edges)
        return {*target[source == rank].tolist(), *source[target == rank].tolist()} - {rank}

    def operands(self) -> list[list[int]]:
        """For each value, the values that it combines from left to right. An input has none."""
        first = np.searchsorted(self.edges.user, np.arange(len(self.values.step) + 1)).tolist()
        operands = self.edges.operand.tolist()
        return [operands[start:end] for start, end in pairwise(first)]


def _stored_graph(schedule: Schedule) -> tuple[Values, Edges]:
    """Its edges are sorted by step, but not yet in the order of combining. It knows no averages or wires."""
    sends, collective, moments = schedule.sends, schedule.collective, schedule.depth + 1
    ranks = collective.ranks

    def key(chunk: Ints, rank: Ints, step: Ints | int) -> Ints:
        return np.asarray((chunk.astype(np.int64) * ranks + rank) * moments + step - INPUT)

    # Whoever gives to a chunk takes part in its sends, unless it has none.
    unsent = np.setdiff1d(np.arange(len(schedule.block)), sends.chunk)
    chunk = np.concatenate([sends.chunk, sends.chunk, unsent.repeat(ranks)])
    rank = np.concatenate([sends.src, sends.dst, np.tile(np.arange(ranks), len(unsent))])
    gives, written = (
        collective.contributes(schedule.block[chunk], rank),
        key(sends.chunk, sends.dst, sends.step),
    )
    keys = np.unique(np.append(key(chunk[gives], rank[gives], INPUT), written))
    slot, moment = np.divmod(keys, moments)
    chunk, rank = np.divmod(slot, ranks)
    same_slot = np.diff(slot, prepend=-1) == 0

    # A send reads the latest value from before its step. A reduction also takes the one that it replaces.
    sent, user = (
        np.searchsorted(keys, key(sends.chunk, sends.src, sends.step)) - 1,
        np.searchsorted(keys, written),
    )
    joins = np.unique(user[(sends.op == Op.REDUCE) & same_slot[user]])
    operand, user = np.append(sent, joins - 1), np.append(user, joins)
    order = np.lexsort((user, moment[user]))
    is_result = ~np.append(same_slot[1:], False) & collective.needs(schedule.block[chunk], rank)
    none = np.zeros_like(slot)
    return Values(chunk, rank, moment + INPUT, none, none, is_result, none > 0), Edges(
        operand[order], user[order]
    )


def _contributors(schedule: Schedule, values: Values, edges: Edges) -> tuple[Ints, Ints]:
    """Per value: its lowest contributor under each element of the symmetry, and how many it has."""
    elements, count = schedule.symmetry.elements, len(values.step)
    number = np.ones(count, np.int64)
    if np.bincount(edges.user).max(initial=0) < 2:
        return np.broadcast_to(0, (count, len(elements))), number
    lowest = elements.T.astype(np.min_scalar_type(elements.shape[1]))[values.rank]
    borders = np.flatnonzero(np.diff(values.step[edges.user])) + 1
    for operand, user in zip(*(np.split(end, borders) for end in edges), strict=True):
        made, first = np.unique(user, return_index=True)
        lowest[made] = np.minimum.reduceat(lowest[operand], first)
        number[made] = np.add.reduceat(number[operand], first)
    return lowest, number


def _narrow(schedule: Schedule, values: Values, edges: Edges, lowest: Ints, number: Ints) -> Bools:
    """Several ranks may work out the same partial sum. If it is rounded on one, it must be on all."""
    if not schedule.wire:
        return values.is_narrow
    (operand, user), ranks = edges, schedule.collective.ranks
    subtree = (values.chunk * ranks + lowest) * (ranks + 1) + number  # a chunk has one tree
    is_sent = values.rank[operand] != values.rank[user]
    is_due = values.step[user] >= schedule.wire.since[values.chunk[user]]
    return np.isin(subtree, subtree[operand[is_sent & is_due]])


def buffer_blocks(collective: Collective, rank: int) -> tuple[Ints, Ints]:
    """The blocks in the rank's input and in its output, in the order in which they lie there."""
    block = np.arange(collective.blocks)
    return block[collective.contributes(block, rank)], block[collective.needs(block, rank)]


def offsets(collective: Collective, buffer: Ints, block: Ints) -> Ints:
    """The unit at which each block starts among the blocks of a `buffer`, or -1 if it is not there."""
    starts = np.append(0, np.cumsum(collective.units(buffer)))
    return np.where(np.isin(block, buffer), starts[np.searchsorted(buffer, block)], -1)


def slots_of(schedule: Schedule, rank: int, chunks: Ints) -> Slots:
    block, share = schedule.all_chunks()
    order = np.argsort(block, kind="stable")
    ordered = block[order]
    # Neighbours read their common border from one entry, so that the chunks cover a block exactly.
    border = np.append(0.0, np.cumsum(share[order]))
    position = np.argsort(order)[chunks]
    mine = block[chunks]
    low, high = (border[np.searchsorted(ordered, mine, side)] for side in ("left", "right"))
    start, end = ((border[at] - low) / (high - low) for at in (position, position + 1))
    collective = schedule.collective
    inputs, outputs = (offsets(collective, buffer, mine) for buffer in buffer_blocks(collective, rank))
    return Slots(mine, start, end, inputs, outputs, collective.units(mine))
