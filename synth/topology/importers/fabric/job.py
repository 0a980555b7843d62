"""Which of a fabric's hosts make up the job."""

from __future__ import annotations

from collections import Counter

import networkx as nx

from synth.documents import suggestion
from synth.errors import InputError
from synth.topology.importers.assumptions import listed
from synth.topology.importers.fabric.hostlist import expand, natural_order, without_domain
from synth.topology.importers.fabric.network import Fabric

_NEVER_NAMED = {"localhost", "ubuntu"}


def job_hosts(fabric: Fabric, hostlist: str | None) -> list[str]:
    """The hosts of the list in its order or, without one, all that look like compute nodes."""
    if hostlist is None:
        return _compute_nodes(fabric)
    try:
        hosts = [_known(fabric, name) for name in expand(hostlist)]
    except InputError as error:
        raise fabric.error(f"in --hosts, {error}") from None
    if not hosts:
        raise fabric.error(f"--hosts is empty; list the job's machines, as in {next(iter(fabric.hosts))}")
    host, times = Counter(hosts).most_common(1)[0]
    if times > 1:
        raise fabric.error(f"--hosts lists {host!r} twice; list it once")
    joined, *apart = _islands(fabric, hosts)
    if apart:
        problem = f"no cables lead from {joined[0]!r} to {apart[0][0]!r}"
        raise fabric.error(f"{problem}; choose hosts on one fabric, or give the whole file")
    return hosts


def _known(fabric: Fabric, name: str) -> str:
    for host in name, without_domain(name):
        if host in fabric.hosts:
            return host
        if host in fabric.shared_names:
            raise InputError(f"several machines call themselves {host!r}; give each its own name")
    nameless = f", and {fabric.nameless_nics} adapters name no host" if fabric.nameless_nics else ""
    hint = suggestion(name, fabric.hosts)
    raise InputError(
        f"there is no host {name!r}{hint} The file has {listed(list(fabric.hosts), 3)}{nameless}"
    )


def _compute_nodes(fabric: Fabric) -> list[str]:
    hosts = sorted(fabric.hosts, key=natural_order)
    left_out = []
    if fabric.nameless_nics:
        left_out.append(f"{fabric.nameless_nics} adapters that name no host")
    if fabric.shared_names:
        left_out.append(f"{listed(sorted(fabric.shared_names), 3)} (each a name of several machines)")

    def keep(kept: set[str], reason: str) -> list[str]:
        if not kept or len(kept) == len(hosts):
            return hosts
        left_out.append(f"{listed([host for host in hosts if host not in kept], 3)} ({reason})")
        return [host for host in hosts if host in kept]

    if fabric.lists_nics:
        hosts = keep(set(hosts) - _NEVER_NAMED, "never given a name")
        well_connected = {host for host in hosts if 2 * len(fabric.hosts[host]) > fabric.usual_nics}
        hosts = keep(well_connected, f"at most half of the usual {fabric.usual_nics} NICs")
    hosts = keep(set(_islands(fabric, hosts)[0]), "no cables lead to the rest")
    without = f", without {', '.join(left_out)}" if left_out else ""
    fabric.tell(f"took the job to be all {len(hosts)} hosts{without}; override with --hosts LIST")
    return hosts


def _islands(fabric: Fabric, hosts: list[str]) -> list[list[str]]:
    """The groups of these hosts that can reach each other, largest first."""
    graph = nx.Graph(cable[:2] for cable in fabric.cables)
    for host in hosts:
        nx.add_star(graph, [port.switch for port in fabric.hosts[host]])
    island_of = {
        switch: index for index, part in enumerate(nx.connected_components(graph)) for switch in part
    }
    islands: dict[int, list[str]] = {}
    for host in hosts:
        islands.setdefault(island_of[fabric.hosts[host][0].switch], []).append(host)
    return sorted(islands.values(), key=len, reverse=True)
