"""A fused program's sends over the network: their messages, and the launches of the kernel between them.

All that a rank sends to one peer in a beat is one message. NCCL moves it during the next beat, while the
kernel goes on with what stays in the machine:

    kernel   | beat 0 | beat 1 | beat 2 | beat 3 |
    NCCL              | of 0   | of 1   | of 2   |         beat 2 reads what beat 0 has sent

A launch waits only for earlier beats, so nothing depends on the two running at once.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from synth.arrays import Ints
from synth.runtime.lowering.compute import ALIGNMENT
from synth.runtime.lowering.program import NETWORK_BEATS, FusedProgram, Transfers

END_OF_CALL = 2**31 - 1


class Exchange(NamedTuple):
    """One group of NCCL's calls. A message is a peer, its offset in the ring, and its bytes."""

    step: int  # the schedule's earliest that has a part in it
    sends: list[tuple[int, int, int]]
    receives: list[tuple[int, int, int]]


class Stage(NamedTuple):
    """One launch. It waits until so many exchanges are `settled`, and may be followed by the next one."""

    first_beat: int
    end_beat: int
    settled: int
    exchange: Exchange | None


@dataclass(frozen=True, eq=False)
class MessageRing:
    """One rank's ring of `cells`, which the beats take in turn. Each holds a round of all its transfers.

    Both ends list a message's transfers by step and chunk, so those of any beat lie side by side.
    """

    transfers: Transfers
    order: Ints  # the rank's own transfers, as they lie in a cell
    offset: Ints  # per transfer
    size: Ints
    cells: int
    cell_bytes: int

    @classmethod
    def of(cls, program: FusedProgram, rank: int, unit_bytes: int) -> MessageRing:
        """For rounds of up to `unit_bytes` per unit."""
        transfers, slots = program.transfers, program.slots
        order = np.lexsort((transfers.chunk, transfers.step, transfers.peer, transfers.outgoing))
        order = order[transfers.rank[order] == rank]
        # A round may gain two grains by rounding.
        wire, grain = program.compute.wire, program.compute.grain
        grains = np.ceil((slots.end - slots.start) * slots.units * (unit_bytes / program.slices / grain)) + 2
        size, offset = (
            grain * grains.astype(np.int64)[transfers.chunk],
            np.zeros(len(transfers.rank), np.int64),
        )
        size = np.where(transfers.is_narrow, wire.size(size), size) if wire else size + -size % ALIGNMENT
        offset[order] = np.cumsum(size[order]) - size[order]
        cells = int((transfers.used - transfers.step)[order].max(initial=NETWORK_BEATS))
        return cls(transfers, order, offset, size, cells, int(size[order].sum()))

    def stages(self, turns: int) -> list[Stage]:
        """With one turn there is nothing to overlap, so each exchange simply lies between two launches."""
        lag, steps = min(turns, NETWORK_BEATS), np.unique(self.transfers.step[self.order])
        beats = np.unique(steps[:, None] + np.arange(turns))
        borders, due = (
            sorted({0, END_OF_CALL, *(beats + 1).tolist(), *(beats + lag).tolist()}),
            set(beats.tolist()),
        )
        return [
            Stage(
                first,
                end,
                int(np.searchsorted(beats, first - lag, "right")),
                self._exchange(end - 1, turns) if end - 1 in due else None,
            )
            for first, end in pairwise(borders)
        ]

    def _exchange(self, beat: int, turns: int) -> Exchange:
        transfers, step = self.transfers, self.transfers.step[self.order]
        due = self.order[(step <= beat) & (beat < step + turns)]
        first = np.flatnonzero(np.diff(2 * transfers.peer[due] + transfers.outgoing[due], prepend=-1))
        start = beat % self.cells * self.cell_bytes + self.offset[due[first]]
        messages = np.column_stack(
            [transfers.peer[due[first]], start, np.add.reduceat(self.size[due], first)]
        )
        sends, receives = (
            list(map(tuple, messages[transfers.outgoing[due[first]] == way].tolist())) for way in (1, 0)
        )
        return Exchange(int(transfers.step[due].min()) // NETWORK_BEATS, sends, receives)
