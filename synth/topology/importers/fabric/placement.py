"""The topology of a job: a machine in the place of each of its hosts on a fabric.

That takes three choices: which of the fabric's hosts make up the job, which of a machine's NICs sits on which
switch, and which links between switches the job can use, at what bandwidth where the file gives none.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import shortest_path

from synth.arrays import bucketed
from synth.documents import suggestion
from synth.errors import InputError, prefixed
from synth.topology.flat import FlatTopology
from synth.topology.graph import Link, Topology
from synth.topology.importers.assumptions import Assumptions, guess
from synth.topology.importers.fabric.hostlist import checked_hosts, expand, natural_order, without_domain
from synth.topology.importers.fabric.network import Fabric, HostPort
from synth.topology.kinds import STEP_OVERHEAD, TRUNK_LATENCY
from synth.topology.machine import Machine, assemble
from synth.units import format_bandwidth
from synth.words import listed

_NEVER_NAMED = {"localhost", "ubuntu"}


def on_fabric(fabric: Fabric, machine: FlatTopology, hosts: str | None, assume: Assumptions) -> Topology:
    """`hosts` is a Slurm host list, in rank order. Without one, the job is the whole cluster."""
    if fabric.lists_nics and assume.nics:
        fabric = _with_only(fabric, assume.nics)
    job = _job_hosts(fabric, hosts)
    model = _model(fabric, machine, job, assume)
    instances = [model.instance(host) for host in job]
    assigned = _assign_nics(fabric, job, len(model.ports))
    drops = [
        nic._replace(bandwidth=assume.nic or port.bandwidth or nic.bandwidth).link_to(port.switch)
        for instance in instances
        for slot, nic in enumerate(instance.ports)
        if (port := assigned[instance.name].get(slot))
    ]
    leaves = {link.head for link in drops}
    host_bandwidth = sum(port.bandwidth for port in model.ports)
    between = _trunks(fabric, host_bandwidth, _taper(fabric, len(leaves), assume))
    links = drops + [
        trunk._replace(kind=drops[0].kind, efficiency=drops[0].efficiency) for trunk in usable(between, drops)
    ]
    if _blocks_are_nvlink(fabric, assume):
        instances, nvlinks = _sharing_nvswitches(fabric, model, instances)
        links += nvlinks
    inside = {device for instance in instances for device in instance.devices}
    switches = dict.fromkeys(end for link in links for end in link[:2] if end not in inside)
    name = "".join(filter(str.isprintable, f"{model.name} x{len(job)} on {Path(fabric.source).stem}"))
    return assemble(name[:200], instances, switches, links, STEP_OVERHEAD)


def _job_hosts(fabric: Fabric, hostlist: str | None) -> list[str]:
    """The hosts of the list in its order or, without one, all that look like compute nodes."""
    if hostlist is None:
        return _compute_nodes(fabric)
    with prefixed(f"{fabric.source}: in --hosts, "):
        hosts = [_known(fabric, name) for name in checked_hosts(expand(hostlist))]
    if not hosts:
        raise fabric.error(f"--hosts is empty; list the job's machines, as in {next(iter(fabric.hosts))}")
    host, times = Counter(hosts).most_common(1)[0]
    if times > 1:
        raise fabric.error(f"--hosts lists {host!r} twice; list it once")
    joined, *apart = _islands(fabric, hosts)
    if apart:
        far = apart[0][0]
        near = next((host for host in joined if _islands(fabric, [host, far])[1:]), joined[0])
        problem = f"no cables lead from {near!r} to {far!r}, unless through another host"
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
    hosts = keep(
        set(_islands(fabric, hosts)[0]),
        "no cables lead to the rest, unless through a host: is a top switch missing?",
    )
    without = f", without {', '.join(left_out)}" if left_out else ""
    fabric.tell(f"took the job to be all {len(hosts)} hosts{without}; override with --hosts LIST")
    return hosts


def _islands(fabric: Fabric, hosts: list[str]) -> list[list[str]]:
    """The groups of these hosts in which switches join every pair, largest first. No host forwards."""
    import networkx as nx  # it would add a fifth to the start-up of every command

    graph = nx.Graph(cable[:2] for cable in fabric.cables)
    graph.add_nodes_from(port.switch for host in hosts for port in fabric.hosts[host])
    plane = {switch: index for index, part in enumerate(nx.connected_components(graph)) for switch in part}
    alike = bucketed(hosts, lambda host: frozenset(plane[port.switch] for port in fabric.hosts[host]))
    islands: list[list[frozenset[int]]] = []
    for planes in sorted(alike, key=lambda planes: -len(alike[planes])):
        if home := next((one for one in islands if all(planes & other for other in one)), None):
            home.append(planes)
        else:
            islands.append([planes])
    joined = ([host for planes in island for host in alike[planes]] for island in islands)
    return sorted(joined, key=len, reverse=True)


def _with_only(fabric: Fabric, nics: Sequence[str]) -> Fabric:
    """The fabric without the other NICs, such as those for storage, and without hosts that have none left."""
    present = {port.adapter for ports in fabric.hosts.values() for port in ports}
    for nic in nics:
        if nic not in present:
            known = listed(sorted(present, key=natural_order))
            raise fabric.error(f"no host has a NIC called {nic!r}; choose among {known}")
    kept = {host: [port for port in ports if port.adapter in nics] for host, ports in fabric.hosts.items()}
    return replace(fabric, hosts={host: ports for host, ports in kept.items() if ports})


def _assign_nics(fabric: Fabric, hosts: Sequence[str], slots: int) -> dict[str, dict[int, HostPort]]:
    """Per host, its ports by the number of the machine's uplink that each is."""
    counts = {host: len(fabric.hosts[host]) for host in hosts}
    if not fabric.lists_nics:
        if several := [host for host in hosts if counts[host] > 1]:
            fabric.tell(f"shared the NICs of {listed(several, 3)} in order among the leaves that list each")
        return {
            host: {slot: fabric.hosts[host][slot * counts[host] // slots] for slot in range(slots)}
            for host in hosts
        }
    if fewer := [host for host in hosts if counts[host] < slots]:
        problem = f"fewer than the machine's {slots} NICs are cabled on {listed(fewer, 3)}"
        fabric.tell(f"{problem}; if that is wrong, give the real machine with --machine")
    if more := [host for host in hosts if counts[host] > slots]:
        guess(
            fabric.source,
            f"used only the first {slots} of the fastest NICs on {listed(more, 3)}",
            "nics=NAME,NAME",
        )
    seen = Counter(frozenset(port.nic for port in ports) for ports in fabric.hosts.values())
    layouts = [layout for layout, _ in seen.most_common()]
    return {host: _assigned(fabric.hosts[host], layouts, slots) for host in hosts}


def _assigned(
    ports: Sequence[HostPort], layouts: Iterable[frozenset[str]], slots: int
) -> dict[int, HostPort]:
    """NICs take the uplinks in order of name. Hosts that name theirs alike show where one is missing."""
    used = sorted(ports, key=lambda port: (-(port.bandwidth or 0), natural_order(port.nic)))[:slots]
    names = {port.nic for port in used}
    for layout in layouts:
        if names & layout and len(names | layout) <= slots:
            names |= layout
    order = sorted(names, key=natural_order)
    return {order.index(port.nic) * slots // len(order): port for port in used}


def _trunks(fabric: Fabric, host_bandwidth: float, taper: float) -> list[Link]:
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


def _model(fabric: Fabric, machine: FlatTopology, job: list[str], assume: Assumptions) -> Machine:
    """The machine, with its NICs at the speed that the user or else the file gives."""
    rates = [assume.nic or port.bandwidth for host in job for port in fabric.hosts[host]]
    if rate := max(filter(None, rates), default=None):
        uplinks = [uplink.model_copy(update={"bandwidth": rate}) for uplink in machine.uplinks]
        machine = machine.model_copy(update={"uplinks": uplinks})
    with prefixed(f"{fabric.source}: in --machine, "):
        model = Machine.of(machine)
        model.check_ports()
    if len(job) > model.most_instances:
        limit = f"the limit, which is {model.most_instances} of {model.name}"
        raise fabric.error(f"{len(job)} hosts are more than {limit}; choose the job's with --hosts")
    unrated = [host for host in job if not all(port.bandwidth for port in fabric.hosts[host])]
    if unrated and not assume.nic:
        speed = format_bandwidth(model.ports[0].bandwidth)
        guess(fabric.source, f"no NIC speed is given for {listed(unrated, 3)}; took {speed}", "nic=200Gb/s")
    return model


def _taper(fabric: Fabric, leaves: int, assume: Assumptions) -> float:
    if fabric.lists_nics and assume.taper:
        raise fabric.error("this file gives every cable, so a taper does not apply; leave it out")
    if not fabric.lists_nics and not assume.taper and leaves > 1:
        guess(fabric.source, "Slurm gives no link speeds; took the switches to be non-blocking", "taper=2")
    return assume.taper or 1.0


def _blocks_are_nvlink(fabric: Fabric, assume: Assumptions) -> bool:
    if assume.block and not fabric.has_blocks:
        raise fabric.error("this file has no BlockName lines, so block does not apply; leave it out")
    if fabric.has_blocks and not assume.block:
        guess(fabric.source, "took each block to be a leaf switch and no NVLink domain", "block=nvlink")
    return assume.block == "nvlink"


def _sharing_nvswitches(
    fabric: Fabric, model: Machine, instances: list[Machine]
) -> tuple[list[Machine], list[Link]]:
    """The machines without their NVSwitch, and their links to one that all in a block share."""
    hub = max(model.links, key=lambda link: link.bandwidth).head if model.links else ""
    if {link.tail for link in model.links if link.head == hub} != set(model.gpus):
        raise fabric.error(
            f"block=nvlink needs GPUs on an NVSwitch, unlike {model.name}; try --machine gb200-tray"
        )
    stripped, nvlinks = [], []
    for instance in instances:
        own, shared = f"{instance.name}/{hub}", f"{fabric.hosts[instance.name][0].switch}-nvswitch"
        nvlinks += [link._replace(head=shared) for link in instance.links if link.head == own]
        stripped.append(instance.without({own}))
    return stripped, nvlinks
