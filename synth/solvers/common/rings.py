"""Several rings that together use up the links.

As in NCCL's graph search, rings are added one at a time over the links with the most capacity left, and a
ring visits each machine once: in through one NIC, along every GPU, and out through another.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from synth.arrays import Bools, Floats, Ints
from synth.schedule.cost import CostModel
from synth.solvers.common.network import Network
from synth.topology.graph import Topology
from synth.topology.routes import routes

_SPARE_MOVES = 150
_MOVES_PER_NODE = 3
_MOST_RINGS = 16
_MOST_ATTEMPTS = 24
_HOPS_FOR_ALL_ATTEMPTS = 4096
_SAME = 1 + 1e-9
_WORTH_MORE_RINGS = 1.02


@dataclass(frozen=True)
class Packing:
    """Rings, one per row, and the bytes per second that they carry together when each has an equal share."""

    rings: Ints
    throughput: float = 0.0


def rings_within(topology: Topology, network: Network, members: Ints) -> Packing:
    """Rings through `members`; none where no cycle is found."""
    (hops,) = _hops(topology, network, [(members, members)])
    best = Packing(np.zeros((0, len(members)), np.int64))
    if not hops.width.any():
        return best
    links = np.unique(hops.share[np.flatnonzero(hops.width)].indices)
    ceiling = min(
        np.bincount(end[links], topology.delivered[links], len(topology.devices))[members].min()
        for end in (topology.tail, topology.head)
    )
    count = _rings_to_fill(ceiling / topology.efficiency[links].max(), [hops])  # widths are line rates
    # An early ring can spoil the links for later ones, so ties are broken differently in each attempt.
    random, order = np.random.default_rng(0), np.arange(len(members))
    for _ in range(np.clip(_HOPS_FOR_ALL_ATTEMPTS // (count * len(members)), 1, _MOST_ATTEMPTS)):
        load, rings, peaks = np.zeros(len(topology.tail)), list[Ints](), []
        while len(rings) < count and (ring := _next_cycle(hops, load, rings, order)) is not None:
            hops.occupy(load, ring, np.roll(ring, -1))
            rings.append(ring)
            peaks.append(load.max())
        best = _best_prefix(best, [members[ring] for ring in rings], peaks)
        if best.throughput * _WORTH_MORE_RINGS >= ceiling:
            break
        order = random.permutation(order)
    return best


def rings_across(topology: Topology, network: Network, machines: list[Ints]) -> Packing:
    """Rings through two or more `machines` in that order, each listed rail by rail; none if none is found."""
    following = [*machines[1:], machines[0]]
    hops = _hops(topology, network, list(zip(machines * 2, machines + following, strict=True)))
    inside, across = hops[: len(machines)], hops[len(machines) :]
    ceiling = min(boundary.width.max(axis=axis).sum() for boundary in across for axis in (0, 1))
    load, rings, peaks = np.zeros(len(topology.tail)), list[Ints](), []
    for number in range(_rings_to_fill(ceiling, across) if ceiling else 0):
        if (paths := _next_paths(inside, across, load, number)) is None:
            break
        rings.append(np.concatenate([ranks[path] for ranks, path in zip(machines, paths, strict=True)]))
        peaks.append(load.max())
    return _best_prefix(Packing(np.zeros((0, network.ranks), np.int64)), rings, peaks)


@dataclass(frozen=True, eq=False)
class _Hops:
    """The routes from each rank of one group to each rank of another."""

    share: sparse.csr_array
    width: Floats
    distance: Floats
    model: CostModel

    @cached_property
    def _seconds_per_byte(self) -> Floats:
        return np.asarray(self.model.on(self.share.indices).transfer(self.share.data))

    def strain(self, load: Floats) -> Floats:
        """Per pair, the load of its busiest link if one more ring went there; infinite without a route."""
        starts = self.share.indptr
        routed = starts[1:] > starts[:-1]
        strain = np.full(self.width.size, np.inf)
        strain[routed] = np.maximum.reduceat(
            load[self.share.indices] + self._seconds_per_byte, starts[:-1][routed]
        )
        return np.where(self.width > 0, strain.reshape(self.width.shape), np.inf)

    def occupy(self, load: Floats, src: Ints, dst: Ints) -> None:
        used = np.zeros(self.width.shape, bool)
        used[src, dst] = True
        entries = used.ravel().repeat(np.diff(self.share.indptr))
        np.add.at(load, self.share.indices[entries], self._seconds_per_byte[entries])


def _hops(topology: Topology, network: Network, groups: list[tuple[Ints, Ints]]) -> list[_Hops]:
    src = np.concatenate([a.repeat(len(b)) for a, b in groups])
    dst = np.concatenate([np.tile(b, len(a)) for a, b in groups])
    share, hops, first = routes(topology, src, dst).share, [], 0
    model = CostModel.of(topology, src, dst)
    for a, b in groups:
        pairs, rows = np.ix_(a, b), share[first : (first := first + len(a) * len(b))]
        hops.append(_Hops(rows, network.width[pairs], network.seconds(pairs), model))
    return hops


def _rings_to_fill(capacity: float, hops: list[_Hops]) -> int:
    narrowest = min(group.width[group.width > 0].min() for group in hops)
    return int(np.clip(round(capacity / narrowest), 1, _MOST_RINGS))


def _best_prefix(best: Packing, rings: list[Ints], peaks: list[float]) -> Packing:
    for count, peak in enumerate(peaks, 1):
        if count / peak > best.throughput * _WORTH_MORE_RINGS:
            best = Packing(np.array(rings[:count]), count / peak)
    return best


def _next_cycle(hops: _Hops, load: Floats, rings: list[Ints], order: Ints) -> Ints | None:
    strain = hops.strain(load)
    if rings and strain[np.roll(rings[-1], -1), rings[-1]].max() <= load.max() * _SAME:
        return rings[-1][::-1]
    shuffle = np.ix_(order, order)
    cycle = _lightest_path(strain[shuffle], hops.distance[shuffle], 0, 0, load.max())
    return None if cycle is None else order[cycle]


def _next_paths(inside: list[_Hops], across: list[_Hops], load: Floats, number: int) -> list[Ints] | None:
    """The way of ring `number` through each machine. Its traffic is added to `load`."""
    machines = len(across)
    entries, exits = [-1] * machines, [-1] * machines
    # One pattern for all boundaries keeps the rings periodic, and so their table small. Most of them
    # decide, since a slow NIC makes one look as if it had rails.
    keeps_rails = 2 * sum(np.ptp(boundary.distance[0]) > 0 for boundary in across) > machines
    for here, boundary in enumerate(across):
        there = (here + 1) % machines
        strain = boundary.strain(load)
        senders, receivers = strain.shape
        if senders > 1 and entries[here] >= 0:
            strain[entries[here]] = np.inf
        if receivers > 1 and exits[there] >= 0:
            strain[:, exits[there]] = np.inf
        # Every ring follows the same pattern of NICs, one rail further on, so that no two collide. Where
        # changing rails between machines costs more, it changes inside them: 0, 1, 0, 1 and, if odd, 2.
        leave, enter = number + 1, number
        if keeps_rails:
            leave = enter = number + (2 if there == 0 and machines % 2 else here % 2)
        detour = ((np.arange(senders) - leave) % senders)[:, None] + (
            np.arange(receivers) - enter
        ) % receivers
        excess = np.where(strain <= strain.min() * _SAME, 0, strain)
        chosen = np.lexsort((detour.ravel(), boundary.distance.ravel(), excess.ravel()))[:1]
        if np.isinf(strain.min()):
            return None
        boundary.occupy(load, *np.divmod(chosen, receivers))
        exits[here], entries[there] = divmod(int(chosen[0]), receivers)

    paths, peak = [], load.max()
    for hops, start, end in zip(inside, entries, exits, strict=True):
        if (path := _lightest_path(hops.strain(load), hops.distance, start, end, peak)) is None:
            return None
        hops.occupy(load, path[:-1], path[1:])
        paths.append(path)
    return paths


def _lightest_path(strain: Floats, distance: Floats, start: int, end: int, peak: float) -> Ints | None:
    """A path through all nodes that raises the highest load, `peak`, as little as can be found."""
    if len(strain) == 1:
        return np.array([start])
    unavoidable = max(
        peak, np.delete(strain.min(axis=1), end).max(), np.delete(strain.min(axis=0), start).max()
    )
    higher = np.unique(strain[(strain > unavoidable * _SAME) & (strain < np.inf)])
    for limit in [unavoidable, *higher[:2], *higher[2:][-1:]] if unavoidable < np.inf else []:
        if (path := _hamiltonian_path(strain <= limit * _SAME, distance, start, end)) is not None:
            return path
    return None


def tour(allowed: Bools, distance: Floats) -> Ints:
    """A short Hamiltonian cycle or, where none is found, the nearest-neighbour order."""
    if (cycle := _hamiltonian_path(allowed, distance, 0, 0)) is not None:
        return cycle
    order, visited = [0], np.zeros(len(allowed))
    while len(order) < len(allowed):
        visited[order[-1]] = np.inf
        order.append(int((distance[order[-1]] + visited).argmin()))
    return np.array(order)


def _hamiltonian_path(allowed: Bools, distance: Floats, start: int, end: int) -> Ints | None:
    """All nodes in order from `start` to `end`; a cycle, listed without its return, if the two are the same.

    Depth first: the nearest node next and, among equals, the one with the fewest ways on (Warnsdorff's rule).
    The moves are limited, so None does not prove that there is no path.
    """
    nodes = len(allowed)
    if nodes == 1:
        return np.array([start])
    adjacent = allowed | allowed.T
    unvisited = np.ones(nodes, bool)
    unvisited[[start, end]] = False
    ways_on = adjacent[unvisited].sum(axis=0) + adjacent[end]
    inner_nodes = int(unvisited.sum())

    def choices(node: int) -> list[int]:
        """The best one last."""
        near = (adjacent[node] & unvisited).nonzero()[0]
        # A neighbour with a single way on is entered now or never.
        urgent = near[ways_on[near] <= 1]
        if len(urgent) > 1 or not ways_on[end]:
            return []
        near = urgent if len(urgent) else near
        near = near[allowed[node, near]]
        return list(near[np.lexsort((ways_on[near], distance[node, near]))[::-1]].tolist())

    path, untried = [start], [choices(start)]
    for _ in range(_SPARE_MOVES + _MOVES_PER_NODE * nodes):
        if len(path) > inner_nodes and allowed[path[-1], end]:
            return np.array(path if start == end else [*path, end])
        while not untried[-1]:
            if len(path) == 1:
                return None
            untried.pop()
            unvisited[left := path.pop()] = True
            ways_on += adjacent[left]
        path.append(node := untried[-1].pop())
        unvisited[node] = False
        ways_on -= adjacent[node]
        untried.append(choices(node))
    return None
