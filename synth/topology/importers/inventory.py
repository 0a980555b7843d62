"""What an importer found out about a machine, and the flat topology that follows from it.

The PCIe side of a machine is a tree under each CPU, with GPUs and NICs as its leaves. Of the network ports,
only those that carry GPU traffic become uplinks.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from synth.arrays import bucketed
from synth.documents import suggestion
from synth.errors import InputError, prefixed
from synth.topology.flat import FlatTopology, flat_form, flat_link, usual_uplink
from synth.topology.graph import Link, Topology
from synth.topology.importers.assumptions import Assumptions, guess
from synth.topology.importers.hardware import C2C_BANDWIDTH, PcieLink, nic_family, usual_nic_speed
from synth.topology.kinds import PLANNED_SHARE, GpuModel
from synth.topology.machine import Machine
from synth.topology.routes import NEARLY_WIDEST, routes
from synth.topology.template.cluster import Cluster, MachineGroup
from synth.topology.template.fabrics import BuiltFabric, NvlinkDomains, OneSwitch
from synth.units import format_bandwidth
from synth.words import listed

_INTERCONNECT = "interconnect"


@dataclass(eq=False)
class PciDevice:
    """A CPU if it has no parent. A PCIe switch has no name until it is known to matter."""

    name: str = ""
    parent: PciDevice | None = None
    bandwidth: float = 0.0  # of the link to the parent

    def ancestors(self) -> Iterator[PciDevice]:
        """From the parent up to the CPU."""
        device = self
        while device.parent:
            yield (device := device.parent)


@dataclass(frozen=True)
class NicPort:
    name: str
    card: PciDevice
    speed: float = 0.0  # bytes per second; 0 if unknown
    alias: str = ""  # its column in a matrix, or its bus ID
    cable: str = ""  # the same for ports that are views of one physical port
    kind: str = ""  # where more than its name tells it
    has_gdr: bool = True  # GPUDirect RDMA


@dataclass(frozen=True)
class Inventory:
    source: str
    description: str
    gpus: Sequence[PciDevice]  # in rank order
    nvlinks: Sequence[Link]
    ports: Sequence[NicPort]
    planned_socket_bandwidth: float  # NCCL's figure
    model: GpuModel | None

    def flat(self, assume: Assumptions, is_named: bool) -> FlatTopology:
        """Unless the model `is_named`, it may be a GeForce card's professional twin, with peer access."""
        ports = _compute_ports(self.source, self.ports, self.gpus, assume)
        cards = list(dict.fromkeys(port.card for port in ports))
        self._divert_through_host(ports, assume)
        self._attach_to_grace(cards)
        gpus = [gpu.name for gpu in self.gpus]
        if assume.pcie == "none":
            links = list(self.nvlinks)
            entries = {card: _nearest_gpus(card, self.gpus) for card in cards}
        else:
            self._check_names(cards)
            host = _tree_links(self.gpus, cards, self._socket(cards, assume))
            links = [*self.nvlinks, *self._yielding_to_nvlink(host)]
            entries = {card: [card] for card in cards}
        cables = bucketed(ports, lambda port: port.cable or port)
        uplinks = [
            usual_uplink(
                list(dict.fromkeys(entry.name for port in views for entry in entries[port.card])),
                max(port.speed for port in views),
            )
            | {"kind": views[0].kind or nic_family(views[0].name).kind}
            for views in cables.values()
        ]
        return FlatTopology.model_validate(
            {
                "description": self.description,
                "gpus": gpus,
                "switches": _switches(links, gpus),
                "gpu": self.model and self.model.name,
                "peer_access": None if is_named or not self.model or self.model.peer_access else True,
                "links": [flat_link(link) for link in links],
                "uplinks": uplinks,
            }
        )

    def _divert_through_host(self, ports: Sequence[NicPort], assume: Assumptions) -> None:
        """Without GPUDirect RDMA a NIC reaches only host memory, so its switches no longer lead to a GPU."""
        switches = {above for gpu in self.gpus for above in gpu.ancestors() if above.parent}
        lacking = (port.card for port in ports if not (port.has_gdr if assume.gdr is None else assume.gdr))
        cards = [card for card in dict.fromkeys(lacking) if switches & {*card.ancestors()}]
        if not cards or assume.pcie == "none":
            return
        twins = {above: replace(above) for card in cards for above in card.ancestors() if above.parent}
        for device in *cards, *twins.values():
            device.parent = device.parent and twins.get(device.parent, device.parent)
        if assume.gdr is None:
            names = listed((card.name for card in cards), 4)
            guess(self.source, f"GPUDirect RDMA is off for {names}, so traffic passes the CPU", "gdr=on")

    def _attach_to_grace(self, cards: Sequence[PciDevice]) -> None:
        """The data goes over C2C, and the GPU's PCIe link is a token, unless it leads to a NIC's switch."""
        beside_nics = {above for card in cards for above in card.ancestors() if above.parent}
        c2c = C2C_BANDWIDTH.get(self.model.name, 0) if self.model else 0
        for gpu in self.gpus:
            if gpu.bandwidth < 0.9 * c2c and beside_nics.isdisjoint(gpu.ancestors()):
                gpu.parent, gpu.bandwidth = cpus_above([gpu])[0], c2c

    def _check_names(self, cards: Sequence[PciDevice]) -> None:
        taken = {device.name for device in (*self.gpus, *cpus_above([*self.gpus, *cards]))}
        for card in cards:
            if card.name in taken or card.name.startswith(("pcie", "nvswitch", "interconnect")):
                raise InputError(
                    f"{self.source}: a NIC is named {card.name!r}, like another device; rename it"
                )
            taken.add(card.name)

    def _socket(self, cards: Sequence[PciDevice], assume: Assumptions) -> Link:
        """The link between CPUs, without its ends. A figure that the user gives is one that is delivered."""
        link = Link.of_kind("", "", self.planned_socket_bandwidth / PLANNED_SHARE["socket"], "socket")
        if assume.socket:
            return link._replace(bandwidth=assume.socket, efficiency=1.0)
        if len(cpus_above([*self.gpus, *cards])) > 1:
            text = f"took {format_bandwidth(link.bandwidth * link.efficiency)} to be delivered between CPUs"
            guess(self.source, text, "socket=BANDWIDTH (as in socket=20GB/s)")
        return link

    def _yielding_to_nvlink(self, host: list[Link]) -> list[Link]:
        """GPUs with an NVLink between them use it, but a route would take PCIe where that is wider."""
        gpus = [gpu.name for gpu in self.gpus]
        if not self.nvlinks:
            return host
        src, dst = zip(*((a, b) for a in range(len(gpus)) for b in range(len(gpus))), strict=True)
        by_nvlink, by_pcie = (
            routes(Topology.from_links("", gpus, _switches(links, gpus), links), src, dst).width
            for links in (self.nvlinks, host)
        )
        caps: dict[str, float] = {}
        for rank, nvlink, pcie in zip(src, by_nvlink, by_pcie, strict=True):
            if 0 < nvlink < NEARLY_WIDEST * pcie:
                caps[gpus[rank]] = min(float(nvlink), caps.get(gpus[rank], nvlink))
        if caps:
            text = (
                f"slowed the PCIe links of {listed(caps)} to their NVLinks' rate, so that routes take NVLink"
            )
            guess(self.source, text, "nvlink=none")
        return [link._replace(bandwidth=caps.get(link.tail, link.bandwidth)) for link in host]


def nvlink_domain(source: str, hosts: Sequence[FlatTopology], assume: Assumptions) -> FlatTopology:
    """NCCL describes several hosts together only where NVLink joins them, as in an NVL72 rack."""
    machines = [Machine.of(host) for host in hosts]
    network = "switch" if all(machine.ports for machine in machines) else None
    fabric: BuiltFabric = NvlinkDomains.model_validate({"kind": "nvlink", "network": network})
    if assume.nvlink == "none" and network:
        fabric = OneSwitch()
    elif all("nvswitch" in machine.switches for machine in machines):
        guess(source, f"took its {len(hosts)} hosts as one NVLink domain, as NCCL does", "nvlink=none")
    else:
        raise InputError(
            f"{source}: it describes {len(hosts)} machines, and not all are on an NVSwitch; keep the part of "
            "one host, and repeat that machine with --nodes"
        )
    with prefixed(f"{source}: "):
        groups = tuple(MachineGroup(machine, 1) for machine in machines)
        form = flat_form(Cluster("", groups, machines[0].step_overhead, fabric).topology())
    return FlatTopology.model_validate(form | {"name": None, "description": hosts[0].description})


def usual_slot(source: str, generation: int, assume: Assumptions) -> PcieLink:
    """For a format that shows no PCIe speeds."""
    slot = PcieLink(generation)
    if not assume.pcie:
        text = f"took PCIe as Gen{generation} x16, {format_bandwidth(slot.bandwidth)}"
        guess(source, text, "pcie=GENERATION (as in pcie=5 or pcie=4x8)")
    return slot


def _switches(links: Sequence[Link], gpus: Sequence[str]) -> list[str]:
    ends = dict.fromkeys(end for link in links for end in (link.tail, link.head))
    return [end for end in ends if end not in gpus]


def _tree_links(gpus: Sequence[PciDevice], cards: Sequence[PciDevice], socket: Link) -> list[Link]:
    """The links that join GPUs and NICs. A switch with one branch in use is only a stretch of its link."""
    leaves = dict.fromkeys([*gpus, *cards])
    used = dict.fromkeys(device for leaf in leaves for device in (leaf, *leaf.ancestors()))
    branches = Counter(device.parent for device in used)
    switches = [device for device in used if device.parent and branches[device] > 1]
    names = {device: device.name for device in used if device in leaves or not device.parent}
    names |= {switch: f"pcie{index}" for index, switch in enumerate(switches)}
    links = []
    for device, name in names.items():
        bandwidth = device.bandwidth
        for above in device.ancestors():
            if above in names:
                # An uplink's latency covers the NIC's slot.
                link = Link.of_kind(name, names[above], bandwidth, "pcie")
                links.append(link._replace(latency=0.0) if device in cards else link)
                break
            bandwidth = min(bandwidth, above.bandwidth)
    cpus = [cpu.name for cpu in cpus_above(list(leaves))]
    if len(cpus) > 2:  # a link for each pair would multiply what a CPU can send
        return links + [
            socket._replace(tail=cpu, head=_INTERCONNECT, latency=socket.latency / 2) for cpu in cpus
        ]
    return links + [socket._replace(tail=cpus[0], head=cpu) for cpu in cpus[1:]]


def cpus_above(devices: Sequence[PciDevice]) -> list[PciDevice]:
    return list(dict.fromkeys(above for one in devices for above in one.ancestors() if not above.parent))


def _nearest_gpus(card: PciDevice, gpus: Sequence[PciDevice]) -> list[PciDevice]:
    for above in card.ancestors():
        if below := [gpu for gpu in gpus if above in gpu.ancestors()]:
            return below
    return list(gpus)


def _compute_ports(
    source: str, ports: Sequence[NicPort], gpus: Sequence[PciDevice], assume: Assumptions
) -> list[NicPort]:
    """The ports that join the machine to others, each with a speed."""
    if assume.nics == ["none"]:
        return []
    if not ports and assume.nic and assume.nics in (None, ["all"]):
        guess(source, "it shows no NIC, so each GPU gets one beside it", "nics=none")
        cards = [PciDevice(f"nic{rank}", gpu.parent, gpu.bandwidth) for rank, gpu in enumerate(gpus)]
        return [NicPort(card.name, card, assume.nic) for card in cards]
    if assume.nics is None:
        kept = _likely_compute(ports, gpus)
        if others := [port.name for port in ports if port not in kept]:
            text = (
                f"left out {listed(others)}: far from the GPUs or slow, so likely for storage or management"
            )
            guess(source, text, "nics=all (or nics=NAME,NAME)")
    else:
        kept = list(ports) if assume.nics == ["all"] else _named(source, ports, assume.nics)
    timed = [replace(port, speed=assume.nic or _speed(port)) for port in kept]
    if not assume.nic and (unknown := [port for port in kept if not port.speed]):
        speeds = " or ".join(f"{speed * 8e-9:g}" for speed in sorted({_speed(port) for port in unknown}))
        text = f"took {listed(port.name for port in unknown)} to be up, at {speeds} Gb/s"
        guess(source, text, "nic=SPEED (as in nic=100Gb/s) or nics=NAME,NAME")
    return timed


def _speed(port: NicPort) -> float:
    return port.speed or min(usual_nic_speed(port.card.bandwidth), nic_family(port.name).fastest)


def _likely_compute(ports: Sequence[NicPort], gpus: Sequence[PciDevice]) -> list[NicPort]:
    """Those that share a PCIe switch with a GPU or, if none does, the fastest.

    Where those are a card for each GPU and some pairs of ports, the pairs are a DPU's.
    """
    fastest = max(map(_speed, ports), default=0.0)
    switches = {above for gpu in gpus for above in gpu.ancestors() if above.parent}
    near = [port for port in ports if switches & {*port.card.ancestors()} and _speed(port) >= fastest / 4]
    fast = [port for port in ports if _speed(port) > fastest / 2]
    neighbours = Counter(port.card.parent for port in fast if port.card.parent and port.card.parent.parent)
    alone = [port for port in fast if port.card.parent and neighbours[port.card.parent] < 2]
    return near or (alone if len(alone) == len(gpus) > 2 else fast)


def _named(source: str, ports: Sequence[NicPort], names: Sequence[str]) -> list[NicPort]:
    known = {label.lower(): port for port in ports for label in (port.alias, port.name) if label}
    for name in names:
        if name.lower() not in known:
            choices = listed((port.name for port in ports), 32) or "none"
            raise InputError(f"{source}: there is no NIC {name!r}{suggestion(name, known)} It has {choices}")
    chosen = {known[name.lower()] for name in names}
    return [port for port in ports if port in chosen]
