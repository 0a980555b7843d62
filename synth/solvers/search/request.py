"""What `solve` can be asked for: its sizes, its options, and how large a topology."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

from synth.collective import Collective
from synth.documents import suggestion
from synth.errors import InputError
from synth.solvers import milp
from synth.solvers.baselines import FAMILIES
from synth.solvers.search.methods import METHODS
from synth.solvers.sketch.read import SketchSource
from synth.topology.automorphisms import symmetry_of
from synth.topology.graph import Topology
from synth.units import check_seconds, is_whole, size_in_bytes

Size: TypeAlias = float | str

STEP_OVERHEADS = {"fused": 1e-6, "nccl": 10e-6}
METHOD_NAMES = (*METHODS, "milp", "baseline", *FAMILIES)
_CUSTOM_METHODS = "timed", "steady", "baseline", "direct"
MOST_RANKS = 4096
MOST_UNLIKE_PAIRS = 1536**2


def span_of(size: Size | Sequence[Size]) -> tuple[int, int]:
    given = size if isinstance(size, Sequence) and not isinstance(size, str) else [size]
    ends = [size_in_bytes(end) for end in given]
    if len(ends) not in (1, 2) or not 1 <= ends[0] <= ends[-1]:
        raise InputError(f"size {size!r}: give a number of bytes of at least 1, or a range (low, high)")
    return ends[0], ends[-1]


def ladder(low: int, high: int, factor: int) -> list[int]:
    rungs = math.ceil(math.log(high / low, factor) - 0.25)
    return sorted({low, *(low * factor**rung for rung in range(rungs)), high})


def default_seconds(ranks: int, sizes: int) -> float:
    one_size = min(max(2.4, 0.45 * ranks - 1.2), 14 + ranks / 128)
    return round(one_size * min(sizes, 1 + sizes / 4), 1)


def check_options(seconds: float, backend: str | None, method: str | None, seed: int, solver: str) -> None:
    check_seconds("the time limit", seconds)
    if not is_whole(seed) or not 0 <= seed < 2**31:
        raise InputError(f"the seed {seed!r} is out of range; choose a whole number from 0 to {2**31 - 1}")
    for what, name, known in ("backend", backend, STEP_OVERHEADS), ("method", method, METHOD_NAMES):
        if name is not None and name not in known:
            raise InputError(
                f"unknown {what} {name!r}{suggestion(name, known)} Choose from {', '.join(known)}"
            )
    milp.check_solver(solver)


def check_custom(collective: Collective, method: str | None, sketch: SketchSource | None) -> None:
    if method not in (None, *_CUSTOM_METHODS):
        raise InputError(
            f"the method {method} knows only the standard collectives; for {collective.name} leave it out, "
            f"or choose from {', '.join(_CUSTOM_METHODS)}"
        )
    if sketch is not None:
        raise InputError(
            f"a sketch restricts only the standard collectives; for {collective.name} leave it out"
        )


def check_ranks(topology: Topology) -> None:
    """The tables grow with the square of the ranks."""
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
