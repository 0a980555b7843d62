"""The strongest certificate in reach: a linear program where it is small, else cuts around parts."""

from __future__ import annotations

import numpy as np

from synth.collective import Collective
from synth.solvers.bounds.certificate import Certificate
from synth.solvers.bounds.cuts import tree_limit
from synth.solvers.bounds.parts import ARGUMENT, part_limit
from synth.solvers.bounds.paths import path_limit
from synth.solvers.effort import Effort
from synth.solvers.quotient import Quotient
from synth.topology.graph import Topology

MOST_RANKS = 512
_MOST_PAIR_ORBITS = 20_000
_MOST_PATH_ORBITS = 8000
MOST_PRICED_SENDS = 4200
_CUSTOM_TREES_SHARE = 0.5  # of the effort, since their gap need not close


def may_have_program(topology: Topology, collective: Collective) -> bool:
    """Whether it is worth finding the routes. Paths may have a program on a large mesh, trees never."""
    return (
        topology.ranks <= MOST_RANKS
        or bool(topology.routing)
        or (collective.on_paths and not topology.switches and topology.ranks <= 4096)
    )


def has_program(quotient: Quotient, collective: Collective) -> bool:
    if collective.custom:
        blocks = quotient.block_orbits(collective)[0]
        trees = int(np.logical_or(*collective.fans(blocks)).sum())
        if len(blocks) > _MOST_PATH_ORBITS or (trees and quotient.ranks * max(24, trees) > MOST_PRICED_SENDS):
            return False
        sources = len(np.unique(collective.source(blocks)))
    elif collective.on_paths:
        sources = len(quotient.symmetry.leaders) if collective.root is None else 1
    else:
        return quotient.ranks <= MOST_RANKS and quotient.orbits <= _MOST_PAIR_ORBITS
    return sources * quotient.ranks <= _MOST_PATH_ORBITS and quotient.pairs.sum() <= MOST_RANKS**2


def certify(quotient: Quotient, collective: Collective, effort: Effort) -> Certificate:
    """The better of the two, since a program that runs out of effort may not have got far."""
    if not has_program(quotient, collective):
        return _by_parts(quotient, collective)
    if collective.custom:
        return by_program(quotient, collective, effort, _by_parts(quotient, collective))
    program = by_program(quotient, collective, effort)
    if program.reachable:
        return program
    return max(program, _by_parts(quotient, collective), key=lambda one: one.per_byte)


def by_program(
    quotient: Quotient, collective: Collective, effort: Effort, known: Certificate | None = None
) -> Certificate:
    if collective.on_paths:
        return path_limit(quotient, collective, effort, known)
    if collective.custom:
        return path_limit(quotient, collective, effort.part(_CUSTOM_TREES_SHARE), known)
    return tree_limit(quotient, collective, effort)


def _by_parts(quotient: Quotient, collective: Collective) -> Certificate:
    per_byte, prices = part_limit(quotient.topology, collective)
    # A priced link without a row has a twin in series somewhere, so its price goes to all rows.
    on_rows = np.bincount(quotient.row_of_link + 1, prices, quotient.rows + 1)
    return Certificate(per_byte, on_rows[1:] + on_rows[0] / quotient.rows, False, ARGUMENT)
