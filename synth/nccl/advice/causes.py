"""The usual causes of a slow run, each by the lines of the log that show it, and what it does."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from statistics import median_high

from synth.arrays import bucketed
from synth.nccl.advice.faults import SLOW
from synth.nccl.advice.observed import Observed
from synth.nccl.advice.placement import Seating
from synth.nccl.advice.setup import Handicap, Setup
from synth.nccl.algorithms import FITTED
from synth.nccl.environment import Distance
from synth.nccl.hosts import Ends, cables_of
from synth.topology.importers.hardware import PcieLink
from synth.topology.kinds import KINDS, MODELS, family_of
from synth.units import format_bandwidth
from synth.words import listed

_DOUBLED = 2  # every channel is, so this many on one NIC are one


@dataclass(frozen=True, eq=False)
class Cause:
    """One that settings can end has a `handicap` and a `cure`; one in the hardware has `broken` cables."""

    name: str
    text: str
    handicap: Handicap | None = field(default=None, repr=False)
    cure: str = ""
    lines: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    broken: Mapping[Ends, float] = field(default_factory=dict, repr=False)


def in_transports(run: Observed) -> list[Cause]:
    found = _sockets(run), _no_gpudirect(run), _host_memory(run), _missing_nics(run), _slow_nics(run)
    return [cause for cause in found if cause]


def in_rings(run: Observed, setup: Setup) -> list[Cause]:
    """`setup` is the run with all that `in_transports` has found."""
    return [
        cause for cause in (_shared_by_rings(run, setup) or _shared_by_gpus(run), _spine(run, setup)) if cause
    ]


def _named(hosts: Iterable[str]) -> str:
    return listed((host or "the log's host" for host in hosts), 3)


def _unset(run: Observed, *names: str) -> tuple[str, ...]:
    return tuple(f"unset {name}" for name in names if name in run.log.variables)


def _cables(run: Observed, hosts: Iterable[str]) -> Iterator[tuple[str, dict[Ends, float]]]:
    cables = cables_of(run.topology)
    return ((host, cables[run.hosts[host]]) for host in hosts if cables.get(run.hosts.get(host, "")))


def _on_sockets(run: Observed) -> list[str]:
    """One host by itself names a network too, and never uses it."""
    log = run.log
    chosen = [host for host, said in log.hosts.items() if "Socket" in said.networks and log.nodes > 1]
    return list(dict.fromkeys([*chosen, *(one.host for one in log.connections if one.transport == "Socket")]))


def _sockets(run: Observed) -> Cause | None:
    if not (hosts := _on_sockets(run)):
        return None
    text = f"Sockets carry the traffic of {_named(hosts)}, in place of InfiniBand or another RDMA network."
    if run.topology.is_kind("tcp").any():
        return Cause("sockets", f"{text} The topology has none; give one that has, to see the gain.")
    caps: dict[Ends, float] = {}
    for host, own in _cables(run, hosts):
        logged = sum(run.log.hosts[host].speeds.values()) if host in run.log.hosts else 0
        caps |= dict.fromkeys(own, min(max(own.values()), logged or math.inf) / len(own))
    lines = (
        "export NCCL_NET=IB  # fails where NCCL would fall back",
        "ibv_devinfo -l  # in the job, must list the NICs",
    )
    if run.topology.is_kind("efa", "slingshot").any():
        lines = (
            "export NCCL_NET_PLUGIN=ofi  # with aws-ofi-nccl on LD_LIBRARY_PATH",
            "fi_info  # in the job, must list the NICs",
        )
    return Cause(
        "sockets",
        text,
        Handicap(caps),
        "Let NCCL use the RDMA network",
        (*_unset(run, "NCCL_IB_DISABLE", "NCCL_IB_HCA"), *lines),
        ("Sockets are taken to fill one link. They seldom do, so the gain is likely to be larger.",),
    )


def _no_gpudirect(run: Observed) -> Cause | None:
    gpu = run.topology.traits.gpu
    # Older GPUs may send through host memory by design.
    sends_count = family_of(gpu) in ("ampere", "hopper", "blackwell")
    staged = (
        one for one in run.log.connections if one.nic and not one.is_direct and one.transport != "Socket"
    )
    if not (
        of_host := bucketed((one for one in staged if one.receives or sends_count), lambda one: one.host)
    ):
        return None
    slot = PcieLink(MODELS[gpu].pcie_generation if gpu else 4).bandwidth * KINDS["pcie"].efficiency
    caps: dict[Ends, float] = {}
    for host, own in _cables(run, of_host):
        known = [cable for one in of_host[host] if (cable := run.cables.get(host, {}).get(one.nic))]
        caps |= dict.fromkeys(known or own, FITTED.through_host * slot)
    return Cause(
        "no-gpudirect",
        f"The NICs of {_named(of_host)} reach the GPUs through host memory, without GPUDirect RDMA.",
        Handicap(caps),
        "Turn on GPUDirect RDMA",
        (
            *_unset(run, "NCCL_NET_GDR_LEVEL", "NCCL_NET_GDR_READ"),
            "sudo modprobe nvidia-peermem  # on each host, unless DMA-BUF serves",
        ),
        ("If peermem is loaded, NCCL finds the NICs far from the GPUs; a VM needs its NCCL_TOPO_FILE.",),
    )


def _host_memory(run: Observed) -> Cause | None:
    if not (hosted := [one for one in run.log.connections if one.transport == "SHM"]):
        return None
    hosts = _named(dict.fromkeys(one.host for one in hosted))
    text = f"GPUs of {hosts} exchange through host memory, in place of peer access."
    distances = []
    for one in hosted:
        if None not in (gpus := [run.gpu_of(one, one.src), run.gpu_of(one, one.dst)]):
            node = run.nodes[run.hosts[one.host]]
            distances.append(node.wiring.paths.distance[tuple(map(node.ranks.tolist().index, gpus))])
    nearest = min(distances, default=Distance.NVL)
    if nearest > Distance.NVB and not run.topology.traits.peer_access:
        return Cause("host-memory", f"{text} This model has none over PCIe.")
    level = "LOC" if nearest == Distance.NVL else Distance(min(nearest, Distance.SYS) - 1).name
    return Cause(
        "host-memory",
        text,
        Handicap(env={"NCCL_P2P_LEVEL": level}),
        "Let the GPUs reach each other directly",
        (
            *_unset(run, "NCCL_P2P_DISABLE"),
            "export NCCL_P2P_LEVEL=SYS",
            "nvidia-smi topo -p2p r  # must say OK",
        ),
        ("Try it with nccl-tests first: with ACS or an IOMMU, peer access over PCIe may hang.",),
    )


def _missing_nics(run: Observed) -> Cause | None:
    """A host lists fewer than another does, or than the topology gives its GPUs."""
    sockets, names = _on_sockets(run), run.topology.devices
    lists = {
        host: said.nics for host, said in run.log.hosts.items() if said.lists_nics and host not in sockets
    }
    if len(set(run.nodes.values())) < 2:
        return None
    longest = max(lists.values(), key=len, default={})
    in_use = {nic for own in run.cables.values() for nic in own}
    lacking, gone = dict[str, str](), dict[Ends, float]()
    for host, nics in lists.items():
        absent = [nic for nic in longest if nic not in nics and (nic in in_use or not in_use)]
        node, found = run.nodes.get(run.hosts.get(host, "")), run.cables[host].values()
        cables = [(names[near], names[far]) for near, far in node.nics] if node else []
        unused = (
            [cable for cable in cables if cable not in found] if len(nics) < len(cables) or absent else []
        )
        if (absent and len(nics) < len(longest)) or len(nics) < len(cables):
            lacking[host] = listed(absent) if absent else f"{len(cables) - len(nics)} of {len(cables)}"
            gone |= dict.fromkeys(unused if found and len(unused) < len(cables) else [], 0.0)
    if not lacking:
        return None
    text = "; ".join(
        f"{what} on {_named(hosts)}"
        for what, hosts in list(bucketed(lacking, lacking.__getitem__).items())[:3]
    )
    text = f"NICs are missing from NCCL's list: {text}."
    if "NCCL_IB_HCA" not in run.log.variables:
        return Cause("missing-nic", text, broken=gone)
    lines = ("unset NCCL_IB_HCA  # or add the missing NICs to it",)
    return Cause(
        "missing-nic",
        text,
        Handicap(gone),
        "Give NCCL all NICs",
        lines,
        ("`ibstat` must show them as active.",),
    )


def _slow_nics(run: Observed) -> Cause | None:
    speeds = {
        (host, nic, cable): speed
        for host, own in run.cables.items()
        for nic, cable in own.items()
        if (speed := run.log.hosts[host].speeds.get(run.log.hosts[host].nics[nic]))
    }
    usual = median_high(speeds.values()) if speeds else 0
    if not (slow := {nic: speed for nic, speed in speeds.items() if speed < SLOW * usual}):
        return None
    each = (
        f"{nic} of {_named([host])} at {format_bandwidth(speed)}" for (host, nic, _), speed in slow.items()
    )
    text = f"NICs are slower than the others' {format_bandwidth(usual)}: {listed(each, 3)}."
    return Cause("slow-nic", text, broken={cable: speed for (*_, cable), speed in slow.items()})


def _shared_by_rings(run: Observed, setup: Setup) -> Cause | None:
    """The rings enter a host by fewer NICs than they could."""
    log, sockets = run.log, _on_sockets(run)
    hops = {
        (channel, ring[at - 1], rank)
        for channel, ring in enumerate(log.rings)
        for at, rank in enumerate(ring)
    }
    received = (one for one in log.connections if one.receives and one.host not in sockets)
    entering = bucketed(
        (one for one in received if (one[1:4] in hops if hops else one.for_ring)), lambda one: one.host
    )
    if not entering:
        return None
    searched = replace(setup, rings=None).channels(setup.order)
    names, sharing = setup.host_of_gpu, {}
    could = {
        names[node.ranks[0]]: (len(node.ranks), len({ring[0] for ring in rings}))
        for node, rings in zip(searched.nodes, searched.rings, strict=True)
        if node.nics
    }
    for host, own in entering.items():
        gpus, nics = could.get(run.hosts.get(host, ""), (0, 0))
        used = Counter(nic for nic, *_ in {(one.nic, *one[1:4]) for one in own})
        is_whole = used.total() >= len(log.rings) if hops else log.hosts[host].connected >= gpus
        if is_whole and len(used) < nics and max(used.values()) > _DOUBLED:
            sharing[host] = used, nics
    if not sharing:
        return None
    host, (used, nics) = next(iter(sharing.items()))
    ((nic, count),) = used.most_common(1)
    return Cause(
        "shared-nic",
        f"Rings share NICs while others are idle, on {_named(sharing)}. {_named([host])} uses {len(used)} of "
        f"{nics}, and {nic} carries {count} of {used.total()} channels.",
    )


def _shared_by_gpus(run: Observed) -> Cause | None:
    """Also across communicators. Rings and trees together give a NIC at most twice its share of GPUs."""
    networked = [one for one in run.log.connections if one.nic and one.transport != "Socket"]
    for host, own in bucketed(networked, lambda one: one.host).items():
        node, nics = run.nodes.get(run.hosts.get(host, "")), run.cables.get(host, {})
        users = Counter(nic for nic, gpu in {(one.nic, one.gpu) for one in own} if gpu)
        if node and users and nics.keys() - {one.nic for one in own}:
            ((nic, gpus),) = users.most_common(1)
            if gpus > 2 * math.ceil(len(node.ranks) / len(nics)):
                return Cause(
                    "shared-nic", f"{gpus} GPUs of {_named([host])} share {nic}, while other NICs are idle."
                )
    return None


def _spine(run: Observed, setup: Setup) -> Cause | None:
    if not run.shows_order:
        return None
    seating = Seating(setup)
    now, least = seating.crossings(), seating.crossings(seating.together)
    if now <= least:
        return None
    return Cause(
        "spine", f"In this order of hosts, each ring crosses the spine {now} times, where {least} would do."
    )
