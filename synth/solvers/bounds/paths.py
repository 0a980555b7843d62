"""The limit of the collectives that travel on paths: the maximum concurrent flow, by column generation.

The trees of a custom collective are columns too. They come from a local search, but the certificate does not
rest on them: it is what any way of delivering each block costs at the prices found.
"""

from __future__ import annotations

import numpy as np
from scipy import sparse

from synth.arrays import Floats
from synth.collective import Collective
from synth.solvers.bounds.certificate import CLOSE_ENOUGH, Certificate
from synth.solvers.bounds.cuts import opposite_rows
from synth.solvers.bounds.distances import hops
from synth.solvers.bounds.steiner import least_costs
from synth.solvers.effort import Effort
from synth.solvers.flow.master import Master, Tariff
from synth.solvers.flow.pricing import pricer
from synth.solvers.flow.problem import Problem
from synth.solvers.quotient import Quotient

_SMOOTHING = 0.5
_PATIENCE = 12
_DEEPER = 4  # trees that fill the links are deeper than paths


def path_limit(
    quotient: Quotient, collective: Collective, effort: Effort, known: Certificate | None = None
) -> Certificate:
    """At least as strong as the `known` certificate."""
    problem, on_paths = Problem.of(quotient, collective, effort), collective.on_paths
    opposite = opposite_rows(quotient) if problem.two_halves else None
    sources = np.unique(collective.source(problem.blocks) if on_paths else quotient.symmetry.leader)
    farthest = hops(quotient, sources).max()
    steps = int(min(quotient.ranks - 1, 2 * farthest + 2 + _DEEPER * (not on_paths))) * (
        1 + problem.two_halves
    )
    search = pricer(problem, np.ones((steps, quotient.orbits), bool))
    tariff = Tariff(
        np.ones(1), np.zeros((1, quotient.rows)), sparse.vstack([quotient.per_byte] * steps, "csr")
    )

    def certified(prices: Floats) -> Certificate:
        cheapest = least_costs(problem, quotient.per_byte @ prices / quotient.pairs)
        per_byte = (
            float(cheapest @ (problem.copies * collective.units(problem.blocks))) * collective.block_fraction
        )
        ways = "the shortest paths cost" if on_paths else "the blocks' trees cost at least"
        return Certificate(per_byte, prices, False, f"link prices at which {ways} this")

    def strongest(*certificates: Certificate | None) -> Certificate:
        return max(filter(None, certificates), key=lambda one: one.per_byte)

    best, gaps = strongest(known, certified(tariff.spread(np.ones(quotient.rows)))), []
    master = Master(problem, tariff, search.first(tariff.prices(problem, best.prices)))
    while (mix := master.solve()) is not None:
        crowded = np.exp(-30 * mix.slack)
        trials = mix.duals, _SMOOTHING * best.prices + (1 - _SMOOTHING) * mix.duals, crowded / crowded.sum()
        # The argument for a shared sum sees each pair at its cheaper direction.
        evened = [] if opposite is None else [(prices + prices[opposite]) / 2 for prices in trials[:2]]
        best = strongest(best, *map(certified, [*trials, *evened]))._replace(paths=mix.forest)
        if mix.seconds <= best.per_byte * (1 + CLOSE_ENOUGH):
            return best._replace(reachable=True)
        gaps.append(1 - best.per_byte / mix.seconds)
        if not on_paths and len(gaps) > _PATIENCE and gaps[-_PATIENCE - 1] < gaps[-1] + CLOSE_ENOUGH:
            break
        added = 0
        for prices in trials:
            found = search.cheaper(tariff.prices(problem, 0.999 * prices + 0.001 * trials[2]), mix.forest)
            loads, worth = tariff.loads(problem, found), mix.worth[problem.owner(found)]
            added += master.add(found, loads, loads @ mix.duals < worth * (1 - 1e-7))
        if not added or effort.exhausted:
            break
    return best
