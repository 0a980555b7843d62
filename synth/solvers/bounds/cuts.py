"""The limit of the collectives that travel on spanning trees, by cutting planes.

Traffic between pairs can be packed into trees exactly when every set of GPUs sends out at least as much as is
rooted inside it (Edmonds, "Edge-disjoint branchings", 1973). The program starts with the cuts around single
GPUs and adds those that maximum flows find violated. Its value is a bound after every round.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order, maximum_flow, minimum_spanning_tree

from synth.arrays import Bools, Floats, Ints
from synth.collective import Collective
from synth.errors import SynthError
from synth.solvers.bounds.certificate import CLOSE_ENOUGH, Certificate
from synth.solvers.effort import Effort
from synth.solvers.lp import LinearProgram
from synth.solvers.quotient import Quotient

_WHOLE = 1 << 29  # maximum_flow counts in 32-bit integers


@dataclass(frozen=True)
class _Side:
    """A family of trees: `orbit[u, v]` is the pair behind their edge u to v, `offset` the first variable."""

    orbit: Ints
    offset: int


def tree_limit(quotient: Quotient, collective: Collective, effort: Effort) -> Certificate:
    outward, inward = quotient.orbit, quotient.orbit.T
    rank = np.arange(quotient.ranks)
    if collective.name != "allreduce":
        rooted = (
            np.full(len(rank), 1 / len(rank)) if collective.root is None else 1.0 * (rank == collective.root)
        )
        return _packing(quotient, [_Side(inward if collective.reduces else outward, 0)], rooted, effort)

    trees = _packing(quotient, [_Side(outward, 0), _Side(inward, quotient.orbits)], None, effort)
    opposite = opposite_rows(quotient)
    if opposite is not None:
        return trees._replace(prices=(trees.prices + trees.prices[opposite]) / 2)
    # Where directions differ, a schedule that reduces redundantly may beat any in-tree and out-tree.
    cuts = _packing(quotient, [_Side(outward, 0), _Side(inward, 0)], 1.0 * (rank == 0), effort)
    gossip = Certificate(
        _gossip(quotient, trees.prices), trees.prices, False, "a spanning tree, crossed twice"
    )
    proof = max(
        cuts._replace(argument="cuts that every sum must cross"), gossip, key=lambda one: one.per_byte
    )
    return proof._replace(reachable=trees.reachable and trees.per_byte <= proof.per_byte * (1 + CLOSE_ENOUGH))


def opposite_rows(quotient: Quotient) -> Ints | None:
    """Per row, the row that carries the same traffic in the other direction; None if some row has none."""
    reverse = quotient.opposite
    if (reverse == quotient.orbits).any():
        return None
    traffic = np.random.default_rng(0).uniform(1, 2, quotient.orbits)
    forth, back = traffic @ quotient.per_byte, traffic[reverse] @ quotient.per_byte
    opposite = np.empty(quotient.rows, np.int64)
    opposite[np.argsort(forth, kind="stable")] = np.argsort(back, kind="stable")
    return opposite if np.allclose(forth, back[opposite], rtol=1e-9, atol=0) else None


def _gossip(quotient: Quotient, prices: Floats) -> float:
    """Any k groups need 2(k - 1) sends among them to share a sum: twice the cheapest undirected tree."""
    cost = quotient.by_pair(quotient.per_byte @ prices / quotient.pairs)
    cost = np.minimum(cost, cost.T)
    lift = cost[np.isfinite(cost)].max() or 1.0  # a cost of 0 would be taken for no edge
    tree = minimum_spanning_tree(np.where(np.isfinite(cost), cost / lift + 1, 0))
    return float(2 * (tree.data - 1).sum() * lift)


def _packing(quotient: Quotient, sides: list[_Side], rooted: Floats | None, effort: Effort) -> Certificate:
    """Minimise the busiest link's time. Each rank roots its share in `rooted`, or any if that is None."""
    orbits, unit = quotient.orbits, quotient.per_byte.data.min()
    leaders, kind, copies = np.unique(quotient.symmetry.leader, return_inverse=True, return_counts=True)
    flows = max(side.offset for side in sides) + orbits
    free = len(leaders) if rooted is None else 0

    # The variables: each side's traffic per orbit, the free roots' shares, and the time.
    lp = LinearProgram(effort, central=True)
    lp.add_columns(np.zeros(flows), most=2)
    lp.add_columns(np.append(np.zeros(free), 1))
    busy = [quotient.per_byte.T / unit] * (flows // orbits)
    rest = np.hstack([np.zeros((quotient.rows, free)), -np.ones((quotient.rows, 1))])
    lp.add_rows(-np.inf, np.zeros(quotient.rows), sparse.hstack([*busy, sparse.csr_array(rest)]))
    if free:
        lp.add_rows([1], [1], sparse.csr_array(np.append(np.zeros(flows), copies)[None]))

    def add(cuts: list[tuple[_Side, Bools]]) -> None:
        rows = []
        for side, inside in cuts:
            crossing = np.bincount(side.orbit[inside][:, ~inside].ravel(), minlength=orbits + 1)[:orbits]
            row = np.zeros(flows + free)
            row[side.offset : side.offset + orbits] = crossing
            row[flows:] = -np.bincount(kind[inside], minlength=len(leaders))[:free]
            rows.append(sparse.csr_array(row[None]))
        needed = [0 if rooted is None else rooted[inside].sum() for _, inside in cuts]
        lp.add_rows(needed, np.inf, sparse.vstack(rows))

    invariant = rooted is None or np.array_equal(rooted, rooted[quotient.symmetry.leader])
    sinks = leaders if invariant else np.arange(quotient.ranks)
    alone = sinks[:, None] == np.arange(quotient.ranks)
    add([(side, inside) for side in sides for inside in (*alone, *~alone)])
    certificate = None
    while (optimum := lp.solve(always=certificate is None)) is not None:
        prices = np.maximum(0, -optimum.duals[: quotient.rows])
        shares = optimum.x[flows:-1][kind] if rooted is None else rooted
        violated = [
            (side, inside)
            for side in sides
            for inside in _violated(
                np.append(optimum.x[side.offset :][:orbits], 0)[side.orbit], shares, sinks, effort
            )
        ]
        argument = "link prices at which every spanning tree costs at least this"
        certificate = Certificate(
            float(optimum.value * unit), prices / max(prices.sum(), 1e-300), not violated, argument
        )
        if not violated or effort.exhausted:
            break
        add(violated)
    if certificate is None:
        raise SynthError(f"the limit of {quotient.topology.name} could not be computed; check its bandwidths")
    return certificate


def _violated(traffic: Floats, rooted: Floats, sinks: Ints, effort: Effort) -> list[Bools]:
    """Sets of ranks that send out less than is rooted in them: the extreme minimum cuts before each sink."""
    ranks = len(traffic)
    capacity = np.zeros((ranks + 1, ranks + 1), np.int32)
    capacity[:ranks, :ranks], capacity[ranks, :ranks] = (
        np.rint(traffic.clip(0, 1) * _WHOLE),
        np.rint(rooted * _WHOLE),
    )
    graph = sparse.csr_array(capacity)
    found: dict[bytes, Bools] = {}
    for sink in sinks.tolist():
        flow = maximum_flow(graph, ranks, sink)
        effort.spend(5e-4 + 1e-7 * graph.nnz)
        if flow.flow_value >= _WHOLE * (1 - CLOSE_ENOUGH):
            continue
        residual = (graph - flow.flow) > 0
        near_source, near_sink = np.zeros((2, ranks + 1), bool)
        near_source[breadth_first_order(residual, ranks, return_predecessors=False)] = True
        near_sink[breadth_first_order(residual.T, sink, return_predecessors=False)] = True
        for inside in (near_source[:ranks], ~near_sink[:ranks]):
            found[inside.tobytes()] = inside
    return list(found.values())
