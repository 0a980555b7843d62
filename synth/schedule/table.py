"""The schedule: chunks of the collective's blocks, and a table of sends."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from synth.arrays import Bools, Floats, Ints, frozen
from synth.collective import Collective
from synth.schedule.wire import WIRES, Wire
from synth.topology.graph import Topology
from synth.topology.symmetry import Symmetry

# How finely `solve` may cut the data, so that runtimes can execute what it emits.
MOST_SLICES = 256
MOST_CHUNKS_PER_RANK = 32
MOST_CHUNKS_PER_PAIR = 8


class Op(IntEnum):
    """What a send does to the destination's slot."""

    COPY = 0
    REDUCE = 1


class Sends(NamedTuple):
    """Columns of equal length, one row per send."""

    step: Ints
    src: Ints
    dst: Ints
    chunk: Ints
    op: Ints

    @classmethod
    def of(cls, step: ArrayLike, src: ArrayLike, dst: ArrayLike, chunk: ArrayLike, op: ArrayLike) -> Sends:
        """Broadcast the arguments against each other and flatten them."""
        columns = np.broadcast_arrays(
            *(np.asarray(column, np.int32) for column in (step, src, dst, chunk, op))
        )
        return cls(*(column.ravel() for column in columns))

    @classmethod
    def joined(cls, *parts: Sends) -> Sends:
        return cls(*map(np.concatenate, zip(cls.of([], [], [], [], []), *parts, strict=True)))

    @property
    def depth(self) -> int:
        return int(self.step.max(initial=-1)) + 1

    def take(self, rows: ArrayLike) -> Sends:
        """The rows that an index array or a mask selects."""
        return Sends(*(column[np.asarray(rows)] for column in self))

    def of_chunks(self, kept: Bools) -> Sends:
        """The sends of the `kept` chunks, which are numbered anew from 0."""
        sends = self.take(kept[self.chunk])
        return sends._replace(chunk=(np.cumsum(kept) - 1)[sends.chunk])

    def without_idle_steps(self) -> Sends:
        return self._replace(step=(np.cumsum(np.bincount(self.step) > 0, dtype=np.int32) - 1)[self.step])

    def ordered(self) -> Sends:
        """Sorted by (step, src, dst, chunk)."""
        keys = self[:4]
        try:
            one_key = np.ravel_multi_index(keys, [int(key.max(initial=0)) + 1 for key in keys])
        except ValueError:  # a wrong table, for the verifier to name
            return self.take(np.lexsort(keys[::-1]))
        return self.take(np.argsort(one_key, kind="stable"))


@dataclass(frozen=True, eq=False)
class Schedule:
    """An algorithm for one collective on one topology.

    Chunk c is the fraction `share[c]` of block `block[c]`. A send reads its source's slot as it was when the
    step began. With `slices` P, slice p of every chunk runs the whole table p steps late.

    The table is stored once per orbit of `symmetry`: element g of the group repeats stored chunk c as chunk
    `g * len(block) + c`, with the same share and with every rank renumbered by g.

    With a `wire`, some sends of a sum carry their values in fewer bits.
    """

    topology: Topology = field(repr=False)
    collective: Collective
    block: Ints = field(repr=False)
    share: Floats = field(repr=False)
    sends: Sends = field(repr=False)
    slices: int
    symmetry: Symmetry = field(repr=False)
    method: str
    wire: Wire | None = field(default=None, repr=False)

    @classmethod
    def build(
        cls,
        topology: Topology,
        collective: Collective,
        block: ArrayLike,
        share: ArrayLike,
        sends: Sends,
        *,
        method: str,
        slices: int = 1,
        symmetry: Symmetry | None = None,
        wire: Wire | None = None,
    ) -> Schedule:
        """Freeze the columns, with the sends sorted by (step, src, dst, chunk). Nothing is verified here."""
        return cls(
            topology=topology,
            collective=collective,
            block=frozen(block, np.int64),
            share=frozen(share, float),
            sends=Sends(*(frozen(column, np.int32) for column in sends.ordered())),
            slices=slices,
            symmetry=symmetry or Symmetry.of(topology.ranks),
            method=method,
            wire=wire and Wire(wire.name, frozen(wire.since, np.int32)),
        )

    @property
    def depth(self) -> int:
        """The steps of the table, for one slice."""
        return self.sends.depth

    @property
    def steps(self) -> int:
        """The steps that all slices take together."""
        return self.depth and self.depth + self.slices - 1

    @property
    def chunks(self) -> int:
        """The number of chunks, with the symmetry expanded."""
        return len(self.block) * self.symmetry.order

    @property
    def sent_ratio(self) -> Floats | float:
        """Per send, the part of its chunk's bytes that it puts on the links."""
        if not self.wire:
            return 1.0
        return np.where(
            self.sends.step >= self.wire.since[self.sends.chunk], WIRES[self.wire.name].ratio, 1.0
        )

    def sliced(self, slices: int) -> Schedule:
        return replace(self, slices=slices)

    def all_chunks(self) -> tuple[Ints, Floats]:
        """The block and the share of every chunk, with the symmetry expanded."""
        block = self.collective.renumbered(self.block, self.symmetry.elements).ravel()
        return block, np.tile(self.share, self.symmetry.order)

    def expanded(self) -> Schedule:
        """The same schedule with every send written out."""
        if self.symmetry.order == 1:
            return self
        element = np.arange(self.symmetry.order)[:, None]
        (step, src, dst, chunk, op), moved = self.sends, self.symmetry.elements
        sends = Sends.of(step, moved[:, src], moved[:, dst], element * len(self.block) + chunk, op)
        wire = self.wire and Wire(self.wire.name, np.tile(self.wire.since, self.symmetry.order))
        return Schedule.build(
            self.topology,
            self.collective,
            *self.all_chunks(),
            sends,
            method=self.method,
            slices=self.slices,
            wire=wire,
        )


def most_chunks(collective: Collective) -> int:
    if collective.name == "alltoall":
        return MOST_CHUNKS_PER_PAIR * collective.ranks**2
    return max(MOST_CHUNKS_PER_RANK * collective.ranks, MOST_CHUNKS_PER_PAIR * collective.blocks)


def most_chunks_per_block(collective: Collective, per_rank: int | None = None) -> int:
    """An even part of `most_chunks`, or less under a cap on the chunks per rank (per pair for alltoall)."""
    most = most_chunks(collective) // max(1, collective.blocks)
    return min(most, (per_rank or most) * (collective.ranks if collective.blocks == 1 else 1))
