"""The catalog, and what a topology holds, in figures."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from synth.topology.graph import Link, Topology
from synth.topology.groups import groups_of
from synth.topology.routes import routable
from synth.topology.source import catalog, read_source
from synth.units import format_bandwidth, format_time

_MOST_RANKS_ROUTED = 4096
LINK_TITLES = "links", "bandwidth", "latency", "overhead", "such as"


class CatalogEntry(NamedTuple):
    name: str
    ranks: int
    description: str
    source: str


class TopologySummary(NamedTuple):
    job: Topology  # with the GPUs of all process groups
    groups: list[list[int]]
    links: list[list[Link]]  # those with the same figures together, the fastest first
    pairs: int  # ordered, within one group
    relayed: int | None  # the pairs without a route; None where there are too many to count


def catalog_entries() -> list[CatalogEntry]:
    sources = {name: read_source(path) for name, path in catalog().items()}
    return [
        CatalogEntry(name, one.content.topology().ranks, one.description, one.credit)
        for name, one in sources.items()
    ]


def summarize(topology: Topology) -> TopologySummary:
    groups = groups_of(topology)
    job, kinds = groups.job if groups else topology, defaultdict(list)
    for link in job.links():
        kinds[link[2:]].append(link)
    pairs = topology.ranks * (topology.ranks - 1)
    relayed = pairs - int(routable(topology).sum()) if topology.ranks <= _MOST_RANKS_ROUTED else None
    links = [kinds[figures] for figures in sorted(kinds, reverse=True)]
    return TopologySummary(job, groups.members.tolist() if groups else [], links, pairs, relayed)


def link_cells(alike: list[Link]) -> tuple[str, ...]:
    """Under `LINK_TITLES`, for links with the same figures."""
    tail, head, bandwidth, latency, overhead, one_way, kind, efficiency = alike[0]
    delivered = f" {kind}, {efficiency:.0%} delivered" * (efficiency < 1)
    figures = format_bandwidth(bandwidth) + delivered, format_time(latency), format_time(overhead)
    return str(len(alike)), *figures, f"{tail} {'->' if one_way else '<->'} {head}"
