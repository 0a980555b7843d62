"""The fixed route between each ordered pair of GPUs, and whether routes and relays join them all.

Among the paths with no GPU inside, a route takes those whose bottleneck is at least 0.9 of the widest, then
those with the fewest links, and spreads its traffic evenly over them. Without peer access, a pair that no
NVLink joins goes to the sender's CPU and on from there. Searches run for many sources at once,
as arrays of shape (sources, devices) and (sources, links).
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import scipy  # it loads its parts on first use, and reading a schedule uses none
from numpy.typing import ArrayLike, NDArray

from synth.arrays import Bools, Floats, Ints
from synth.topology.automorphisms import automorphisms, orbits
from synth.topology.graph import Routes as Routes
from synth.topology.graph import Topology
from synth.topology.symmetry import Symmetry

NEARLY_WIDEST = 0.9
_CELLS_PER_BATCH = 1 << 20
MOST_RANKS_ROUTED_WHOLE = 256

_tables: WeakKeyDictionary[Topology, _RouteTable] = WeakKeyDictionary()
_routable: WeakKeyDictionary[Topology, Bools] = WeakKeyDictionary()
_peer_linked: WeakKeyDictionary[Topology, Bools] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Restriction:
    """The routing of a view in which only some `pairs` have a route. Solvers keep to them unawares."""

    whole: Topology
    pairs: Bools  # all of which have a route in the whole
    symmetry: Symmetry  # it must map the pairs to themselves

    def routes(self, src: Ints, dst: Ints) -> Routes:
        # A GPU has no route to itself.
        return routes(self.whole, src, np.where(self.pairs[src, dst], dst, src))

    def symmetries(self, fixed: int | None) -> Ints:
        return self.symmetry.fixing(fixed).generators


def unrestricted(topology: Topology) -> Topology:
    return topology.routing.whole if isinstance(topology.routing, Restriction) else topology


def routes(topology: Topology, src: ArrayLike, dst: ArrayLike) -> Routes:
    """The routes from `src[i]` to `dst[i]`. A GPU has no route to itself."""
    if not topology.routing and topology not in _tables:
        _tables[topology] = _RouteTable(topology)
    return (topology.routing or _tables[topology]).routes(
        np.asarray(src, np.int64), np.asarray(dst, np.int64)
    )


def all_routes(topology: Topology) -> Routes:
    """The routes of all N x N pairs, in row `src * N + dst`."""
    return routes(topology, *np.divmod(np.arange(topology.ranks**2), topology.ranks))


def between_devices(topology: Topology, src: Ints, dst: Ints) -> Routes:
    """By the same rule, for a few pairs that may be switches."""
    return _Router(topology).route(src, dst)


def routable(topology: Topology) -> Bools:
    """Shape (N, N): whether there is a route from one GPU to another. Far cheaper than finding the routes."""
    if isinstance(topology.routing, Restriction):
        return topology.routing.pairs
    if topology.routing and topology not in _routable:
        _routable[topology] = all_routes(topology).width.reshape(topology.ranks, -1) > 0
    if topology not in _routable:
        router, ranks = _Router(topology), np.arange(topology.ranks)
        found = np.concatenate([router.reaches(ranks[start : start + 64]) for start in ranks[::64]])
        np.fill_diagonal(found, False)
        _routable[topology] = found
    return _routable[topology]


def peer_linked(topology: Topology) -> Bools:
    """Shape (N, N): whether NVLink or xGMI alone leads from one GPU to another."""
    if topology not in _peer_linked:
        _peer_linked[topology] = routable(topology.with_links(topology.is_peer_link))
    return _peer_linked[topology]


def through_host(topology: Topology, src: Ints, dst: Ints) -> Bools:
    """Per pair: whether it exchanges through the host memory of its machine."""
    if topology.traits.peer_access:
        return np.zeros(len(src), bool)
    machine = topology.machine_of_rank
    return np.asarray((machine[src] == machine[dst]) & (src != dst) & ~peer_linked(topology)[src, dst])


def cut_off(topology: Topology) -> tuple[str, str] | None:
    """A GPU that cannot exchange with all others, even through relays, and what it lacks."""
    if not topology.routing and _surely_connected(topology):
        return None
    has_route, names = routable(topology), topology.gpus
    for rank in np.flatnonzero(~has_route.any(axis=0))[:1]:
        return names[rank], f"nothing reaches GPU {names[rank]!r}"
    for rank in np.flatnonzero(~has_route.any(axis=1))[:1]:
        return names[rank], f"GPU {names[rank]!r} reaches no other GPU"
    for rank in np.flatnonzero(~_reached_from_first(has_route))[:1]:
        return names[rank], f"no path leads from GPU {names[0]!r} to GPU {names[rank]!r}"
    for rank in np.flatnonzero(~_reached_from_first(has_route.T))[:1]:
        return names[rank], f"no path leads from GPU {names[rank]!r} to GPU {names[0]!r}"
    return None


class _RouteTable:
    """The routes from one GPU of each orbit. An automorphism carries them to the other GPUs."""

    def __init__(self, topology: Topology) -> None:
        self.ranks, self.devices = topology.ranks, len(topology.devices)
        self.tail, self.head = topology.tail, topology.head
        moves = (
            automorphisms(topology, None)
            if self.ranks > MOST_RANKS_ROUTED_WHOLE
            else np.zeros((0, self.ranks), int)
        )
        self.orbit = orbits(moves[:, : self.ranks])
        leaders = np.unique(self.orbit, return_index=True)[1]
        self.found = _routes_from(
            topology, leaders.repeat(self.ranks), np.tile(np.arange(self.ranks), len(leaders))
        )
        # Row r of `carried` takes r's leader to r, and row r of `returned` undoes that for the GPUs.
        self.carried = self.returned = None
        if len(moves):
            self.carried = np.zeros((self.ranks, self.devices), np.int32)
            self.carried[leaders] = np.arange(self.devices)
            reached, seen = leaders.tolist(), set(leaders.tolist())
            for rank in reached:
                for move in moves:
                    if (image := int(move[rank])) not in seen:
                        self.carried[image] = move[self.carried[rank]]
                        reached.append(image)
                        seen.add(image)
            self.returned = np.zeros((self.ranks, self.ranks), np.int16)
            np.put_along_axis(self.returned, self.carried[:, : self.ranks], np.arange(self.ranks), axis=1)

    def routes(self, src: Ints, dst: Ints) -> Routes:
        if self.carried is None or self.returned is None:
            return self.found[src * self.ranks + dst]
        found = self.found[self.orbit[src] * self.ranks + self.returned[src, dst]]
        share, source = found.share, src.repeat(np.diff(found.share.indptr))
        tail, head = (
            self.carried[source, end[share.indices]].astype(np.int64) for end in (self.tail, self.head)
        )
        links = np.searchsorted(self.tail * self.devices + self.head, tail * self.devices + head)
        return replace(found, share=scipy.sparse.csr_array((share.data, links, share.indptr), share.shape))


def _routes_from(topology: Topology, src: Ints, dst: Ints) -> Routes:
    router = _Router(topology)
    found = router.route(src, dst)
    rows, cpus = np.flatnonzero(through_host(topology, src, dst)), np.flatnonzero(topology.is_cpu)
    if not len(rows) or not len(cpus):
        return found
    inside = np.flatnonzero(
        topology.machine_of_device[topology.tail] == topology.machine_of_device[topology.head]
    )
    graph = scipy.sparse.csr_array(
        (np.ones(len(inside)), (topology.head[inside], topology.tail[inside])), (len(topology.devices),) * 2
    )
    nearest = scipy.sparse.csgraph.dijkstra(graph, indices=cpus, min_only=True, return_predecessors=True)[2][
        src[rows]
    ]
    rows, nearest = rows[nearest >= 0], nearest[nearest >= 0].astype(np.int64)
    up, down = router.route(src[rows], nearest), router.route(nearest, dst[rows])
    hosted = Routes(up.share + down.share, up.latency + down.latency, np.minimum(up.width, down.width))
    usable = np.flatnonzero((hosted.width > 0) & (found.width[rows] > 0))
    chosen = np.arange(len(src))
    chosen[rows[usable]] = len(src) + usable
    share = scipy.sparse.csr_array(scipy.sparse.vstack([found.share, hosted.share]))
    return Routes(share, np.append(found.latency, hosted.latency), np.append(found.width, hosted.width))[
        chosen
    ]


class _Router:
    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        # Sorted by head, the links into one device are adjacent and reduce in one call.
        self.link = np.argsort(topology.head, kind="stable")
        self.tail, self.head = topology.tail[self.link], topology.head[self.link]
        self.bandwidth, self.latency = topology.bandwidth[self.link], topology.latency[self.link]
        self.entered, self.first_link = np.unique(self.head, return_index=True)
        self.batch = max(1, _CELLS_PER_BATCH // max(1, len(self.link)))

    def route(self, src: Ints, dst: Ints) -> Routes:
        width = np.zeros(len(src))
        sources, source_of = np.unique(src, return_inverse=True)
        for batch, pairs in self._batches(len(sources), source_of):
            width[pairs] = self._widest(sources[batch])[source_of[pairs] - batch.start, dst[pairs]]
        width[src == dst] = 0

        # One search serves all pairs with the same source and the same narrowest admitted link.
        routed = np.flatnonzero(width)
        levels = np.unique(self.bandwidth)
        level = np.searchsorted(levels, NEARLY_WIDEST * width[routed])
        searches, search_of = np.unique(src[routed] * len(levels) + level, return_inverse=True)
        latency = np.full(len(src), np.inf)
        entries = [(np.zeros(0), np.zeros(0, np.int64), np.zeros(0, np.int64))]
        for batch, members in self._batches(len(searches), search_of):
            source, narrowest = np.divmod(searches[batch], len(levels))
            pairs, search = routed[members], search_of[members] - batch.start
            last_hop, paths, slowest = self._shortest(source, levels[narrowest])
            latency[pairs] = slowest[search, dst[pairs]]
            shares = self._trace_back(last_hop, paths, search, dst[pairs]).tocoo()
            entries.append((shares.data, pairs[shares.row], shares.col))
        values, rows, links = map(np.concatenate, zip(*entries, strict=True))
        return Routes(
            scipy.sparse.csr_array((values, (rows, links)), (len(src), len(self.link))), latency, width
        )

    def reaches(self, source: Ints) -> Bools:
        """Per source and GPU, whether a path joins them. Each of up to 64 sources is one bit of a word."""
        bit = np.uint64(1) << np.arange(len(source), dtype=np.uint64)
        usable = np.bitwise_or.reduce(self._usable(source) * bit[:, None], axis=0)
        reached = np.zeros(len(self.topology.devices), np.uint64)
        reached[source] = bit
        while (fresh := reached[self.tail] & usable & ~reached[self.head]).any():
            reached[self.entered] |= np.bitwise_or.reduceat(fresh, self.first_link)
        return np.asarray((reached[: self.topology.ranks] & bit[:, None]) > 0)

    def _batches(self, count: int, owner: Ints) -> list[tuple[slice, Ints]]:
        """Slices of `range(count)`, each with the positions in `owner` that fall into it."""
        order = np.argsort(owner, kind="stable")
        starts = range(0, count, self.batch)
        parts = np.split(order, np.searchsorted(owner[order], starts[1:]))
        return [(slice(start, start + self.batch), part) for start, part in zip(starts, parts, strict=False)]

    def _usable(self, source: Ints) -> Bools:
        """Per source and link: whether a path may take it. None leaves a GPU or another machine."""
        machine = self.topology.machine_of
        leaves_machine = (machine[self.tail] >= 0) & (machine[self.tail] != machine[self.head])
        foreign = machine[self.tail] != machine[source][:, None]
        forwards = (self.tail >= self.topology.ranks) | (self.tail == source[:, None])
        usable: Bools = forwards & ~(leaves_machine & foreign)
        return usable

    def _into_devices(self, combine: np.ufunc, per_link: NDArray[Any]) -> Floats:
        per_device = np.zeros((len(per_link), len(self.topology.devices)))
        if len(self.link):
            per_device[:, self.entered] = combine.reduceat(per_link, self.first_link, axis=1)
        return per_device

    def _widest(self, source: Ints) -> Floats:
        capacity = self.bandwidth * self._usable(source)
        width: Floats = np.zeros((len(source), len(self.topology.devices)))
        width[np.arange(len(source)), source] = np.inf
        while True:
            offered = self._into_devices(np.maximum, np.minimum(width[:, self.tail], capacity))
            wider = offered > width
            width = np.maximum(width, offered)
            if not wider[:, self.topology.ranks :].any():
                return width

    def _shortest(self, source: Ints, narrowest: Floats) -> tuple[Bools, Floats, Floats]:
        """Breadth first: the links that end a shortest path, and per device their count and worst latency."""
        usable = self._usable(source) & (self.bandwidth >= narrowest[:, None])
        paths: Floats = np.zeros((len(source), len(self.topology.devices)))
        paths[np.arange(len(source)), source] = 1
        slowest, last_hop, frontier = np.zeros_like(paths), np.zeros_like(usable), paths > 0
        while (hop := usable & frontier[:, self.tail] & (paths == 0)[:, self.head]).any():
            arriving = self._into_devices(np.add, paths[:, self.tail] * hop)
            slowest += self._into_devices(np.maximum, (slowest[:, self.tail] + self.latency) * hop)
            paths += arriving
            last_hop |= hop
            frontier = arriving > 0
        return last_hop, paths, slowest

    def _trace_back(self, last_hop: Bools, paths: Floats, search: Ints, dst: Ints) -> scipy.sparse.csr_array:
        """Walk from each destination to its source, splitting by the number of paths behind each link."""
        devices = paths.shape[1]
        row, link = np.nonzero(last_hop)
        here, behind = row * devices + self.head[link], row * devices + self.tail[link]
        split = paths.flat[behind] / paths.flat[here]
        back = scipy.sparse.csr_array((split, (here, behind)), (paths.size, paths.size))
        uses = scipy.sparse.csr_array((split, (here, self.link[link])), (paths.size, len(self.link)))
        ends = np.arange(len(dst)), search * devices + dst
        front = scipy.sparse.csr_array((np.ones(len(dst)), ends), (len(dst), paths.size))
        shares = front @ uses
        while (front := front @ back).nnz:
            shares += front @ uses
        return shares


def _surely_connected(topology: Topology) -> bool:
    """In time linear in the links. It misses only paths that leave their own machine twice.

    Each switch has a second vertex for traffic that has left its source's machine and may leave no other.
    """
    tail, head, count = topology.tail, topology.head, len(topology.devices)
    machine = topology.machine_of
    stays = machine[tail] == machine[head]
    abroad = np.where(head < topology.ranks, head, head + count)
    goes_on = (tail >= topology.ranks) & (stays | (machine[tail] < 0))
    tails = np.concatenate([tail, tail[goes_on] + count])
    heads = np.concatenate([np.where(stays, head, abroad), abroad[goes_on]])
    graph = scipy.sparse.csr_array((np.ones(len(tails)), (tails, heads)), (2 * count, 2 * count))
    component = scipy.sparse.csgraph.connected_components(graph, connection="strong")[1]
    return bool((component[: topology.ranks] == component[0]).all())


def _reached_from_first(has_route: Bools) -> Bools:
    reached: Bools = np.arange(len(has_route)) == 0
    frontier = reached
    while (frontier := has_route[frontier].any(axis=0) & ~reached).any():
        reached = reached | frontier
    return reached
