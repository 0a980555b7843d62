"""Trees: the ways in which one piece of a block can reach everyone who needs it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from synth.arrays import Bools, Ints
from synth.schedule.table import Sends


@dataclass(frozen=True, eq=False)
class Forest:
    """Tree t carries a piece of block `block[t]` by the sends whose `chunk` is t."""

    block: Ints
    sends: Sends

    @classmethod
    def joined(cls, *parts: Forest) -> Forest:
        starts = np.cumsum([0, *map(len, parts)])
        sends = (
            part.sends._replace(chunk=part.sends.chunk + start)
            for part, start in zip(parts, starts, strict=False)
        )
        blocks = np.concatenate([np.zeros(0, np.int64), *(part.block for part in parts)])
        return cls(blocks, Sends.joined(*sends))

    def __len__(self) -> int:
        return len(self.block)

    def where(self, kept: Bools) -> Forest:
        return Forest(self.block[kept], self.sends.of_chunks(kept))

    def without(self, bad_sends: Bools) -> Forest:
        """The trees that have none of these sends."""
        return self.where(np.bincount(self.sends.chunk[bad_sends], minlength=len(self)) == 0)

    def retimed(self, new_step: Ints) -> Forest:
        """Move step s to `new_step[s]`."""
        return Forest(self.block, self.sends._replace(step=new_step[self.sends.step]))


NO_TREES = Forest.joined()
