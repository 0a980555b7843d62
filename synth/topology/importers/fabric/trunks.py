"""The links between switches: their bandwidth where the file gives none, and which of them a job can use."""

from __future__ import annotations

from collections import Counter, defaultdict

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import shortest_path

from synth.topology.defaults import TRUNK_LATENCY
from synth.topology.graph import Link
from synth.topology.importers.fabric.network import Fabric


def trunks(fabric: Fabric, host_bandwidth: float, taper: float) -> list[Link]:
    """One link per pair of switches. In a tree, a leaf sends up 1 / `taper` of what all its hosts can."""
    from_below: defaultdict[str, float] = defaultdict(float)
    for ports in fabric.hosts.values():
        for port in ports:
            from_below[port.switch] += host_bandwidth / len(ports) / taper
    parents = Counter(cable.tail for cable in fabric.cables)
    merged: defaultdict[tuple[str, str], float] = defaultdict(float)
    for tail, head, bandwidth in fabric.cables:
        if bandwidth is None:
            bandwidth = from_below[tail] / parents[tail]
            from_below[head] += bandwidth
        merged[min(tail, head), max(tail, head)] += bandwidth
    return [Link(*ends, bandwidth, TRUNK_LATENCY) for ends, bandwidth in merged.items() if bandwidth]


def usable(links: list[Link], drops: list[Link]) -> list[Link]:
    """Without the switches that no route can take that starts and ends on `drops`, the hosts' cables.

    A route is a shortest path among the links of some least width, which is at most that of a drop.
    """
    drop_width: defaultdict[tuple[str, str], float] = defaultdict(float)
    for drop in drops:
        drop_width[drop.tail, drop.head] += drop.bandwidth
    leaves = dict.fromkeys(drop.head for drop in drops)
    switches = dict.fromkeys([*leaves, *(end for link in links for end in link[:2])])
    number = {switch: index for index, switch in enumerate(switches)}
    ends = np.array([(number[link.tail], number[link.head]) for link in links], int).reshape(-1, 2)
    width = np.minimum([link.bandwidth for link in links], max(drop_width.values()))
    sources = np.arange(len(leaves))
    kept = np.arange(len(number)) < len(leaves)
    for least in np.unique(width):
        wide = width >= least
        graph = sparse.csr_matrix((width[wide], tuple(ends[wide].T)), (len(number), len(number)))
        hops = shortest_path(graph, directed=False, unweighted=True, indices=sources)
        for from_leaf in hops:
            undecided = np.flatnonzero(~kept & np.isfinite(from_leaf))
            reached = np.flatnonzero(np.isfinite(from_leaf[sources]))
            detour = from_leaf[undecided] + hops[np.ix_(reached, undecided)] - from_leaf[reached, None]
            kept[undecided] = (detour == 0).any(axis=0)
    return [link for link, both_kept in zip(links, kept[ends].all(axis=1), strict=True) if both_kept]
