"""Process groups: disjoint sets of GPUs that run one schedule at once, position by position.

The topology of a set of groups has the first group's GPUs as its ranks, and the links of the whole cluster.
A send from rank i to rank j loads the route from member i to member j of every group.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
import scipy  # it loads its parts on first use, and reading a schedule uses none

from synth.arrays import Bools, Floats, Ints, frozen
from synth.errors import InputError
from synth.topology.automorphisms import automorphisms
from synth.topology.graph import Link, Topology, chosen, keeping
from synth.topology.routes import Routes, cut_off, routes

GroupLayout: TypeAlias = str | Sequence[Sequence[int | str]]
"""`0,2;1,3`, the same as lists, `every:K` or `runs:K`."""

MOST_RANKS = 4096
_SHORT_FORM = re.compile(r"\s*(every|runs)\s*:\s*(.*?)\s*")
_FORMS = "write lists such as '0,2;1,3', every:K for every K-th rank, or runs:K for K ranks in a row"


def members_of(layout: GroupLayout, gpus: Sequence[str]) -> Ints:
    """Shape (groups, positions): the ranks that `layout` names in a job of these GPUs.

    >>> members_of("every:2", "abcdef").tolist(), members_of("runs:2", "abcd").tolist()
    ([[0, 2, 4], [1, 3, 5]], [[0, 1], [2, 3]])
    """
    if isinstance(layout, str) and (short := _SHORT_FORM.fullmatch(layout)):
        return _grid(short[1], short[2], len(gpus))
    written = [part for part in layout.split(";") if part.strip()] if isinstance(layout, str) else layout
    if not isinstance(written, Sized) or not len(written):
        raise InputError(f"groups: there are none in {layout!r}; {_FORMS}")
    rank_of = {gpu: rank for rank, gpu in enumerate(gpus)}
    home: dict[str, int] = {}
    rows: list[list[int]] = []
    for index, group in enumerate(written):
        try:
            names = chosen(gpus, [group] if isinstance(group, int) else group)
        except InputError as error:
            raise InputError(f"groups, in group {index}: {error}. For groups, {_FORMS}") from None
        for name in names:
            if home.setdefault(name, index) != index:
                raise InputError(
                    f"groups: rank {rank_of[name]} is in groups {home[name]} and {index}; list it in one"
                )
        if rows and len(names) != len(rows[0]):
            raise InputError(
                f"groups: their sizes are {len(rows[0])} for group 0 and {len(names)} for group {index}, but "
                "all run one schedule; make them equal, or solve the groups of each size separately"
            )
        rows.append([rank_of[name] for name in names])
    return frozen(rows, np.int64)


def _grid(form: str, written: str, ranks: int) -> Ints:
    divisors = [str(count) for count in range(1, ranks + 1) if ranks % count == 0]
    if written not in divisors:
        raise InputError(
            f"groups: {form}:{written} does not divide {ranks} ranks; choose from {', '.join(divisors)}"
        )
    runs = np.arange(ranks).reshape(-1, int(written))
    return frozen(runs if form == "runs" else runs.T, np.int64)


def grouped(job: Topology, layout: GroupLayout) -> Topology:
    """The topology on which one schedule stands for the same collective in all of these groups."""
    members = members_of(layout, job.gpus)
    if members.size > MOST_RANKS:
        raise InputError(
            f"groups: they hold {members.size:,} GPUs, and routes fit in memory for {MOST_RANKS:,}; "
            "name only the groups in one part of the cluster"
        )
    cluster = keeping(job, [*(job.gpus[rank] for rank in members.flat), *job.switches])
    groups = Groups(job, members, cluster)
    topology = groups.topology()
    if groups.size == 1 or cut_off(topology) is None:
        return topology
    for index in range(groups.count):
        if found := cut_off(groups.alone(index)):
            raise InputError(
                f"groups: within group {index}, {found[1]}, and GPUs outside a group never relay for it; "
                "choose groups whose own GPUs are connected"
            )
    raise InputError(
        "groups: all run one schedule, but too few pairs of positions have a route in every group; "
        "list the GPUs of each group in matching order, or solve each group separately"
    )


def groups_of(topology: Topology) -> Groups | None:
    return topology.routing if isinstance(topology.routing, Groups) else None


def physical(topology: Topology) -> Topology:
    """The same devices and links, with the GPUs of every group as ranks, group after group."""
    groups = groups_of(topology)
    return groups.cluster if groups else topology


def in_every_group(topology: Topology, permutations: Ints) -> Ints:
    """Permutations of the ranks, as they move the GPUs of `physical(topology)`."""
    firsts = range(0, physical(topology).ranks, topology.ranks)
    return np.hstack([permutations + first for first in firsts])


class Likeness(NamedTuple):
    """Links of a kind have equal figures, and carry the same when all groups send the same.

    Groups are alike if each pair of positions has the same latency in them, and puts the same on each kind of
    link. Prices that are even within each kind cannot tell them apart, so if all groups are alike, what such
    prices prove for one schedule holds also for a different schedule in each group.
    """

    kind: Ints  # per link
    examples: list[int]  # the first of each set of groups that are alike

    @property
    def alike(self) -> bool:
        return len(self.examples) == 1

    def evened(self, prices: Floats) -> Floats:
        return np.asarray((np.bincount(self.kind, prices) / np.bincount(self.kind))[self.kind])


@dataclass(frozen=True, eq=False)
class Groups:
    """The routing of a grouped topology."""

    job: Topology
    members: Ints  # (groups, positions): ranks of the job
    cluster: Topology  # the job with only the members as GPUs, group after group
    _symmetries: dict[int | None, Ints] = field(default_factory=dict, init=False, repr=False)

    @property
    def count(self) -> int:
        return len(self.members)

    @property
    def size(self) -> int:
        return int(self.members.shape[1])

    def topology(self) -> Topology:
        """The other groups' GPUs are listed as switches, which keeps every device's and link's number."""
        devices = self.cluster.devices
        return replace(self.cluster, gpus=devices[: self.size], switches=devices[self.size :], routing=self)

    def alone(self, index: int) -> Topology:
        """One group with the cluster to itself."""
        return keeping(
            self.cluster, [*self.cluster.gpus[index * self.size :][: self.size], *self.job.switches]
        )

    def links_of(self, index: int) -> Bools:
        """The links of the cluster that `alone` keeps, in the same order."""
        ends = np.array([self.cluster.tail, self.cluster.head])
        return np.asarray(((ends // self.size == index) | (ends >= self.cluster.ranks)).all(axis=0))

    def routes(self, src: Ints, dst: Ints) -> Routes:
        """A pair has a route only if it has one in every group."""
        share = scipy.sparse.csr_array((len(src), len(self.cluster.tail)))
        latency, width, unshared = np.zeros(len(src)), np.full(len(src), np.inf), np.zeros(len(src))
        for own in self._own_routes(src, dst):
            share += own.share
            latency, width = np.maximum(latency, own.latency), np.minimum(width, own.width)
            unshared = np.maximum(unshared, self._seconds_per_byte(own.share))
        routed = width > 0
        width[routed] *= unshared[routed] / self._seconds_per_byte(share)[routed]
        share.data *= routed.repeat(np.diff(share.indptr))
        share.eliminate_zeros()
        return Routes(share, latency, width)

    def symmetries(self, fixed: int | None) -> Ints:
        """Permutations of the positions that, made in every group, are automorphisms of the cluster."""
        if fixed not in self._symmetries:
            self._symmetries[fixed] = automorphisms(self._tied(), fixed)[:, : self.size]
        return self._symmetries[fixed]

    @cached_property
    def likeness(self) -> Likeness:
        """Compares random sums over the pairs, in place of the routes themselves."""
        weight = np.random.default_rng(0).uniform(1, 2, self.size**2)
        loads, latencies = [], []
        for own in self._own_routes(*np.divmod(np.arange(self.size**2), self.size)):
            loads.append(weight @ own.share)
            latencies.append(hash(own.latency.round(15).tobytes()))
        traits = np.column_stack([self.cluster.delivered, self.cluster.overhead, np.sum(loads, 0).round(5)])
        kind = np.unique(traits, axis=0, return_inverse=True)[1].ravel()
        examples: dict[tuple[int, bytes], int] = {}
        for index, (latency, load) in enumerate(zip(latencies, loads, strict=True)):
            examples.setdefault((latency, np.bincount(kind, load).round(5).tobytes()), index)
        return Likeness(kind, list(examples.values()))

    def _own_routes(self, src: Ints, dst: Ints) -> Iterator[Routes]:
        for first in range(0, self.cluster.ranks, self.size):
            yield routes(self.cluster, first + src, first + dst)

    def _seconds_per_byte(self, share: scipy.sparse.csr_array) -> Floats:
        """Per pair, on its busiest link."""
        seconds, used = np.zeros(share.shape[0]), np.diff(share.indptr) > 0
        per_link = share.data / self.cluster.delivered[share.indices]
        seconds[used] = np.maximum.reduceat(per_link, share.indptr[:-1][used])
        return seconds

    def _tied(self) -> Topology:
        """The cluster with a rank for each position, tied to its GPUs by a different link in each group."""
        cluster = self.cluster
        positions = [f"\n{position}" for position in range(self.size)]  # no device has such a name
        ties = [
            Link(positions[rank % self.size], gpu, 1 + rank // self.size, one_way=True)
            for rank, gpu in enumerate(cluster.gpus)
        ]
        links = [*cluster.links(), *ties]
        return Topology.from_links(
            cluster.name, positions, cluster.devices, links, 0, cluster.machines, cluster.traits
        )
