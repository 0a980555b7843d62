"""What a sketch asks of a schedule on one topology, whichever form it was written in."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from synth.arrays import Bools, Ints
from synth.errors import InputError
from synth.topology.symmetry import Symmetry


@dataclass(frozen=True, eq=False)
class Sketch:
    name: str
    allowed: Bools  # (ranks, ranks): whether the first may send to the second
    symmetry: Symmetry  # renumbering the ranks by any of its elements leaves the schedule as it is
    max_connections: int | None = None  # the GPUs that one sends to, and those that it receives from
    max_chunks: int | None = None  # per block; where there is only one block, per rank


def rotation(ranks: int, shift: int, within: int) -> Ints:
    """Every run of `within` consecutive ranks, turned by `shift`."""
    if ranks % within:
        raise InputError(
            f"the topology's {ranks} GPUs do not fall into groups of {within}; choose a divisor of {ranks}"
        )
    rank = np.arange(ranks)
    return rank - rank % within + (rank + shift % within) % within
