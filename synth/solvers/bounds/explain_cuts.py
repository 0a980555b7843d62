"""Full links, sorted into the cuts that they form around groups of GPUs."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from synth.arrays import Bools, Ints
from synth.topology.graph import Topology
from synth.topology.routes import MOST_RANKS_ROUTED_WHOLE, all_routes

Direction = Literal["into", "out of", "elsewhere"]


class Crossing(NamedTuple):
    """One link, or several in series, as the devices that it passes. Bytes per second."""

    devices: tuple[str, ...]
    bandwidth: float


@dataclass(frozen=True)
class Cut:
    """The full links into or out of some GPUs. Those that enclose none are `elsewhere`."""

    direction: Direction
    gpus: tuple[str, ...]
    crossings: tuple[Crossing, ...]  # the slowest first
    bandwidth: float  # of all crossings together
    load: float  # the bytes that they carry at the limit, over the collective's size


@dataclass(frozen=True, eq=False)
class Bottleneck:
    """The links that are full at the limit."""

    links: Ints = field(repr=False)  # rows of the topology's link columns
    cuts: tuple[Cut, ...]

    @classmethod
    def of(cls, topology: Topology, throughput: float, tight: Bools) -> Bottleneck:
        """Devices that other links than the `tight` ones join are on the same side of every cut."""
        used = _used(topology)
        slack = used & ~both_ways(topology, tight)
        ends = topology.tail[slack], topology.head[slack]
        graph = sparse.csr_array((np.ones(slack.sum()), ends), (len(topology.devices),) * 2)
        sides, side = connected_components(graph, directed=False)
        tight = tight | _full_by_conservation(topology, tight, used, side)
        gpus: list[list[str]] = [[] for _ in range(sides)]
        for gpu, its_side in zip(topology.gpus, side.tolist(), strict=False):
            gpus[its_side].append(gpu)
        sizes = [(len(its) or np.inf, devices) for its, devices in zip(gpus, np.bincount(side), strict=True)]

        found: dict[tuple[int, Direction], list[Crossing]] = defaultdict(list)
        for chain in _chains(topology, np.flatnonzero(tight), side):
            passed = np.column_stack([topology.tail[chain], topology.head[chain]]).ravel().tolist()
            names = tuple(topology.devices[device] for device in dict.fromkeys(passed))
            crossing = Crossing(names, float(topology.bandwidth[chain].min()))
            found[_place(int(side[passed[0]]), int(side[passed[-1]]), sizes)].append(crossing)

        cuts = []
        for (inside, direction), crossings in sorted(found.items()):
            total = sum(crossing.bandwidth for crossing in crossings)
            enclosed = () if direction == "elsewhere" else tuple(gpus[inside])
            crossings.sort(key=lambda crossing: crossing.bandwidth)
            cuts.append(Cut(direction, enclosed, tuple(crossings), total, total / throughput))
        return cls(np.flatnonzero(tight), tuple(cuts))


def both_ways(topology: Topology, links: Bools) -> Bools:
    """These links and their opposites."""
    devices = len(topology.devices)
    cable = np.minimum(topology.tail, topology.head) * devices + np.maximum(topology.tail, topology.head)
    return np.isin(cable, cable[links])


def _used(topology: Topology) -> Bools:
    """A link that no route takes, such as PCIe beside NVLink, bridges no cut. Too dear to ask at scale."""
    if topology.ranks > MOST_RANKS_ROUTED_WHOLE:
        return np.ones(len(topology.tail), bool)
    return np.asarray(all_routes(topology).share.sum(axis=0) > 0)


def _full_by_conservation(topology: Topology, tight: Bools, used: Bools, side: Ints) -> Bools:
    """Switches pass on what they get: where the full links in match all links out, those are full too."""
    source, target = side[topology.tail], side[topology.head]
    crossing = used & (source != target)
    full = np.zeros_like(tight)
    for near, far in (source, target), (target, source):
        passed = np.bincount(near, topology.bandwidth * (crossing & tight), side.max() + 1)
        room = np.bincount(far, topology.bandwidth * crossing, side.max() + 1)
        filled = np.isclose(passed, room)
        filled[side[: topology.ranks]] = False
        full |= crossing & filled[far]
    return full


def _place(source: int, target: int, sizes: list[tuple[float, int]]) -> tuple[int, Direction]:
    """A crossing counts for the smaller side. A size is GPUs (infinite for none), then devices."""
    behind, ahead = sizes[source], sizes[target]
    if source == target or behind[0] == ahead[0] == np.inf:
        return len(sizes), "elsewhere"
    return (target, "into") if ahead <= behind else (source, "out of")


def _chains(topology: Topology, links: Ints, side: Ints) -> list[list[int]]:
    """The links, joined end to end wherever switches lie between exactly two cables."""
    tail, head = topology.tail.tolist(), topology.head.tolist()
    cables: dict[int, set[frozenset[int]]] = defaultdict(set)
    leaving: dict[int, list[int]] = defaultdict(list)
    for link in links.tolist():
        if side[tail[link]] != side[head[link]]:
            leaving[side[tail[link]]].append(link)
            for end in tail[link], head[link]:
                cables[side[end]].add(frozenset((tail[link], head[link])))
    passages = {one for one, its in cables.items() if len(its) == 2} - set(side[: topology.ranks].tolist())
    following = {
        link: onward
        for group in leaving.values()
        for link in group
        if side[head[link]] in passages
        for onward in leaving.get(side[head[link]], ())
        if (tail[onward], head[onward]) != (head[link], tail[link])
    }
    chains = [[link] for link in sorted(set(links.tolist()) - set(following.values()))]
    for chain in chains:
        while chain[-1] in following:
            chain.append(following[chain[-1]])
    return chains
