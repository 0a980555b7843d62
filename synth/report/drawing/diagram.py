"""What to draw of a topology: all of a machine, or a folded cluster and the insides of its machines."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from synth.arrays import Ints, bucketed
from synth.solvers.bounds.bottleneck import abridged
from synth.topology.graph import Topology
from synth.topology.islands import islands, nearest_part
from synth.words import counted

_MOST_GPUS_UNFOLDED = 12  # of a topology that does not list its machines
_MOST_UNFOLDED = 4
_MOST_IN_A_ROW = 16
_MOST_KINDS = 7
_MOST_INSIDES = 3

Kind = Literal["gpu", "switch", "machine", "network"]
_Key = TypeVar("_Key", bound=Hashable)


class Node(NamedTuple):
    label: str
    kind: Kind
    odd: bool = False  # unlike the commonest machine, or unlike its devices


class Edge(NamedTuple):
    first: int
    second: int
    label: str
    bandwidth: float
    marked: bool
    one_way: bool


@dataclass(frozen=True)
class Diagram:
    title: str
    nodes: list[Node]
    edges: list[Edge]


class _Connection(NamedTuple):
    tail: int
    head: int
    bandwidth: float
    back: float  # the bandwidth from head to tail; 0 on a one-way link
    marked: bool


class _Part(NamedTuple):
    """A node that stands for `copies` things alike, which hold these devices."""

    node: Node
    devices: Sequence[int]
    copies: int = 1
    noun: str = ""  # for one of them


def diagrams(topology: Topology, marked: Ints) -> list[Diagram]:
    """`marked` are the rows of the links to highlight."""
    cables, machines = _cables(topology, marked), _machines(topology)
    if len(machines) < 2:
        return [_diagram("", _devices(topology, range(len(topology.devices)), cables), cables)]

    kinds = _kinds(machines, cables)
    housed = {device: at for at, devices in enumerate(machines.values()) for device in devices}
    outer = [one for one in cables if housed.get(one.tail, -1) != housed.get(one.head, -2)]
    fabric = [device for device in range(len(topology.devices)) if device not in housed]
    # Where machines are wired to each other, the wiring is what there is to see.
    wired = {frozenset(housed.get(end) for end in cable[:2]) for cable in outer}
    unfolded = len(machines) <= _MOST_UNFOLDED if fabric else _fits_a_page(len(machines), len(wired))
    groups = [[name] for name in machines] if unfolded else kinds
    if len(groups) > _MOST_KINDS and not unfolded:
        groups = [*kinds[: _MOST_KINDS - 1], [name for kind in kinds[_MOST_KINDS - 1 :] for name in kind]]
    parts = []
    for names in groups:
        devices = [device for name in names for device in machines[name]]
        gpus = sum(device < topology.ranks for device in devices)
        label = f"{_counted(names, 'machines')}\n{counted(gpus, 'GPU')}"
        node = Node(label, "machine", odd=names[0] not in kinds[0])
        parts.append(_Part(node, devices, len(names), "machine"))
    found = [_diagram("The cluster", parts + _folded(topology, fabric, parts, outer), outer)]

    for names in kinds[:_MOST_INSIDES]:
        inside = set(machines[names[0]])
        own = [cable for cable in cables if cable.tail in inside or cable.head in inside]
        outside = _Part(Node("network", "network"), list({end for one in own for end in one[:2]} - inside))
        title = f"Inside {names[0]}" + f", and {len(names) - 1} more like it" * (len(names) > 1)
        diagram = _diagram(title, [*_devices(topology, machines[names[0]], own), outside], own)
        nodes = [node._replace(label=node.label.removeprefix(f"{names[0]}/")) for node in diagram.nodes]
        found.append(replace(diagram, nodes=nodes))
    return found[:2] + [_contrasted(odd, found[1]) for odd in found[2:]]


def _fits_a_page(nodes: int, edges: int) -> bool:
    """Few nodes, or no more edges than a torus of two dimensions has."""
    return nodes <= _MOST_IN_A_ROW or (nodes <= _MOST_IN_A_ROW**2 and edges <= 2 * nodes)


def _contrasted(odd: Diagram, common: Diagram) -> Diagram:
    """Flag the devices whose links are those of no device in the common machine."""

    def links(diagram: Diagram) -> list[list[str]]:
        return [
            sorted(one.label for one in diagram.edges if at in one[:2]) for at in range(len(diagram.nodes))
        ]

    usual = links(common)
    nodes = [
        node._replace(odd=own not in usual and node.kind != "network")
        for node, own in zip(odd.nodes, links(odd), strict=True)
    ]
    return replace(odd, nodes=nodes)


def _cables(topology: Topology, marked: Ints) -> list[_Connection]:
    ends = list(zip(topology.tail.tolist(), topology.head.tolist(), strict=True))
    speed = dict(zip(ends, topology.bandwidth.tolist(), strict=True))
    tight = {frozenset(ends[link]) for link in marked.tolist()}
    return [
        _Connection(tail, head, bandwidth, speed.get((head, tail), 0.0), frozenset((tail, head)) in tight)
        for (tail, head), bandwidth in speed.items()
        if tail < head or (head, tail) not in speed
    ]


def _machines(topology: Topology) -> dict[str, list[int]]:
    """The listed machines or else, in a large topology, the islands with the switches that only they use."""
    if len(topology.machines) > 1:
        found = {name: np.flatnonzero(topology.machine_of == at) for at, name in enumerate(topology.machines)}
        return {name: held.tolist() for name, held in found.items() if (held < topology.ranks).any()}
    if topology.machines or topology.ranks <= _MOST_GPUS_UNFOLDED or not topology.switches:
        return {}
    owner = nearest_part(topology, islands(topology), topology.tail, topology.head)
    held = [np.flatnonzero(owner == island).tolist() for island in np.unique(owner[: topology.ranks])]
    return {
        abridged([topology.gpus[device] for device in devices if device < topology.ranks], 2): devices
        for devices in held
    }


def _kinds(machines: Mapping[str, list[int]], cables: list[_Connection]) -> list[list[str]]:
    """The machines that look the same, links to the outside included; the commonest first."""
    place = {device: (name, at) for name, held in machines.items() for at, device in enumerate(held)}
    wiring: dict[str, list[tuple[float, ...]]] = {name: [] for name in machines}
    for tail, head, bandwidth, back, marked in cables:
        for near, far, speeds in (tail, head, (bandwidth, back)), (head, tail, (back, bandwidth)):
            if near in place:
                (name, at), (other, there) = place[near], place.get(far, ("", -1))
                wiring[name].append((at, there if other == name else -1, *speeds, marked))
    return sorted(_alike({name: tuple(sorted(own)) for name, own in wiring.items()}), key=len, reverse=True)


def _devices(topology: Topology, devices: Iterable[int], cables: list[_Connection]) -> list[_Part]:
    """A node for each GPU that the page has room for, and one for switches with the same links."""
    chosen = list(devices)
    gpus = [device for device in chosen if device < topology.ranks]
    if len(gpus) > 2 * _MOST_IN_A_ROW and (
        len(gpus) < len(chosen) or not _fits_a_page(len(gpus), len(cables))
    ):
        return _folded(topology, chosen, [], cables)
    links: dict[int, list[tuple[int, float, bool]]] = {device: [] for device in chosen}
    for cable in cables:
        for near, far in cable[:2], cable[1::-1]:
            if near in links:
                links[near].append((far if far in links else -1, cable.bandwidth, cable.marked))
    looks = {device: device if device in gpus else tuple(sorted(own)) for device, own in links.items()}
    return [_part(topology, twins) for twins in _alike(looks)]


def _folded(
    topology: Topology, devices: list[int], parts: list[_Part], cables: list[_Connection]
) -> list[_Part]:
    """Devices with the same links to the same kinds of neighbour share a node, if they are many."""
    if len(devices) <= _MOST_UNFOLDED:
        return [_part(topology, [device]) for device in devices]
    neighbours = defaultdict(list)
    for cable in cables:
        for near, far in cable[:2], cable[1::-1]:
            neighbours[near].append((far, cable.bandwidth, cable.marked))
    colour = {device: -1 - at for at, part in enumerate(parts) for device in part.devices}
    groups = _alike({device: device < topology.ranks for device in devices})
    while True:
        colour |= {device: at for at, group in enumerate(groups) for device in group}
        seen = {
            device: (colour[device], *sorted((colour.get(far, -1), *how) for far, *how in neighbours[device]))
            for device in devices
        }
        finer = _alike(seen)
        if len(finer) > _MOST_IN_A_ROW and len(groups) == 1:
            # Too varied to show: tell apart only the switches next to machines from those above.
            finer = _alike(
                {one: any(colour.get(far, 0) < 0 for far, *_ in neighbours[one]) for one in devices}
            )
        if not len(groups) < len(finer) <= _MOST_IN_A_ROW:
            return [_part(topology, group) for group in groups]
        groups = finer


def _part(topology: Topology, devices: list[int]) -> _Part:
    is_gpu = devices[0] < topology.ranks
    label = _counted([topology.devices[device] for device in devices], "GPUs" if is_gpu else "alike")
    stems = {topology.devices[device].rstrip("0123456789") for device in devices}
    noun = "GPU" if is_gpu else stems.pop() if len(stems) == 1 else "switch"
    return _Part(Node(label, "gpu" if is_gpu else "switch"), devices, len(devices), noun)


def _alike(looks: Mapping[_Key, Hashable]) -> list[list[_Key]]:
    return list(bucketed(looks, looks.__getitem__).values())


def _counted(names: list[str], plural: str) -> str:
    listed = abridged(names, 2).replace(" and ", "\nand ")
    return names[0] if len(names) == 1 else f"{len(names)} {plural}\n{listed}"


def _diagram(title: str, parts: list[_Part], cables: list[_Connection]) -> Diagram:
    """The cables between two nodes become one edge, or two if only some are marked."""
    parts = [part for part in parts if part.devices]
    node_of = {device: at for at, part in enumerate(parts) for device in part.devices}
    bundles = defaultdict(list)
    for cable in cables:
        if cable.tail in node_of and cable.head in node_of:
            ends = node_of[cable.tail], node_of[cable.head]
            bundles[*(sorted(ends) if cable.back else ends), cable.marked, not cable.back].append(cable)
    nodes, edges = [part.node for part in parts], []
    for (first, second, marked, one_way), bundle in bundles.items():
        if first != second:
            label = _speeds(bundle, parts[first].copies, parts[first].noun)
            edges.append(Edge(first, second, label, max(one.bandwidth for one in bundle), marked, one_way))
        else:
            among = f"{'bottleneck' if marked else 'links'} among them: {_speeds(bundle)}"
            nodes[first] = nodes[first]._replace(label=f"{nodes[first].label}\n{among}")
    return Diagram(title, nodes, edges)


def _speeds(cables: list[_Connection], copies: int = 1, noun: str = "") -> str:
    """In GB/s, as in `7 x 25 + 12.5`: for each of the `copies` at the near end, if they divide evenly."""
    counts = Counter((cable.bandwidth, cable.back or cable.bandwidth) for cable in cables)
    each = copies if all(count % copies == 0 for count in counts.values()) else 1
    terms = [
        f"{count // each} \N{MULTIPLICATION SIGN} " * (count > each)
        + " / ".join(f"{speed / 1e9:.4g}" for speed in dict.fromkeys(speeds))
        for speeds, count in counts.most_common()
    ]
    total = " + ".join(terms[:3] + ["..."] * (len(terms) > 3))
    return total if copies == 1 else f"{total} per {noun}" if each > 1 else f"{total} in all"
