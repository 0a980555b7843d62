"""How large a topology `solve` takes. Its tables grow with the square of the ranks."""

from __future__ import annotations

from synth.errors import InputError
from synth.topology.automorphisms import symmetry_of
from synth.topology.graph import Topology

MOST_RANKS = 4096
MOST_UNLIKE_PAIRS = 1536**2


def check_size(topology: Topology) -> None:
    ranks, remedy = topology.ranks, "Solve for a part of it; `synth bound` takes larger clusters"
    if ranks > MOST_RANKS:
        raise InputError(
            f"{topology.name} has {ranks:,} GPUs, and schedules are made for at most {MOST_RANKS:,}, "
            f"since the tables of pairs would not fit in memory. {remedy}"
        )
    if ranks**2 > MOST_UNLIKE_PAIRS:
        kinds = len(symmetry_of(topology).leaders)
        if kinds * ranks > MOST_UNLIKE_PAIRS:
            raise InputError(
                f"{topology.name} has too little symmetry for its {ranks:,} GPUs: {kinds * ranks:,} pairs "
                f"would each need a route and sends of their own, and the limit is {MOST_UNLIKE_PAIRS:,}. "
                + remedy
            )
