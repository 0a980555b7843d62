"""The limit of a template too large to build, from the cuts around its GPUs, machines and leaves.

The template is folded: one machine stands for all like it under the same leaf. The stand-in's links are as
wide as theirs together, so the fabric is wired as for the whole cluster. Machines that a change names stand
only for themselves.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from synth.arrays import Ints
from synth.collective import Collective
from synth.solvers.bounds.parts import capacities, crossing, reduces_between
from synth.topology.changes import Change
from synth.topology.flat import FlatTopology
from synth.topology.graph import Topology
from synth.topology.machine import Machine
from synth.topology.ranges import expand_names
from synth.topology.routes import cut_off
from synth.topology.source import Source
from synth.topology.template.cluster import Cluster, MachineGroup
from synth.topology.template.fabrics import needs_nics
from synth.units import format_bandwidth, is_whole

_MOST_RANKS_BUILT = 2048

_MOST_MACHINES = 1_000_000


class Ceiling(NamedTuple):
    """A cut, in words, and the bytes of the collective's size per second that it allows."""

    throughput: float
    cut: str


@dataclass(frozen=True, eq=False)
class Folded:
    """Per GPU of `topology`: how many GPUs it stands for, and the leaf that its machine is under."""

    topology: Topology
    copies: Ints
    leaf: Ints

    @property
    def ranks(self) -> int:
        return int(self.copies.sum())


def large_template(source: Source, nodes: int | None, changes: Sequence[Change]) -> Folded | None:
    """The source with its like machines folded, if it is large and the changes allow that."""
    content = source.content
    with source.document.placing_errors():
        cluster = content if nodes is None else None
        if isinstance(content, FlatTopology) and not content.machines and nodes and is_whole(nodes):
            cluster = Cluster.repeating(content, nodes)
        if not isinstance(cluster, Cluster) or cluster.ranks <= _MOST_RANKS_BUILT:
            return None
        found = folded(replace(cluster, changes=(*cluster.changes, *changes)))
    # Building it whole gives the better message.
    return None if found is None or cut_off(found.topology) else found


def ceilings(cluster: Folded, collective: Collective) -> list[Ceiling]:
    """Ascending, one for each distinct throughput. The first is the limit."""
    cluster = replace(cluster, topology=cluster.topology.at_line_rate())
    topology = cluster.topology
    machine, names = topology.machine_of[: topology.ranks], list(topology.machines)
    levels = [
        ("GPU", np.arange(topology.ranks), cluster.copies, list(topology.gpus)),
        ("machine", machine, cluster.copies, [names[index] for index in machine]),
        ("leaf", cluster.leaf, np.ones_like(machine), [f"the leaf of {names[index]}" for index in machine]),
    ]
    every = (one for level in levels for one in _ceilings(cluster, collective, *level))
    found = sorted(every, key=lambda one: one.throughput)
    return found[:1] + [
        one for before, one in pairwise(found) if one.throughput > before.throughput * (1 + 1e-9)
    ]


def _ceilings(
    cluster: Folded, collective: Collective, noun: str, label: Ints, alike: Ints, names: list[str]
) -> Iterator[Ceiling]:
    """`label`, `alike` and `names` give each GPU its part, how many parts that stands for, and its name."""
    _, example, part = np.unique(label, return_index=True, return_inverse=True)
    copies = alike[example]
    if copies.sum() < 2 or len(example) < 2:
        return
    inside, has_root = np.bincount(part, cluster.copies) / copies, np.arange(len(example)) == part[0]
    # A stand-in may be alone under its leaf, but the machines that it stands for are not.
    fabric = (cluster.topology.machine_of < 0) & (noun != "leaf")
    for inward, direction in (True, "into"), (False, "out of"):
        capacity = capacities(cluster.topology, part, inward, fabric)[0] / copies
        load = crossing(collective, inside, has_root, inward)
        throughput = np.round(capacity / np.maximum(load, 1e-30), 3)
        for value in np.unique(throughput[load > 0])[:2]:
            tight = np.flatnonzero(throughput == value)
            one, others = tight[0], int(copies[tight].sum()) - 1
            where = names[example[one]] + f" and {others:,} like it" * (others > 0)
            words = f"{format_bandwidth(capacity[one])} each, must carry {load[one]:.4g} times the data"
            yield Ceiling(float(value), f"the links {direction} {where}, {words}")
        if collective.name == "allreduce" and not reduces_between(cluster.topology, part):
            total, load_of_all = float(capacity @ copies), 2 * (int(copies.sum()) - 1)
            words = f"together {format_bandwidth(total)}, must carry {load_of_all:,} times the data"
            yield Ceiling(total / load_of_all, f"the links {direction} every {noun}, {words}")


def folded(cluster: Cluster) -> Folded | None:
    """None for a fabric or a change that treats like machines differently in ways that no name shows."""
    count = sum(group.count for group in cluster.groups)
    per_leaf = getattr(cluster.fabric, "per_leaf", None) or [count]
    named = [name for change in cluster.changes for name in _names(change)]
    fits = count <= _MOST_MACHINES and (len(per_leaf) == 1 or sum(per_leaf) == count)
    if not (fits and needs_nics(cluster.fabric)) or any("*" in name for name in named):
        return None
    leaf_ends = (
        list(accumulate(per_leaf)) if per_leaf[1:] else [*range(per_leaf[0], count, per_leaf[0]), count]
    )

    groups, leaves, copies = [], [], {}
    for name, group, many, leaf in _runs(cluster, leaf_ends, {name.partition("/")[0] for name in named}):
        groups.append(MachineGroup(_widened(group.machine, many), 1, [name], group.place))
        leaves.append(leaf)
        copies[name] = many
    # A cap on all links of a switch would hit the wide ones too hard.
    caps = (change for change in cluster.changes if change.slow and change.to and not change.to.relative)
    if any(name.partition("/")[0] not in copies for change in caps for name in _names(change)):
        return None
    fabric = cluster.fabric
    if getattr(fabric, "per_leaf", None):
        fabric = fabric.model_copy(update={"per_leaf": np.bincount(leaves).tolist()})
    topology = replace(cluster, groups=tuple(groups), fabric=fabric).topology()
    position = {name: index for index, name in enumerate(copies)}
    run = np.array([position[name] for name in topology.machines])[topology.machine_of[: topology.ranks]]
    return Folded(topology, np.array(list(copies.values()))[run], np.array(leaves)[run])


def _names(change: Change) -> Iterator[str]:
    for pattern in change.slow or change.slow_link or change.remove or change.remove_link or []:
        yield from expand_names(pattern)


def _runs(
    cluster: Cluster, leaf_ends: Sequence[int], singled_out: set[str]
) -> Iterator[tuple[str, MachineGroup, int, int]]:
    """Each run of like machines: the name of its first, its group, its length and its leaf."""
    start = 0
    for group in cluster.groups:
        end = start + group.count
        if group.names:
            alone = [start + index for index, name in enumerate(group.names) if name in singled_out]
        else:
            alone = [int(name[4:]) for name in singled_out if name[:4] == "node" and name[4:].isdecimal()]
        # The first machine holds rank 0, the default root.
        borders = {start, end, 1, *leaf_ends, *alone, *(index + 1 for index in alone)}
        for first, after in pairwise(sorted(border for border in borders if start <= border <= end)):
            name = group.names[first - start] if group.names else f"node{first}"
            yield name, group, after - first, int(np.searchsorted(leaf_ends, first, "right"))
        start = end


def _widened(machine: Machine, factor: int) -> Machine:
    return replace(
        machine,
        links=tuple(link._replace(bandwidth=link.bandwidth * factor) for link in machine.links),
        ports=tuple(port._replace(bandwidth=port.bandwidth * factor) for port in machine.ports),
    )
