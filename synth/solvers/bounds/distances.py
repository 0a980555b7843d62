"""Shortest paths between GPUs, relaying through other GPUs."""

from __future__ import annotations

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from synth.arrays import Floats, Ints
from synth.solvers.quotient import Quotient


def distances(quotient: Quotient, length: Floats, sources: Ints) -> Floats:
    """Shape (sources, ranks), where a send between a pair has its orbit's `length`, which may be 0."""
    routed = quotient.orbit < quotient.orbits
    starts = np.append(0, np.cumsum(routed.sum(axis=1)))
    graph = sparse.csr_array((length[quotient.orbit[routed]], np.nonzero(routed)[1], starts), routed.shape)
    return np.asarray(dijkstra(graph, indices=sources))


def hops(quotient: Quotient, sources: Ints | None = None) -> Floats:
    """Shape (sources, ranks): the fewest sends that take data from one rank to another."""
    sources = np.arange(quotient.ranks) if sources is None else sources
    return distances(quotient, np.ones(quotient.orbits), sources)
