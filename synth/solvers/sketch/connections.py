"""Sets of pairs that connect all GPUs with few peers each. Finding the best is hard, so these are greedy."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from synth.arrays import Bools
from synth.solvers.baselines.layout import layout_of
from synth.solvers.effort import Effort
from synth.solvers.quotient import Quotient

_DRAWS = 3


def most_peers(pairs: Bools) -> int:
    return int(max(pairs.sum(axis=0).max(), pairs.sum(axis=1).max()))


def wirings(quotient: Quotient, most: int, effort: Effort) -> Iterator[Bools]:
    """Connected sets of whole orbits of pairs, in which no GPU sends to or hears from more than `most`."""
    rings, random = layout_of(quotient.topology).rings, np.random.default_rng(0)
    starts = []
    for count in sorted({min(most, len(rings)), 1}, reverse=True):
        on_rings = quotient.orbit[rings[:count], np.roll(rings[:count], -1, axis=1)]
        starts.append(np.isin(np.arange(quotient.orbits), on_rings))
    for start in *starts, *[np.zeros(quotient.orbits, bool)] * _DRAWS:
        for two_way in (False, True)[:most]:
            pairs = _grown(quotient, start, most, two_way, random, effort)
            if most_peers(pairs) <= most and connected_components(pairs, connection="strong")[0] == 1:
                yield pairs


def _grown(
    quotient: Quotient, start: Bools, most: int, two_way: bool, random: np.random.Generator, effort: Effort
) -> Bools:
    """Add orbits while any fits: first those that join parts, then those on idle links, then fast ones."""
    src, dst, leader = quotient.src, quotient.dst, quotient.symmetry.leader
    copies, uses = np.bincount(leader)[leader], sparse.csr_array(quotient.per_byte > 0).astype(float)
    fan_out, fan_in = quotient.pairs // copies[src], quotient.pairs // copies[dst]
    slowness = quotient.slowness * random.uniform(1, 1.2, quotient.orbits)
    chosen, wanted = start.copy(), None
    while True:
        pairs: Bools = np.append(chosen, False)[quotient.orbit]
        fits = (pairs.sum(axis=1)[src] + fan_out <= most) & (pairs.sum(axis=0)[dst] + fan_in <= most)
        open_orbits = np.flatnonzero(fits & ~chosen)
        parts, part = connected_components(sparse.csr_array(pairs), directed=False)
        effort.spend(2e-4 + 3e-8 * quotient.ranks**2)
        if not len(open_orbits) or (effort.exhausted and parts == 1):
            return pairs
        if wanted not in open_orbits:
            crowding = uses @ (chosen @ uses) / uses.sum(axis=1)
            keys = np.array([slowness, crowding, part[src] == part[dst]])[:, open_orbits]
            wanted = open_orbits[np.lexsort(keys)[0]]
        chosen[wanted] = True
        wanted = quotient.opposite[wanted] if two_way else None
